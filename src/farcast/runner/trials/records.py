"""A trial worker's records of its trials, and the metrics that the trials leave."""

from __future__ import annotations

import json
import math
import os
import time

from farcast.runner.protocol.trials import LATEST, RECORDS
from farcast.runner.shared.files import read_file
from farcast.runner.shared.masking import Masker
from farcast.runner.storage.root import NodeError, append_json_line, last_json_line, read_json, whole_lines

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from farcast.runner.protocol.spec import TrialWorkerSpec
    from farcast.runner.protocol.trial_records import TrialPage, TrialRecord
    from farcast.runner.storage.root import JobFolder

METRICS = "metrics.json"
_LARGEST_METRICS = 2**20
_MOST_METRICS = 200
_LONGEST_TEXT = 200
_PAGE = 2**21


def append(folder: JobFolder, record: TrialRecord) -> None:
    append_json_line(folder.file(RECORDS), record)


def last(folder: JobFolder) -> TrialRecord | None:
    return last_json_line(folder.file(RECORDS))  # type: ignore[no-any-return]


def interrupted(folder: JobFolder, worker: TrialWorkerSpec) -> TrialRecord | None:
    """Returns the trial that the worker was running when it lost its nodes, in this launch or the one before."""
    trial = last(folder) or (last(folder.root.job(earlier)) if (earlier := worker["earlier"]) else None)
    if trial is None and (begun := worker.get("begun")):  # The earlier folder is on another host.
        trial = {"number": begun[0], "attempts": begun[1], "started": time.time(), "cause": None}
    return trial if trial and not trial["cause"] else None


def page(folder: JobFolder, offset: int) -> TrialPage:
    """Reads whole records from `offset` on."""
    try:
        with open(folder.file(RECORDS), "rb") as file:
            file.seek(offset)
            data = file.read(_PAGE)
    except FileNotFoundError:
        data = b""
    whole = data[: data.rfind(b"\n") + 1]
    found, latest = list(whole_lines(whole.splitlines())), read_json(folder.file(LATEST))
    return {"records": found, "offset": offset + len(whole), "latest": latest, "full": len(data) == _PAGE}


def metrics(folders: Iterable[str], secrets: Iterable[str]) -> dict[str, Any]:
    """Reads the metrics in the first of these folders that has any. Nested keys are joined by dots, lists left out."""
    path = next(filter(os.path.isfile, (os.path.join(folder, METRICS) for folder in folders)), None)
    if path is None:
        return {}
    if os.path.getsize(path) > _LARGEST_METRICS:
        raise NodeError(f"its {METRICS} is over 1 MB, and was not read")
    try:
        found = json.loads(read_file(path) or b"")
    except (ValueError, RecursionError) as error:
        raise NodeError(f"its {METRICS} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise NodeError(f'its {METRICS} is no object, such as {{"loss": 0.1}}')
    masker = Masker(secrets)
    flat: dict[str, Any] = {}

    def safe(text: str) -> str:
        return masker.mask(text.encode(errors="replace")).decode(errors="replace")[:_LONGEST_TEXT]

    pending = list(reversed(found.items()))
    while pending and len(flat) < _MOST_METRICS:
        name, value = pending.pop()
        if isinstance(value, dict):
            pending += [(f"{name}.{inner}", one) for inner, one in reversed(value.items())]
        elif isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value)):
            flat[safe(name)] = safe(str(value))
        elif not isinstance(value, list):
            flat[safe(name)] = value
    return flat
