"""Where a dstack task's code comes from and goes: `repos`, `files` and `working_dir`."""

import os
import posixpath
import re
import shlex

from farcast.formats.paths import client_path, copied_input
from farcast.formats.source import Draft, Section, Source
from farcast.formats.tree import Node
from farcast.model.job import is_url

_IGNORE_FILES = [".dstackignore", ".farcastignore"]


def add_code(job: Draft, task: Section) -> str:
    """Adds the workdir and the inputs, and returns the line that takes the script to its `working_dir`."""
    source = task.source
    working_dir, legacy_dir = task.text("working_dir"), task.text("repo_dir")
    repos = [_long_form(item, source) for item in task.items("repos")]
    files = [_long_form(item, source) for item in task.items("files")]
    job["workdir"] = None if files else {"path": _implied_repository(source.folder), "ignore_files": _IGNORE_FILES}
    # The workspace stands for the repository's place in the container, or else for `working_dir`.
    home = working_dir if working_dir and working_dir.startswith(("/", "~")) else "/workflow"
    root = posixpath.normpath(posixpath.join(home, legacy_dir or "."))
    for repo in repos[1:]:
        repo.rest()
        source.error(repo.place or source.root, "is a second repository, and dstack itself takes one. Remove it.")
    if repos:
        job["workdir"] = _repository(repos[0])
        root = posixpath.normpath(_inside(home, repos[0].text("path") or legacy_dir or "."))
    start = posixpath.normpath(_inside(home, working_dir or ".")) if working_dir else home
    if not working_dir and repos and (repos[0].text("path") or "").startswith(("/", "~")):
        start = root
    for file in files:
        if (local := file.required("local_path")) and (location := source.text(local)):
            path = _in_workspace(_inside(start, file.text("path") or location), root)
            if path == "." and job["workdir"] is None:
                job["workdir"] = {"path": local, "ignore_files": _IGNORE_FILES}
            else:
                job["inputs"][path] = copied_input(path, local)
    below = _in_workspace(start, root)
    is_outside = below.startswith(("/", "~"))
    if is_outside or _mentions(task, root):
        message = f"the code is in the job's workspace, not at {root}. Use relative paths or `$DSTACK_REPO_DIR`."
        source.report.warn(task.node("repos", "files") or task.node("working_dir") or source.root, None, message)
    return "" if below == "." or is_outside else f"cd {shlex.quote(below)} || exit\n"


def _implied_repository(folder: str) -> str:
    """The code of a task without `repos`. Older dstack sent the repository that it was called from."""
    here = os.getcwd()
    inside = folder.startswith(os.path.join(here, ""))
    return here if inside and os.path.exists(os.path.join(here, ".git")) else folder


def _mentions(task: Section, path: str) -> bool:
    return any(re.search(rf"(?<![\w./-]){re.escape(path)}(?![\w.-])", text) for text in task.texts("commands"))


def _inside(folder: str, path: str) -> str:
    return path if path.startswith("~") else posixpath.join(folder, path)


def _in_workspace(path: str, root: str) -> str:
    path = posixpath.normpath(path)
    return "." if path == root else path.removeprefix(root.rstrip("/") + "/")


def _long_form(item: Node, source: Source) -> Section:
    """Expands `LOCAL`, `LOCAL:PATH`, `URL` or `URL:PATH` into the mapping that it stands for."""
    if isinstance(item.value, dict):
        return source.section(item)
    text = source.text(item) or "."
    match = re.fullmatch(r"(\w+://[^/]+/[^:]*|[\w.-]+@[\w.-]+:[^:]*|[^:]*)(?::(.*))?", text, re.DOTALL)
    assert match is not None
    remote = is_url(match[1]) or ":" in match[1]
    parts = {"url" if remote else "local_path": match[1], "path": match[2]}
    return source.section(item.beside({key: item.beside(part) for key, part in parts.items() if part}))


def _repository(repo: Section) -> Draft | None:
    source = repo.source
    url, local = repo.node("url"), repo.node("local_path")
    commit, branch = repo.node("hash"), repo.node("branch")
    repo.accept("if_exists")
    if url:
        return {"git": url, "ref": commit or branch}
    if local is None or (location := source.text(local)) is None:
        repo.required("local_path")
        return None
    if commit or branch:
        return {"git": local.beside(os.path.expanduser(client_path(location, source.folder))), "ref": commit or branch}
    return {"path": local, "ignore_files": _IGNORE_FILES, "include_git": True}
