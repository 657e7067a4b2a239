"""Farcast's own job file."""

import posixpath
import re
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from farcast.formats.decode import INVALID, Decoder
from farcast.formats.environments import without_index_logins
from farcast.formats.paths import check_exists, client_path
from farcast.formats.tree import Node, Report
from farcast.model.errors import InputError
from farcast.model.job import Input, Job, Output, Volume, Workdir, is_url, job_part
from farcast.model.pipeline import step_part
from farcast.model.ray import RayWorkers
from farcast.model.resources import Gpus, Machine, Resources, combined
from farcast.model.transfers import is_web

GIT_TOKEN = "GIT_TOKEN"
_TOKEN_START = r"gh[a-z]_|github_pat_|glpat-|hf_"
_SCRIPTS = ("setup", "prepare", "run", "teardown")


def read(root: Node, folder: str, report: Report, *, smoke: bool = False, is_step: bool = False) -> list[Job]:
    """The job in `root`. Relative paths on the client start from `folder`."""
    if isinstance(root.value, dict):
        changes = smoke and (root.get("test") or root).get("smoke")
        if changes and isinstance(changes.value, dict):
            root = root.holding(root.value | changes.value)
        root = without_index_logins(_with_unix_scripts(_without_secret_values(root, report)), report)
    job = _NativeDecoder(root, folder, report, is_step=is_step).value(root, Job)
    return [] if job is INVALID else [job]


def read_machine(node: Node, report: Report) -> Machine | None:
    machine = _NativeDecoder(node, "", report).value(node, Machine, "resources")
    return None if machine is INVALID else machine


def _with_unix_scripts(root: Node) -> Node:
    """Replaces the Windows line ends that JSON keeps inside strings. A command from the command line is left alone."""
    assert isinstance(root.value, dict)
    scripts = {
        key: node.holding(re.sub(r"\r+\n", "\n", node.value))
        for key in _SCRIPTS
        if (node := root.get(key)) and node.line and isinstance(node.value, str) and "\r\n" in node.value
    }
    return root.holding(root.value | scripts)


def _with_count(gpus: Gpus, of_job: Gpus | None) -> Gpus:
    """Gives GPUs that name no number the job's number, or else 1."""
    whole = combined(of_job or Gpus(count=1), gpus) or gpus
    return replace(gpus, count=whole.count, total=whole.total)


def _without_secret_values(root: Node, report: Report) -> Node:
    """Moves the values of `secrets.NAME=value` overrides into the report, and refuses values in a file."""
    secrets = root.get("secrets")
    if secrets is None:
        return root
    given = secrets.value if isinstance(secrets.value, dict) else {}
    listed = secrets.base if isinstance(secrets.value, dict) else secrets
    names = list(listed.as_list()) if listed else []
    in_file = [node for node in given.values() if node.line] + [
        node for node in names if isinstance(node.value, str) and "=" in node.value
    ]
    if in_file:
        advice = "List them as `secrets: [NAME]`, and store each value with `farcast secrets set NAME`."
        report.error(in_file[0], "secrets", f"`secrets` holds names only. {advice}")
        return root.without("secrets")
    for name, value in given.items():
        report.secret_values[name] = value.typed or str(value.value)
    names += [Node(name) for name in given if all(name != node.value for node in names)]
    return root.merged(Node({"secrets": secrets.beside(names)}))


