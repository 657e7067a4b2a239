"""Reads what a caller gives as the job to launch."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from farcast.formats.files import find_job_file, read_job_data, read_job_file
from farcast.lifecycle.context import Context
from farcast.model.errors import InputError
from farcast.model.job import Job, long_form
from farcast.model.reading import ArrayError, FileError, PipelineError, Reading
from farcast.model.submission import Submission

Source = str | os.PathLike[str] | Mapping[str, Any] | Job


def read(
    source: Source,
    overrides: Sequence[str],
    command: Sequence[str] | None,
    format: str | None,
    context: Context,
    *,
    bare_without_file: bool = False,
    warn: Callable[[str], None] | None = None,
    refuses_array: bool = False,
) -> tuple[Job, str, dict[str, str]]:
    """The job, the folder that it came from, and the secrets that its file spelled out.

    With `bare_without_file`, a folder that has no job file is not taken for the workdir.
    """
    reading, origin = _read(source, overrides, command, format, bare_without_file=bare_without_file)
    if reading.pipeline:
        raise PipelineError(reading.file)
    if reading.array and refuses_array:
        raise ArrayError(reading.file, reading.array)
    _accept(reading, warn or context.warn)
    context.places[os.path.realpath(origin)] = reading.places
    return reading.jobs[0], origin, reading.secret_values


def read_any(
    source: Source, overrides: Sequence[str], command: Sequence[str] | None, format: str | None, context: Context
) -> tuple[Reading, str]:
    """Reads one job, an array or a pipeline. Also returns the folder that it came from."""
    reading, origin = _read(source, overrides, command, format, bare_without_file=False)
    _accept(reading, context.warn)
    return reading, origin


def _read(
    source: Source,
    overrides: Sequence[str],
    command: Sequence[str] | None,
    format: str | None,
    *,
    bare_without_file: bool,
) -> tuple[Reading, str]:
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    script = _script(command)
    if isinstance(source, Job | Mapping):
        data = long_form(source) if isinstance(source, Job) else dict(source)
        origin = os.getcwd()
        reading = read_job_data(data | ({"run": script} if script else {}), origin, overrides, launching=True)
    else:
        path = os.fspath(source)
        if bare_without_file and os.path.isdir(path) and not find_job_file(path):
            overrides.insert(0, "workdir=null")
        reading = read_job_file(path, overrides, format=format, script=script, launching=True)
        origin = os.path.abspath(path if os.path.isdir(path) else os.path.dirname(path))
    if reading.errors:
        raise FileError(reading.file, reading.errors)
    return reading, origin


def _accept(reading: Reading, warn: Callable[[str], None]) -> None:
    if len(reading.jobs) != 1 and not reading.pipeline:
        raise InputError(
            f"{reading.file} holds {len(reading.jobs)} jobs, and `run` takes one. "
            f"`farcast suite {reading.file}` runs them, and `--only NAME` one of them."
        )
    for warning in reading.warnings:
        warn(warning.describe(reading.file))


def changed(
    earlier: Submission, overrides: Sequence[str], command: Sequence[str] | None, context: Context
) -> tuple[Job | None, dict[str, str]]:
    """Returns a submitted job with other settings, or None if none is given, and the secrets that those spell out."""
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    if (script := _script(command)) is None and not overrides:
        return None, {}
    data: dict[str, Any] = long_form(earlier.job) | ({"run": script} if script else {})
    for path, template in earlier.templates.items():
        data["outputs"][path]["to"] = template
    reading = read_job_data(data, earlier.origin, overrides)
    if reading.errors:
        raise FileError("the new settings", reading.errors)
    context.places.pop(earlier.origin, None)
    return reading.jobs[0], reading.secret_values


def _script(command: Sequence[str] | None) -> str | None:
    if command is not None and not command:
        raise InputError("the command is empty. Put one after `--`, or leave that out.")
    return None if command is None else command if isinstance(command, str) else shlex.join(command)
