"""What a runner is told about a job's Python environment, and what it reports. These travel as JSON."""

from typing import Any, TypedDict


class Line(TypedDict):
    text: str
    """A login in an address is replaced by `***`, and the node reads it from the job's own file."""
    place: str
    """The file and line that ask for it."""


class Project(TypedDict):
    """A folder of the workdir with a `pyproject.toml`."""

    folder: str
    extras: list[str]
    locked: bool
    packaged: bool
    """It has a build system. Otherwise its folder is only put on the module path."""


class Conda(TypedDict):
    name: str
    """A script that activates it has it already."""
    packages: list[Line]
    channels: list[str]
    variables: dict[str, str]


class Installed(TypedDict):
    """The versions in one environment, by name. A package from a repository has `@ URL` in place of its version."""

    packages: dict[str, str]
    conda: dict[str, str]


class Versions(Installed):
    """What a job ran with. It is the file `versions.json` in the job's folder."""

    format: int
    python: str
    inherited: dict[str, str]
    """Packages that the machine or the image already had."""
    others: dict[str, Installed]
    """The conda environments and the `.venv` that the job's scripts made, by name."""


class EnvironmentSpec(TypedDict):
    python: Line | None
    requires_python: Line | None
    requirements: list[Line]
    """The lines of a requirements file, with the files that it includes in their place."""
    constraints: list[Line]
    projects: list[Project]
    mentions: list[Line]
    """What the projects depend on, to trace a failure to its line."""
    conda: Conda | None
    files: dict[str, str]
    """The digest of each file that a build reads."""
    declared: bool
    """False if the requirements were taken from the scripts' own `pip install`, which still runs afterwards."""
    programs: list[str]
    """Which of `python`, `pip`, `uv`, `conda`, `venv` and `ray` the job uses."""
    in_image: bool
    pins: Versions | None
    """The versions of the job that this one repeats."""
    built: str | None
    """The folder of the environment that a login node has built for the job."""


class IndexSettings(TypedDict):
    """The client's own, for a node that has none. They may hold logins, so they travel with the job's secrets."""

    default: str | None
    """The index that pip uses when it is not configured."""
    pip: dict[str, str]
    conda: dict[str, Any]
    certificates: str | None


class Usage(TypedDict):
    count: int
    bytes: int