class _NativeDecoder(Decoder):
    """Adds the rules that span several keys. Each runs as soon as its own keys are valid, whatever else is wrong."""

    def __init__(self, root: Node, folder: str, report: Report, *, is_step: bool = False) -> None:
        super().__init__(report)
        self._is_step = is_step
        self._root = root
        self._folder = folder

    def value(self, node: Node, annotation: Any, key: str = "") -> Any:
        value = super().value(node, annotation, key)
        is_choice, key = "any_of" in key, node.origin or key
        if not isinstance(value, Struct):
            return value
        if isinstance(value, Workdir):
            return self._workdir(value, node)
        if isinstance(value, Gpus):
            return self._gpus(value, node, key, is_choice=is_choice)
        if isinstance(value, Resources) and value.any_of:
            choices = (replace(one, gpus=one.gpus and _with_count(one.gpus, value.gpus)) for one in value.any_of)
            return replace(value, any_of=tuple(choices))
        if isinstance(value, Input):
            return self._input(value, node, key)
        if isinstance(value, Output):
            return self._output(value, node, key)
        if isinstance(value, Volume) and (
            (value.host_path and value.name) or not (value.host_path or value.name or value.size)
        ):
            self._error(node, key, "needs one of `name`, `host_path` and `size`. Give exactly one.")
        if isinstance(value, RayWorkers) and value.max_workers is not None and value.max_workers < value.min_workers:
            self._error(node.get("max_workers") or node, key, "is below the least number of workers. Raise it.")
        return value

    def build(self, struct: Any, values: dict[str, Any]) -> Any:
        if struct is Job:
            assert isinstance(self._root.value, dict)
            if "workdir" not in self._root.value:
                values["workdir"] = Workdir(path=self._folder)
            self._check_job({name: value for name, value in values.items() if value is not INVALID})
        return super().build(struct, values)

    def _workdir(self, workdir: Workdir, node: Node) -> Workdir:
        if workdir.git:
            if workdir.path:
                self._report.error(node, "workdir", "`workdir` has both `path` and `git`. Keep one of them.")
            return self._without_password(workdir)
        if workdir.ref:
            self._report.error(node.get("ref"), "workdir.ref", "`workdir.ref` needs `workdir.git`. Add it.")
        path = client_path(workdir.path or ".", self._folder)
        if is_url(path):
            self._report.error(node, "workdir", "`workdir` is a URL. For a repository, write `workdir: {git: URL}`.")
        place = node.get("path") or node
        check_exists(path, place, place.origin or "workdir", self._report, folder=True)
        return replace(workdir, path=path)

    def _without_password(self, workdir: Workdir) -> Workdir:
        """Moves a password or token in the repository's URL into the secret `GIT_TOKEN`."""
        match = re.fullmatch(r"(?i)(https?://)([^/@:]*)(?::([^/]*))?@([^/@]*(?:/.*)?)", workdir.git or "")
        if not match or (match[3] is None and not re.match(_TOKEN_START, match[2])):
            return workdir
        from urllib.parse import unquote

        scheme, user, password, rest = match.groups()
        if password in (None, "", "x-oauth-basic") or re.match(_TOKEN_START, user):
            user, password = "", user
        # A deploy token or a password works only with its own user.
        user = "" if user in ("oauth2", "x-access-token") else user
        self._report.secret_values[GIT_TOKEN] = unquote(password)
        return replace(workdir, git=f"{scheme}{user}{user and '@'}{rest}", token=GIT_TOKEN)

    def _gpus(self, gpus: Gpus, node: Node, key: str, *, is_choice: bool) -> Gpus | None:
        if gpus.count is not None and gpus.total is not None:
            self._report.error(node, key, f"`{key}` has both `count` and `total`. Keep one of them.")
        if gpus.count == 0:
            return None
        return gpus if is_choice else _with_count(gpus, None)

    def _input(self, given: Input, node: Node, key: str) -> Input:
        source = client_path(given.source, self._folder)
        place = node.get("from") or node
        check_exists(source, place, place.origin or key, self._report)
        if step_part(source) and not self._is_step:
            self._error(place, key, "is a step's output, and this file has no `steps`. Write `job://ID/PATH`.")
        if (part := job_part(source) or step_part(source)) and (not part[0] or ".." in part[1].split("/")):
            kind, name = ("step", "NAME") if step_part(source) else ("job", "ID")
            advice = f"Write `{kind}://{name}` or `{kind}://{name}/PATH`."
            self._error(place, key, f"names no part of a {kind}'s outputs. {advice}")
        elif part and (given.mode == "stream" or given.writable):
            self._error(node, key, "is another job's output, which can only be copied. Remove `mode` and `writable`.")
        elif given.mode == "stream" and not is_url(source):
            self._error(place, key, "is on this machine, so it cannot be streamed. Copy it instead.")
        elif given.writable and given.mode != "stream":
            self._error(node, key, "is a copy, so writes cannot reach its source. Add `mode: stream`.")
        self._check_url(source, place, key, written=given.writable)
        return replace(given, source=source)

    def _output(self, given: Output, node: Node, key: str) -> Output:
        if given.restore and not is_url(given.to):
            self._error(node, key, "goes to this machine, and `restore` needs a bucket. Name a bucket.")
        self._check_url(given.to, node.get("to") or node, key, written=True)
        return replace(given, to=client_path(given.to, self._folder))

    def _check_url(self, url: str, node: Node, key: str, *, written: bool) -> None:
        scheme, _, rest = url.partition("://")
        if job_part(url) or step_part(url):
            if written:
                self._error(node, key, "is another job's output, which never changes. Name a folder or a bucket.")
        elif is_url(url) and not rest.partition("/")[0]:
            self._error(node, key, f"names no {'server' if is_web(url) else 'bucket'}. Write `{scheme}://NAME/PATH`.")
        elif is_url(url) and written and is_web(url):
            self._error(node, key, "is on a web server, which cannot be written to. Name a bucket.")

    def _error(self, node: Node, key: str, message: str) -> None:
        self._report.error(node, node.origin or key, f"`{node.origin or key}` {message}")

    def _check_ports(self, ports: tuple[str, ...]) -> None:
        from farcast.model.ports import pairs_of

        given = self._root.get("ports") or self._root
        for place, port in zip(given.as_list(), ports, strict=False):
            try:
                pairs_of([port], most=None)
            except InputError as error:
                self._report.error(place, "ports", str(error))

    def _check_job(self, values: dict[str, Any]) -> None:
        for name in values.get("secrets", ()):
            if name in values.get("env", ()):
                message = f"`{name}` is in both `env` and `secrets`. Remove it from one of them."
                place = (self._root.get("env") or self._root).get(name)
                self._report.error(place, "secrets", message)
        if values.get("min_gpu_utilization") is not None and not self._root.get("stall_timeout"):
            message = "`min_gpu_utilization` needs `stall_timeout`, which says for how long. Add it."
            self._report.error(self._root.get("min_gpu_utilization"), "min_gpu_utilization", message)
        if values.get("ports"):
            self._check_ports(values["ports"])
        if values.get("shell") == ():
            self._report.error(self._root.get("shell"), "shell", "`shell` is empty. Name a program, such as `bash`.")
        for section in ("inputs", "outputs"):
            seen: dict[str, str] = {}
            for path in values.get(section, ()):
                if (first := seen.setdefault(posixpath.normpath(path), path)) != path:
                    message = f"`{path}` and `{first}` in `{section}` are the same path. Keep one of them."
                    self._report.error(self._root.get(section), f"{section}.{path}", message)
