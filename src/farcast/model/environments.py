"""A job's Python environment: what it asks for, and the versions that it got. Stored, so a new field needs a default.

The runner reads and writes these as the plain data that `runner.protocol.environments` describes.
"""

from msgspec import Struct


class Line(Struct, frozen=True):
    text: str
    place: str
    """The file and line that ask for it."""


class Project(Struct, frozen=True, kw_only=True):
    folder: str
    extras: tuple[str, ...] = ()
    locked: bool = False
    packaged: bool = True


class Conda(Struct, frozen=True, kw_only=True):
    name: str = "base"
    packages: tuple[Line, ...] = ()
    channels: tuple[str, ...] = ()
    variables: dict[str, str] = {}


class Installed(Struct, frozen=True, kw_only=True):
    """The versions in one environment, by the package's name."""

    packages: dict[str, str] = {}
    conda: dict[str, str] = {}


class Versions(Installed, frozen=True, kw_only=True):
    """What a job ran with."""

    format: int = 1
    python: str
    inherited: dict[str, str] = {}
    """Packages that the machine or the image already had."""
    others: dict[str, Installed] = {}
    """The conda environments and the `.venv` that the job's scripts made, by name."""

    def rows(self) -> list[tuple[str, str, str]]:
        """Returns each package's name, version and origin."""
        groups = [("", self.packages), ("conda", self.conda), ("the machine", self.inherited)]
        groups += [(name, other.conda | other.packages) for name, other in self.others.items()]
        return [(name, version, origin) for origin, packages in groups for name, version in sorted(packages.items())]


class Environment(Struct, frozen=True, kw_only=True):
    """The job's `python` and `dependencies`, with the files that those name read."""

    python: Line | None = None
    requires_python: Line | None = None
    requirements: tuple[Line, ...] = ()
    constraints: tuple[Line, ...] = ()
    projects: tuple[Project, ...] = ()
    mentions: tuple[Line, ...] = ()
    conda: Conda | None = None
    files: dict[str, str] = {}
    declared: bool = False
    programs: tuple[str, ...] = ()
    in_image: bool = False
    pins: Versions | None = None
    built: str | None = None

    @property
    def needs_index(self) -> bool:
        return bool(self.declared or self.requirements or self.python or self.pins or {*self.programs} - {"python"})
