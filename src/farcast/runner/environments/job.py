"""Gives one job its environment: the shared one, the workspace's layer on it, and the record of its versions."""

from __future__ import annotations

import contextlib
import os

from farcast.runner.environments import machine, routes
from farcast.runner.environments.cache import Cache
from farcast.runner.environments.commands import BuildContext
from farcast.runner.environments.layer import Layer
from farcast.runner.environments.shared import SharedEnvironments, has_versions
from farcast.runner.protocol import FORMAT, RENTED
from farcast.runner.protocol.manifest import digest_of
from farcast.runner.storage.root import ENVIRONMENTS, VERSIONS, NodeError, read_json, write_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.environments.cache import Entry
    from farcast.runner.environments.commands import Enter
    from farcast.runner.protocol.environments import EnvironmentSpec, IndexSettings, Versions
    from farcast.runner.protocol.spec import Private, Spec
    from farcast.runner.storage.root import JobFolder

_MOST_DIFFERENCES = 10


class JobEnvironment:
    """For one launch. The node that owns the workspace calls `build` and `install`, and every node `variables`."""

    def __init__(
        self,
        folder: JobFolder,
        spec: Spec,
        workspace: str,
        env: dict[str, str],
        private: Private,
        check: Callable[[], None],
        say: Callable[[str], None],
        warn: Callable[[str], None],
        container: tuple[str, Enter] | None,
    ) -> None:
        """The last four are those of a `BuildContext`."""
        assert spec["environment"] is not None
        self._folder = folder
        self._spec = spec
        self._asked: EnvironmentSpec = spec["environment"]
        self._workspace = workspace
        path = env["PATH"].replace(f"{workspace}/.venv/bin{os.pathsep}", "", 1)
        self._context = BuildContext(Cache(folder.root), {**env, "PATH": path}, check, say, warn, container)
        self._client = private.get("indexes")
        self._environments: SharedEnvironments | None = None
        self._shared: Entry | None = None
        self._is_in_image = False
        self._tools: dict[str, Entry | None] = {}

    def build(self, announce: Callable[[], None], pins: Versions | None = None) -> Versions | None:
        """Returns the shared environment's versions, or None if the job's image is all that it needs.

        `pins` are those of the job's first node.
        """
        if self._shared and (not pins or has_versions(self._shared, pins)):
            return self._shared_versions()
        environments = self._environments = self._environments or for_job(self._context, self._spec, self._client)
        if environments is None:
            self._is_in_image = True
            return None
        with self._folder.root.objects.lock(shared=True):  # `gc` waits until the folder says what the job uses.
            try:
                found = None if pins else self._prebuilt() or self._earlier()
                self._shared = found or environments.obtain(
                    lambda: self._workspace, pins or self._asked["pins"], announce
                )
            except NodeError as error:
                raise routes.with_advice(error, self._context, self._asked, self._client) from None
            self._tools = environments.tools(self._shared)
            used = [one for entry in (self._shared, *self._tools.values()) if entry for one in entry.folders]
            write_json(self._folder.file(ENVIRONMENTS), {"format": FORMAT, "folders": used})
        return self._shared_versions()

    def install(self, *, afresh: bool) -> bool:
        """Brings the workspace's layer up to date. Returns True if it is a new one, which `setup` has yet to fill."""
        if not (self._environments and self._shared):
            return False
        layer = Layer(self._workspace)
        # Other launchers keep what earlier scripts installed on a cluster, and their files may count on that.
        setup = digest_of(os.fsencode(self._spec["setup"]["text"])) if self._spec["setup"] else None
        has_leftovers = self._asked["declared"] and layer.record.get("setup") != setup
        if is_new := afresh or has_leftovers or not layer.is_on(self._shared):
            layer.create(self._environments, self._shared, setup)
        layer.add_tools(self._environments, self._shared, self._tools)
        return is_new

    def variables(self, env: dict[str, str], *, has_layer: bool) -> dict[str, str]:
        if not has_layer:
            return env
        layer, context = Layer(self._workspace), self._context
        downloads = (
            "/tmp/farcast-downloads" if context.image else os.path.join(context.cache.path, "downloads", "scripts")
        )
        if {"pip", "uv", "conda"} & set(self._asked["programs"]):
            from farcast.runner.environments.sources import Sources

            env = {**Sources(context, self._client).for_scripts(), **env}
        return layer.variables(env, downloads)

    def note_versions(self) -> None:
        """After `setup`, and again after the scripts, which may have installed more. A full disk ends no job here."""
        with contextlib.suppress(OSError):
            self._note_versions()

    def _note_versions(self) -> None:
        if self._shared:
            layer = Layer(self._workspace)
            if layer.has_changed():
                layer.take_inventory()
            now = layer.versions(self._shared)
        elif (
            self._is_in_image
            and not self._folder.has(VERSIONS)
            and (python := machine.inspect(self._context, ["sh"], fresh=True).python)
        ):
            now = {**_NOTHING, "python": python["version"], "inherited": python["packages"]}
        else:
            return
        if now != (before := read_json(self._folder.file(VERSIONS))):
            write_json(self._folder.file(VERSIONS), now)
            if (pins := self._asked["pins"]) and not self._spec["rank"]:
                self._warn_of_differences(pins, before, now)

    def _warn_of_differences(self, pins: Versions, before: Versions | None, now: Versions) -> None:
        from farcast.runner.environments.versions import differences

        said = differences(pins, before) if before else []
        if found := [phrase for phrase in differences(pins, now) if phrase not in said]:
            more = f", and {len(found) - _MOST_DIFFERENCES} more" if len(found) > _MOST_DIFFERENCES else ""
            self._context.warn(f"unlike the job that it repeats, it has {'; '.join(found[:_MOST_DIFFERENCES])}{more}")

    def _shared_versions(self) -> Versions:
        assert self._shared is not None
        details = self._shared.details
        python = details["python"]["version"]
        return {**_NOTHING, "python": python, "packages": details["packages"], "conda": details["conda"]}

    def _prebuilt(self) -> Entry | None:
        """Returns the login node's build, unless this node is of another kind."""
        entry = self._context.cache.open(self._asked["built"]) if self._asked["built"] else None
        python = entry.details["python"] if entry else {}
        is_usable = entry and os.uname().machine in python["platform"]
        return entry if is_usable and (self._context.image or os.path.exists(python["executable"])) else None

    def _earlier(self) -> Entry | None:
        """A job that asks for nothing goes on with what an earlier job's `setup` installed in the workspace."""
        asked, record = self._asked, Layer(self._workspace).record
        if asked["declared"] or asked["requirements"] or asked["python"] or asked["pins"] or self._spec["setup"]:
            return None
        is_same_place = record.get("image") == self._context.image and "shared" in record
        return self._context.cache.open(record["shared"]) if is_same_place else None


