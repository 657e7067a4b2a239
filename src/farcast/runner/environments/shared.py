"""Builds the shared environment of a job, and fetches the tools that its scripts call."""

from __future__ import annotations

import os

from farcast.runner.environments.cache import SHARED, key_of, tool_key
from farcast.runner.environments.commands import ToolError
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.environments.cache import Entry
    from farcast.runner.environments.commands import BuildContext
    from farcast.runner.environments.machine import Machine
    from farcast.runner.environments.uv import Uv
    from farcast.runner.protocol.environments import EnvironmentSpec, IndexSettings, Versions

_CHANGE_A_BUILD = ("PIP_", "UV_", "CONDA_OVERRIDE_")
_FRAMEWORKS = frozenset(("torch", "tensorflow", "jax"))
"""A system's Python that has one of these is that of a deep-learning image."""


class SharedEnvironments:
    """Finds or builds what one job needs. Nothing that a build takes is imported until one is due."""

    def __init__(
        self,
        context: BuildContext,
        spec: EnvironmentSpec,
        machine: Machine,
        own_variables: dict[str, str],
        client: IndexSettings | None,
        proxy: str | None,
        refresh: str | None,
    ) -> None:
        """`own_variables` are the job file's. `refresh` names a job or sweep that is to get a new build."""
        self._refresh = refresh
        self.context = context
        self.spec = spec
        self.machine = machine
        self._settings = {name: value for name, value in own_variables.items() if name.startswith(_CHANGE_A_BUILD)}
        self._client = client
        self._proxy = proxy
        self._uv: Uv | None = None
        python = machine.python
        is_prepared = python is not None and (not python["is_system"] or bool(_FRAMEWORKS & python["packages"].keys()))
        self.counts_inherited = is_prepared or spec["in_image"]
        """The machine's packages satisfy requirements. Those of a plain distribution are too old for that."""

    @property
    def uv(self) -> Uv:
        if self._uv is None:
            from farcast.runner.environments.sources import Sources
            from farcast.runner.environments.uv import Uv

            sources = Sources(self.context, self._client, self._proxy)
            self._uv = Uv(self.context, sources, is_musl=self.machine.is_musl, spare=self.machine.programs.get("uv"))
        return self._uv

    def find(self, pins: Versions | None) -> Entry | None:
        """Returns an environment that is built already, and that has the versions in `pins`."""
        cache = self.context.cache
        usual = cache.find(self._key(None), self._refresh)
        if pins is None or (usual and has_versions(usual, pins)):
            return usual
        return cache.find(self._key(pins), self._refresh)

    def obtain(self, source: Callable[[], str], pins: Versions | None, announce: Callable[[], None]) -> Entry:
        """`source` gives a folder with the job's files."""
        if entry := self.find(pins):
            return entry
        from farcast.runner.environments.building import Build

        build = Build(self, {**self.spec, "pins": pins}, source)
        try:
            return self.context.cache.obtain(self._key(pins), build.run, self.context.check, announce, self._refresh)
        except ToolError as error:
            if self.spec["declared"] or not build.has_packages:
                remedy = "`farcast run` takes the versions that can be had" if pins else "Change that, and run it again"
                raise NodeError(f"{error}. {remedy}") from None
            self.context.warn(f"{error}. The job's own script will try to install it")
        bare = self.spec.copy()
        bare.update({"requirements": [], "constraints": [], "projects": [], "files": {}})
        bare["programs"] = [name for name in bare["programs"] if name != "ray"]
        others = SharedEnvironments(self.context, bare, self.machine, self._settings, self._client, self._proxy, None)
        return others.obtain(source, None, announce)

    def tools(self, shared: Entry, *, fetch: bool = True) -> dict[str, Entry | None]:
        """Returns the tools that the scripts call. One that cannot be had is None, after a warning if `fetch`."""
        platform, wanted = shared.details["python"]["platform"], self.spec["programs"]
        keys = {}
        if "pip" in wanted or "uv" in wanted:
            keys = {"uv": tool_key("uv", self.machine.is_musl), "pip": tool_key("pip", platform)}
        if "conda" in wanted and "conda" not in self.machine.programs:
            keys["conda"] = tool_key("conda")
        found = {name: self.context.cache.find(key) for name, key in keys.items()}
        if not fetch:
            return found
        for name in [name for name, entry in found.items() if entry is None]:
            from farcast.runner.environments import building

            try:
                found[name] = building.tool(self.uv, name, keys[name], shared)
            except ToolError as error:
                self.context.warn(f"the scripts may lack `{name}`: {' '.join(str(error).split()).rstrip('.')}")
                break
        return found

    def _key(self, pins: Versions | None) -> str:
        spec, python = self.spec, self.machine.python
        asked = [[line["text"] for line in lines] for lines in (spec["requirements"], spec["constraints"])]
        conda = spec["conda"] and {**spec["conda"], "packages": [line["text"] for line in spec["conda"]["packages"]]}
        versions = [line and line["text"] for line in (spec["python"], spec["requires_python"])]
        brings = [name for name in spec["programs"] if name in ("venv", "ray") and name not in self.machine.programs]
        is_visible = self.counts_inherited or not spec["declared"]
        base = python if is_visible or python is None else [python["executable"], python["version"], python["platform"]]
        exact = pins and [pins["python"].split(".")[:2], pins["packages"], pins["conda"]]
        files = [spec["projects"], spec["files"], spec["declared"]]
        machine = [base, os.uname().machine, _libc(), self.context.image]
        return key_of(SHARED, asked, conda, versions, brings, files, machine, self._settings, exact)


def has_versions(shared: Entry, versions: Versions) -> bool:
    return bool((shared.details["packages"], shared.details["conda"]) == (versions["packages"], versions["conda"]))


def _libc() -> str | None:
    """Hosts that share a home folder may run different distributions."""
    try:
        return os.confstr("CS_GNU_LIBC_VERSION")
    except (ValueError, OSError):
        return None
