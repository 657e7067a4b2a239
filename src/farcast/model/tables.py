"""The trials of several sweeps as one table of comma-separated values. Pure."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence

from farcast.model.groups import Trial, is_number

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_FORMULA = tuple("=+-@\t\r\n＝＋－＠")  # noqa: RUF001
_COLUMNS = ("sweep", "trial", "name", "state", "exit_code", "attempts", "seconds", "job", "reason")


def as_csv(sweeps: Mapping[str, Sequence[Trial]]) -> str:
    """Each parameter and metric has a column. Text is quoted, and gets a `'` in front if a spreadsheet would run it."""
    trials = [(sweep, trial) for sweep, own in sweeps.items() for trial in own]
    keys = list(dict.fromkeys(key for _, trial in trials for key in trial.parameters))
    metrics = list(dict.fromkeys(name for _, trial in trials for name in trial.metrics))
    header = [*_COLUMNS, *(f"parameters.{key}" if key in _COLUMNS else key for key in keys)]
    header += [f"metrics.{name}" if name in header else name for name in metrics]
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, header))
    for sweep, trial in trials:
        seconds = round(trial.ended - trial.started, 3) if trial.started and trial.ended else None
        own = (sweep, trial.number, trial.name, trial.state, trial.exit_code, trial.attempts, seconds, trial.job)
        writer.writerow(
            map(_cell, (*own, trial.reason, *map(trial.parameters.get, keys), *map(trial.metrics.get, metrics)))
        )
    return text.getvalue()


def _cell(value: object) -> object:
    if value is None or is_number(value):
        return value
    text = value if isinstance(value, str) else json.dumps(value)
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA) and not _NUMBER.fullmatch(text) else text
