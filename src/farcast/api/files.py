"""Job files on their own: checked, converted and described without any target or credential."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from farcast.formats.files import read_job_file
from farcast.model.reading import Diagnostic, FileError, Reading


class Conversion(NamedTuple):
    text: str
    """The native file."""
    warnings: tuple[Diagnostic, ...]
    """What the original holds and the native file does not."""


def check(file: str | os.PathLike[str], overrides: Sequence[str] = (), *, format: str | None = None) -> Reading:
    """Reads a job file of any format, or the one in a folder. Its mistakes are in the result, and never raised.

    `overrides` are `key=value` in the file's own keys. A path that is missing on this machine is only a warning.
    """
    return read_job_file(os.fspath(file), overrides, format=format)


def convert(file: str | os.PathLike[str], overrides: Sequence[str] = (), *, format: str | None = None) -> Conversion:
    """The native file that reads back as the same jobs. Raises FileError if the file has mistakes."""
    from farcast.formats.writer import native_text, pipeline_text

    reading = check(file, overrides, format=format)
    if reading.errors:
        raise FileError(reading.file, reading.errors)
    withheld = (
        Diagnostic(None, None, name, f"the value of `{name}` is left out. Store it with `farcast secrets set {name}`.")
        for name in reading.secret_values
    )
    text = pipeline_text(reading.pipeline) if reading.pipeline else native_text(reading.jobs)
    return Conversion(text, (*reading.warnings, *withheld))


def schema() -> dict[str, Any]:
    """The JSON Schema of a native job."""
    from farcast.formats.schema import job_schema

    return job_schema()
