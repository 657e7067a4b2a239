"""What reading a job file yields: jobs, and messages that point into the file."""

from collections.abc import Sequence

from msgspec import Struct

from farcast.model.errors import InputError
from farcast.model.job import Job
from farcast.model.pipeline import Pipeline


class Diagnostic(Struct, frozen=True):
    """`line` and `column` count from 1; both are None for a problem in an override or in the file as a whole."""

    line: int | None
    column: int | None
    key: str | None
    message: str

    def describe(self, file: str) -> str:
        place = file if self.line is None else f"{file}:{self.line}:{self.column}"
        return f"{place}: {self.message}"


class Array(Struct, frozen=True):
    """The array that a batch script asks for, as a sweep."""

    override: str
    parallel: int | None


class Reading(Struct, frozen=True, kw_only=True):
    """`jobs` is empty whenever there are errors."""

    file: str
    format: str | None
    jobs: tuple[Job, ...] = ()
    errors: tuple[Diagnostic, ...] = ()
    warnings: tuple[Diagnostic, ...] = ()
    secret_values: dict[str, str] = {}
    """Values of secrets that the file or an override spelled out. They are kept apart so that no job holds them."""
    places: dict[str, str] = {}
    """`file:line` for each of `dependencies` by its text, and for `python`, `setup` and `run` by their keys."""
    array: Array | None = None
    """If it is set, the job is the array's first element."""
    pipeline: Pipeline | None = None
    """If it is set, the jobs are its steps."""

    @property
    def ok(self) -> bool:
        return not self.errors


class FileError(InputError):
    """A job file or the configuration has mistakes; the message lists all of them."""

    def __init__(self, file: str, diagnostics: Sequence[Diagnostic]) -> None:
        super().__init__("\n".join(diagnostic.describe(file) for diagnostic in diagnostics))
        self.file = file
        self.diagnostics = tuple(diagnostics)


class ArrayError(InputError):
    """One job was asked for, and the file describes an array of them."""

    def __init__(self, file: str, array: Array) -> None:
        variable = array.override.partition("=")[0]
        super().__init__(f"{file} is an array of jobs. Start it as a sweep, or give `{variable}=N` for one of them.")
        self.array = array


class PipelineError(InputError):
    """One job was asked for, and the file describes a pipeline."""

    def __init__(self, file: str) -> None:
        super().__init__(
            f"{file} is a pipeline, and this takes one job. `farcast run` and `Client.pipeline` start a pipeline."
        )
