"""Builds a job's environment ahead of the job: on a login node, or where only the client reaches an index."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time

from farcast.runner.environments import routes
from farcast.runner.environments.cache import Cache
from farcast.runner.environments.commands import BuildContext
from farcast.runner.environments.job import for_job
from farcast.runner.protocol import PRIVATE
from farcast.runner.shared.files import remove_tree
from farcast.runner.storage.root import NodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from farcast.runner.protocol import answers, requests
    from farcast.runner.protocol.environments import EnvironmentSpec
    from farcast.runner.protocol.spec import Private
    from farcast.runner.protocol.wire import Wire
    from farcast.runner.storage.root import Root

_BEAT = 5
"""Seconds between signs of life. A build ends when one finds the client gone."""


class _Request:
    """Work that talks to the client while it goes on."""

    def __init__(self, root: Root, wire: Wire, variables: dict[str, str], secrets: dict[str, str]) -> None:
        self._root = root
        self._wire = wire
        secrets = dict(secrets)
        self._private: Private = json.loads(secrets.pop(PRIVATE, '{"registry": null, "hidden": []}'))
        self._client = self._private.get("indexes")
        self._hidden = [*secrets.values(), *self._private["hidden"]]
        self._own = {**variables, **secrets}
        self._lock = threading.Lock()
        self._last_beat = time.monotonic()
        self._context = BuildContext(Cache(root), {**os.environ, **self._own}, self._check, self._say, self._warn)

    def _check(self) -> None:
        if time.monotonic() - self._last_beat > _BEAT:
            self._last_beat = time.monotonic()
            self._send({"said": None})

    def _say(self, line: str) -> None:
        self._send({"said": self._masked(line), "warning": False})

    def _warn(self, message: str) -> None:
        self._send({"said": self._masked(message), "warning": True})

    def _send(self, message: Mapping[str, object], payload: bytes = b"") -> None:
        with self._lock:
            self._wire.send(message, payload)

    def _masked(self, text: str) -> str:
        from farcast.runner.shared.masking import Masker

        return os.fsdecode(Masker(self._hidden).mask(os.fsencode(text)))


class Check(_Request):
    def run(self, environment: EnvironmentSpec, arch: str) -> answers.Problem:
        from farcast.runner.environments import checking
        from farcast.runner.environments.sources import Sources
        from farcast.runner.environments.uv import Uv

        uv = Uv(self._context, Sources(self._context, self._client), is_musl=False)
        problem = checking.problem(uv, environment, arch)
        return {"problem": problem and self._masked(problem)}


class Preparation(_Request):
    def __init__(self, root: Root, wire: Wire, request: requests.PrepareEnvironment) -> None:
        super().__init__(root, wire, request["spec"]["env"], request["secrets"])
        self._spec = request["spec"]
        self._login = request["login"]
        self._scratch = os.path.join(root.path, "environments", "notes", f"source-{os.urandom(4).hex()}")

    def run(self) -> answers.Prepared:
        try:
            return {"built": self._build(), "problem": None}
        except NodeError as error:
            return {"built": None, "problem": self._masked(str(error))}
        finally:
            remove_tree(self._scratch)

    def _build(self) -> str | None:
        """Returns the environment's folder, or None if the job is to build it itself."""
        asked, login = self._spec["environment"], self._login
        assert asked is not None
        if login is None and routes.is_known_direct(self._context, asked, self._client):
            return None
        if login:
            self._load(login)
        if not self._spec["image"] and (environments := for_job(self._context, self._spec, self._client)):
            shared = environments.find(asked["pins"])
            if shared and all(environments.tools(shared, fetch=False).values()):
                return shared.folder
        is_direct = routes.is_direct(self._context, asked, self._client)
        if is_direct and login is None:
            return None
        with self._place() as context, self._proxy(is_needed=not is_direct) as proxy:
            if context is None or (environments := for_job(context, self._spec, self._client, proxy)) is None:
                return None
            where = "on the login node" if is_direct else "through this machine, since the node reaches no index"
            shared = environments.obtain(
                self._source, asked["pins"], lambda: self._say(f"Building the environment {where}")
            )
            environments.tools(shared)
            return shared.folder

    def _load(self, commands: list[str]) -> None:
        """Takes on the variables that the batch script will have once it has loaded its modules."""
        script = "".join(f"{{ {command}\n}} >&2\n" for command in commands) + "printf '\\0'; env -0"
        pairs = (pair.partition("=") for pair in self._context.run_script(script, ["bash", "-l"]).split("\0")[1:])
        self._context.env = {**{name: value for name, _, value in pairs if name}, **self._own}

    def _source(self) -> str:
        from farcast.runner.storage.sync import Syncer

        if not os.path.isdir(folder := os.path.join(self._scratch, "work")):
            os.makedirs(folder)
            manifest = self._root.objects.manifest(self._spec["snapshot"]) if self._spec["snapshot"] else None
            Syncer(self._root.objects, folder, folder + ".ledger", self._check, own=True).place(manifest or {})
        return folder

    @contextlib.contextmanager
    def _place(self) -> Iterator[BuildContext | None]:
        """Gives a container of the job's image if it has one, or None if only the job's own nodes can start that."""
        if (image := self._spec["image"]) is None:
            yield self._context
            return
        from farcast.runner.containers import base, engines, leftovers, pyxis
        from farcast.runner.job.workspace import Workspace
        from farcast.runner.storage.outputs import output_dir

        try:
            engine, program = engines.choose(image)
        except NodeError:
            engine = pyxis.Pyxis
        if engine is pyxis.Pyxis:
            self._say("The job builds its environment itself, since its image cannot be started here")
            yield None
            return
        folder = self._root.job(os.path.basename(self._scratch))
        folder.path, _ = os.path.join(self._scratch, "job"), self._source()
        os.makedirs(output_dir(folder))
        folder.mark("hostfile")
        image = {**image, "places": {}, "outside": [], "mounts": [], "own_code": False}
        container = engine(program, image, folder, Workspace(self._root, self._scratch), self._check)
        container.fetch(self._private["registry"], lambda: self._say("Fetching the image"))
        container.share(self._context.cache.folder())
        try:
            container.start(None, afresh=True)
            env = {**base.login_variables(), "PATH": os.defpath, **self._own}
            place = (container.identity, container.build_command)
            yield BuildContext(self._context.cache, env, self._check, self._say, self._warn, place)
        finally:
            container.stop(0)
            leftovers.clear(folder, self._warn, stopped=True)

    @contextlib.contextmanager
    def _proxy(self, *, is_needed: bool) -> Iterator[str | None]:
        if not is_needed:
            yield None
            return
        from farcast.runner.environments.proxy import Proxy

        with Proxy(self._wire, self._send) as address:
            yield address