_NOTHING: Versions = {"format": FORMAT, "python": "", "packages": {}, "conda": {}, "inherited": {}, "others": {}}


def may_read_inputs(spec: Spec) -> bool:
    """A project's build runs its own code, and a variable or a requirement may name an input that holds wheels."""
    asked = spec["environment"]
    assert asked is not None
    said = repr([spec["env"], asked["requirements"], asked["constraints"], asked["conda"], spec["shell"]])
    names = (os.path.basename(os.path.normpath(given["path"])) for given in spec["remote_inputs"])
    return bool(asked["projects"]) or any(name in said or name in (".", "~") for name in names)


def share_with(share: Callable[..., None], folder: JobFolder, workspace: str) -> None:
    """Has a container mount the cache and the workspace's layer."""
    share(Cache(folder.root).folder())
    os.makedirs(layer := Layer(workspace).path, exist_ok=True)
    share(layer, is_written=True)


def for_job(
    context: BuildContext, spec: Spec, client: IndexSettings | None, proxy: str | None = None
) -> SharedEnvironments | None:
    """Returns None for a container whose image has every tool that the scripts call. It is Farcast's own copy."""
    asked = spec["environment"]
    assert asked is not None
    # A cloud's image activates its Python in the login's files.
    is_plain = spec["shell"][0] == "bash" and "-c" not in spec["shell"]
    with_login = is_plain and os.path.exists(RENTED) and not context.image
    found = machine.inspect(context, spec["shell"], with_login=with_login)
    if context.image and not (asked["declared"] or asked["python"]) and found.has(asked["programs"]):
        return None
    refresh = (spec["lane"]["sweep"] if spec["lane"] else spec["job"]) if spec["force_setup"] else None
    return SharedEnvironments(context, asked, found, spec["env"], client, proxy, refresh)
