"""Trials as lines and as a table."""

from collections.abc import Sequence

from farcast.api.group import GroupHandle
from farcast.cli.screen import Screen
from farcast.cli.tables import print_table
from farcast.model.errors import suggest
from farcast.model.groups import Trial, best_of, is_number, ranked
from farcast.model.units import format_duration

_MOST_COLUMNS = 8
_LINE_METRICS = 3


def line(trial: Trial) -> str:
    metrics = " ".join(f"{name}={_value(value)}" for name, value in list(trial.metrics.items())[:_LINE_METRICS])
    said = "; ".join(filter(None, [metrics, trial.reason]))
    return f"Trial {trial.number} ({_settings(trial)}) {trial.state.replace('_', ' ')}" + (f": {said}" if said else "")


def step_line(step: Trial) -> str:
    took = f" after {format_duration(step.ended - step.started)}" if step.started and step.ended else ""
    return f"Step {step.name} {step.state.replace('_', ' ')}{took}" + (f": {step.reason}" if step.reason else "")


def show(
    screen: Screen, group: GroupHandle, trials: Sequence[Trial], metric: str | None = None, *, maximize: bool = False
) -> None:
    """The best comes first, if there is a metric to judge by."""
    known = list(dict.fromkeys(name for trial in trials for name in trial.metrics))
    if metric is None:
        metric, maximize = group.group.metric, group.group.maximize
    metrics = sorted(known, key=lambda name: name != metric)[:_MOST_COLUMNS]
    keys = list(dict.fromkeys(key for trial in trials for key in trial.parameters))
    named = ["NAME"] if any(trial.name for trial in trials) else []
    rows = [
        (
            trial.number,
            *([trial.name] if named else []),
            *map(trial.parameters.get, keys),
            trial.state,
            format_duration(trial.ended - trial.started) if trial.started and trial.ended else "",
            *(_value(trial.metrics.get(name)) for name in metrics),
            trial.job,
            trial.reason,
        )
        for trial in ranked(trials, metric, maximize=maximize)
    ]
    print_table(
        (
            "STEP" if group.group.kind == "pipeline" else "TRIAL",
            *named,
            *keys,
            "STATE",
            "TOOK",
            *metrics,
            "JOB",
            "NOTE",
        ),
        rows,
    )
    if metric and (best := best_of(trials, metric, maximize=maximize)):
        screen.say(
            f"Best: trial {best.number} ({_settings(best)}) with {metric}={_value(best.metrics[metric])}", "good"
        )
    elif metric and any(trial.state == "succeeded" for trial in trials):
        advice = suggest(metric, known) or " A trial writes a JSON object to $FARCAST_METRICS."
        screen.say(f"warning: no trial that succeeded has a number for `{metric}`.{advice}", "warning")
    elif numbers := [name for name in known if any(is_number(trial.metrics.get(name)) for trial in trials)]:
        screen.say(f"`farcast trials {group.id} --min {numbers[0]}`, or `--max`, names the best.", "note")


def _settings(trial: Trial) -> str:
    return trial.name or " ".join(f"{key}={value}" for key, value in trial.parameters.items())


def _value(value: object) -> object:
    return f"{value:.6g}" if isinstance(value, float) else value
