"""Fills the folder of a new shared environment: chooses its Python, and has uv or rattler install the rest."""

from __future__ import annotations

import os
import time

from farcast.runner.environments import conda, installing, interpreters, machine, probe, requirements, venvs, versions
from farcast.runner.environments.commands import ToolError
from farcast.runner.shared.files import list_folder, remove_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from farcast.runner.environments.cache import Entry
    from farcast.runner.environments.machine import Python
    from farcast.runner.environments.shared import SharedEnvironments
    from farcast.runner.environments.uv import Uv
    from farcast.runner.protocol.environments import Conda, EnvironmentSpec

_LACKS_HEADERS = "Python.h: No such file"


class Build:
    def __init__(self, shared: SharedEnvironments, spec: EnvironmentSpec, source: Callable[[], str]) -> None:
        self._shared = shared
        self._spec = spec
        self._source = source
        self._own = shared.machine.python
        self._extra = ["ray[default]"] if "ray" in spec["programs"] and "ray" not in shared.machine.programs else []
        pins = spec["pins"]
        self.has_packages = bool(spec["requirements"] or spec["projects"] or self._extra or (pins and pins["packages"]))

    def run(self, folder: str) -> dict[str, Any]:
        """Returns the entry's details, which are all that a layer needs to know of it."""
        began = time.monotonic()
        details = self._with_conda(folder, self._spec["conda"]) if self._spec["conda"] else self._with_pip(folder)
        details.update(versions.in_prefix(folder), bin=os.path.join(folder, "bin"))
        details["is_lent"] = bool(details["projects"]) and self._shared.uv.sources.uses_client_settings
        details["scripts"].update(probe.scripts_in(details["bin"]))
        installing.protect(folder)
        if count := len(details["packages"]) + len(details["conda"]):
            summary = f"Python {details['python']['version']} and {count} package{'s' if count > 1 else ''}"
            self._shared.context.say(f"Built an environment with {summary} in {time.monotonic() - began:.1f}s")
        return details

    def _with_pip(self, folder: str) -> dict[str, Any]:
        request = self._request()
        needs: list[str]
        if self._own and self._suits(self._own, request):
            python, needs = self._own, []
        else:
            python, needs = self._fetch(interpreters.one_version(request or self._own_minor()))
        try:
            return self._fill(folder, python, needs)
        except ToolError as error:
            other = interpreters.minor_of(python["version"]) if _LACKS_HEADERS in str(error) and not needs else None
            if not (self._spec["python"] or self._spec["pins"]):
                other = interpreters.wanted_by(str(error)) or other
            if other is None:
                raise self._explained(error, "uv") from None
        self._shared.context.say(f"The dependencies cannot be installed with {python['executable']}")
        for name in list_folder(folder):
            remove_tree(os.path.join(folder, name))
        python, needs = self._fetch(other)
        try:
            return self._fill(folder, python, needs)
        except ToolError as error:
            raise self._explained(error, "uv") from None

    def _fill(self, folder: str, python: Python, needs: list[str]) -> dict[str, Any]:
        is_own, counts = python is self._own, self._shared.counts_inherited
        is_visible = is_own and (counts or not self._spec["declared"])
        inherited = python["sites"] if is_visible else []
        is_locked = any(project["locked"] for project in self._spec["projects"]) and not self._spec["in_image"]
        counted = inherited if counts and not is_locked else []
        hidden = self._own["sites"] if self._own and not is_own else []
        venvs.create(folder, python, inherited, counted, hidden)
        site = venvs.site_packages(folder, python)
        details = _details(python, site, self._install(folder, site, inherits=bool(counted)), hidden)
        details.update(needs=needs, inherited_sites=inherited, counted=counted)
        if is_visible:
            details.update(inherited=python["packages"], scripts=dict(python["scripts"]))
        return details

    def _with_conda(self, folder: str, asked: Conda) -> dict[str, Any]:
        uv, pins = self._shared.uv, self._spec["pins"]
        specs = [line["text"] for line in asked["packages"]]
        if request := self._request() or (None if "python" in map(requirements.name_of, specs) else self._own_minor()):
            specs.append(f"python={request}" if request[0].isdigit() else f"python{request}")
        try:
            conda.create(uv, folder, specs, asked["channels"], pins=pins["conda"] if pins else None)
        except ToolError as error:
            raise self._explained(error, "conda") from None
        python = machine.describe(uv.context, os.path.join(folder, "bin", "python"))
        site = venvs.site_packages(folder, python)
        try:
            projects = self._install(folder, site, inherits=False)
        except ToolError as error:
            raise self._explained(error, "uv") from None
        details = _details(python, site, projects, hidden=self._own["sites"] if self._own else [])
        return {**details, "variables": {**conda.activation(uv, folder), **asked["variables"]}}

    def _install(self, folder: str, site: str, *, inherits: bool) -> list[str]:
        if not self.has_packages:
            return []
        installer = installing.Installer(self._shared.uv, self._spec, self._source(), self._extra)
        return installer.install(folder, site, inherits=inherits)

    def _request(self) -> str | None:
        """A rerun keeps the first run's minor version, and the job's own request comes before its project's range."""
        spec = self._spec
        if spec["pins"] and not spec["python"]:
            return interpreters.minor_of(spec["pins"]["python"])
        return line["text"] if (line := spec["python"] or spec["requires_python"]) else None

    def _suits(self, python: Python, request: str | None) -> bool:
        is_usable = python["has_venv"] or "venv" not in self._spec["programs"]
        return is_usable and (request is None or interpreters.satisfies(python["version"], request))

    def _own_minor(self) -> str:
        return interpreters.minor_of(self._own["version"]) if self._own else interpreters.USUAL

    def _fetch(self, version: str) -> tuple[Python, list[str]]:
        try:
            python, entry = interpreters.obtain(self._shared.uv, version, is_musl=self._shared.machine.is_musl)
        except ToolError as error:
            line = self._spec["python"] or self._spec["requires_python"]
            place = f", which {line['place']} asks for," if line else ""
            self.has_packages = False  # The job cannot go on without it, whoever installs the packages.
            cause = " ".join(str(error).split()).rstrip(".")
            raise ToolError(f"Python {version}{place} is not on this node, and cannot be fetched: {cause}") from None
        return python, [entry.folder]

    def _explained(self, error: ToolError, tool: str) -> ToolError:
        spec = self._spec
        lines = [*spec["requirements"], *spec["constraints"], *spec["mentions"]]
        if tool == "conda" and spec["conda"]:
            lines = spec["conda"]["packages"]
        return ToolError(requirements.explain(str(error), lines, tool))


