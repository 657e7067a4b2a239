"""Installs a job's requirements and its projects' dependencies into a new shared environment, with uv."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import tempfile
import urllib.parse

from farcast.runner.environments import requirements, versions
from farcast.runner.environments.commands import ToolError
from farcast.runner.shared.files import read_file, remove_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from farcast.runner.environments.uv import Uv
    from farcast.runner.protocol.environments import EnvironmentSpec, Project

WRAPPER = os.path.join(os.path.dirname(__file__), "wrapper.py")


class Installer:
    def __init__(self, uv: Uv, spec: EnvironmentSpec, source: str, extra: Sequence[str]) -> None:
        """`source` is a folder with the job's files, and `extra` are requirements of Farcast's own."""
        self._uv = uv
        self._spec = spec
        self._source = source
        texts = requirements.with_logins(spec["requirements"], source, spec["files"])
        self._requirements, self.options = requirements.split_options([*texts, *extra], source, uv.context.env)

    def install(self, folder: str, site: str, *, inherits: bool) -> list[str]:
        """Returns the folders of the job's own projects, which each workspace has to install for itself."""
        python = os.path.join(folder, "bin", "python")
        through = []
        if inherits:
            with open(wrapper := os.path.join(folder, "wrapper.py"), "wb") as copy:
                copy.write(read_file(WRAPPER) or b"")
            through = [python, wrapper, "build"]
        with contextlib.ExitStack() as stack:
            arguments = self._arguments(python, stack)
            command = ("pip", "install", "--python", python, *arguments, *self._byte_code())
            self._uv.run(*command, asked=self.options, folder=self._source, through=through)
            if damaged := _incomplete(site):  # uv trusts its cache, from which a purge may have taken files.
                self._uv.run("cache", "clean", *damaged, quiet=True)
                again = [f"--reinstall-package={name}" for name in damaged]
                self._uv.run(*command, *again, asked=self.options, folder=self._source, through=through)
        own = self._own_projects(site)
        if own:
            self._uv.run("pip", "uninstall", "--python", python, *own, quiet=True)
        return list(own.values())

    def install_projects(self, python: str, folders: Sequence[str]) -> None:
        """The shared environment's build has left their build tools in uv's cache, for a node without an index."""
        command = ["pip", "install", "--python", python, "--no-deps", *(f"--editable=./{one}" for one in folders)]
        try:
            self._uv.run(*command, "--offline", asked=self.options, folder=self._source, quiet=True)
        except ToolError:
            self._uv.run(*command, asked=self.options, folder=self._source, quiet=True)

    def _arguments(self, python: str, stack: contextlib.ExitStack) -> list[str]:
        spec, pins = self._spec, self._spec["pins"]
        texts, arguments = list(self._requirements), []
        if pins and not spec["declared"]:  # The scripts' installs may contradict each other, but their result cannot.
            return ["--no-deps", "-r", stack.enter_context(self._file(requirements.pinned(pins["packages"])))]
        for project in spec["projects"]:
            extras = [f"--extra={extra}" for extra in project["extras"]]
            if project["locked"]:
                texts += self._locked(project, python, extras)
            elif project["packaged"]:
                texts.append(f"-e ./{project['folder']}" + (f"[{','.join(project['extras'])}]" if extras else ""))
            else:
                arguments += ["-r", os.path.join(project["folder"], "pyproject.toml"), *extras]
        exact = requirements.pinned(pins["packages"]) if pins else []
        constraints = requirements.with_logins(spec["constraints"], self._source, spec["files"])
        for flag, lines in (
            ("-r", texts),
            ("-c", constraints + [pin for pin in exact if " @" not in pin]),
            ("--overrides", [pin for pin in exact if " @" in pin]),
        ):
            if lines:
                arguments += [flag, stack.enter_context(self._file(lines))]
        return arguments

    def _locked(self, project: Project, python: str, extras: list[str]) -> list[str]:
        """Returns the lock's versions and digests as requirements, so that they can come from the site's own index."""
        folder = os.path.join(self._source, project["folder"])
        lock = os.path.normpath(os.path.join(project["folder"], "uv.lock"))
        text = (read_file(os.path.join(folder, "uv.lock")) or b"").decode(errors="replace")
        registries = list(dict.fromkeys(re.findall(r'registry = "(http[^"]+)"', text)))
        command = ("export", "--python", python, "--no-header", "--no-annotate", *extras)
        known = [url.rstrip("/") for url in (*self._uv.sources.index_urls(), self._uv.sources.client["default"] or "")]
        if not any(self._is_current(folder, python, url) for url in registries or [None]):
            self._uv.context.warn(f"{lock} does not match its pyproject.toml, and is used as it is. Run `uv lock`")
        if others := [url for url in registries if not any(one.endswith(url.rstrip("/")[8:]) for one in known)]:
            self.options["extra-index-url"] = " ".join([*self.options.get("extra-index-url", "").split(), *others])
        lines = self._uv.run(*command, "--frozen", folder=folder, quiet=True).replace("\\\n", " ").splitlines()
        return [re.sub(r"^(?:-e )?(\.\S*)(?<!\.whl)(?=$| ;)", rf"-e ./{project['folder']}/\1", line) for line in lines]

    def _is_current(self, folder: str, python: str, index: str | None) -> bool:
        """A lock counts as stale for another index than the one that it was made with."""
        try:
            check = ("lock", "--check", "--offline", "--python", python)
            self._uv.run(*check, asked={"index-url": index} if index else None, folder=folder, quiet=True)
        except ToolError:
            return False
        return True

    def _byte_code(self) -> list[str]:
        """A container's user would otherwise write it, into folders that the node's user then cannot remove."""
        return ["--compile-bytecode"] if self._uv.context.image else []

    @contextlib.contextmanager
    def _file(self, lines: Sequence[str]) -> Iterator[str]:
        """It is private, and gone after the build, since a line may hold a login."""
        with tempfile.NamedTemporaryFile(
            suffix=".txt", dir=self._uv.context.cache.folder("notes"), buffering=0
        ) as file:
            file.write(os.fsencode("\n".join(lines) + "\n"))
            yield file.name

    def _own_projects(self, site: str) -> dict[str, str]:
        found = {}
        for name, origin in versions.origins(site).items():
            path = urllib.parse.unquote(urllib.parse.urlsplit(origin["url"]).path)
            if "dir_info" in origin and (path + "/").startswith(self._source + "/"):
                found[name] = os.path.relpath(path, self._source)
        return found


def _incomplete(site: str) -> list[str]:
    """Returns the packages that lack a file which their own record lists."""
    present = {os.path.join(folder, name)[len(site) + 1 :] for folder, _, names in os.walk(site) for name in names}
    found = []
    for entry in (entry for entry in os.listdir(site) if entry.endswith(".dist-info")):
        rows = os.fsdecode(read_file(os.path.join(site, entry, "RECORD")) or b"").splitlines()
        paths = {row.rsplit(",", 2)[0] for row in rows if not row.startswith(('"', "../", "/"))}
        is_from_uv = (read_file(os.path.join(site, entry, "INSTALLER")) or b"").strip() == b"uv"
        if is_from_uv and any("__pycache__" not in path and not path.endswith("/") for path in paths - present):
            found.append(entry.partition("-")[0])
    return found


def protect(folder: str) -> None:
    """Makes the files read-only, so that a script which edits a package in place cannot change other jobs' copy."""
    remove_file(os.path.join(folder, "install.lock"))
    for _, _, names, descriptor in os.fwalk(folder):
        for name in names:
            mode = os.stat(name, dir_fd=descriptor, follow_symlinks=False).st_mode
            if stat.S_ISREG(mode) and mode & 0o222 and name != ".lock":
                with contextlib.suppress(PermissionError):
                    os.chmod(name, mode & 0o7555, dir_fd=descriptor)