def _details(python: Python, site: str, projects: list[str], hidden: list[str]) -> dict[str, Any]:
    """The details of an environment that takes nothing from the machine or from another entry."""
    return {
        "python": {**python, "packages": {}, "scripts": {}},
        "needs": [],
        "site": site,
        "inherited_sites": [],
        "counted": [],
        "hidden": hidden,
        "inherited": {},
        "scripts": {},
        "projects": projects,
        "variables": {},
    }


def tool(uv: Uv, name: str, key: str, shared: Entry) -> Entry | None:
    """Fetches `uv`, `pip` or `conda` for a job's scripts. Returns None where the machine's own uv has to do."""
    context, python = uv.context, os.path.join(shared.folder, "bin", "python")

    def fetch(folder: str) -> dict[str, Any]:
        context.say(f"Fetching {name}")
        if name == "pip":  # Builds without isolation, and older scripts, count on the other two.
            packages = ("pip", "setuptools", "wheel")
            uv.run(
                "pip", "install", "--python", python, "--target", folder, "--compile-bytecode", *packages, quiet=True
            )
        else:
            conda.create(uv, folder, ["conda", f"python={interpreters.USUAL}"], ["conda-forge"])
            venvs.write(os.path.join(folder, ".condarc"), "channels: [conda-forge]\nnotify_outdated_conda: false\n")
        return {}

    if name == "uv":
        return uv.entry if uv.program else None
    return context.cache.obtain(key, fetch, context.check)
