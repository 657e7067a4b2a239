"""Compares two jobs' settings, packages and submitted files. No secret appears in the result."""

import difflib
import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping

from farcast.lifecycle.context import CommandContext
from farcast.lifecycle.journals.history import history
from farcast.lifecycle.nodes import NodeContext
from farcast.model.differences import Change, Difference, FileChange
from farcast.model.errors import InputError
from farcast.model.job import long_form
from farcast.model.launch import Snapshot
from farcast.model.submission import Submission
from farcast.model.transfers import shown, without_credentials
from farcast.runner.protocol.manifest import FOLDER
from farcast.runner.protocol.trials import TABLE
from farcast.runner.shared.masking import Masker

_LARGEST = 2**20
_MOST_PATCHES = 200
_HIDDEN = "***"
_SECRET_WORD = r"(?:token|secret|passw(?:or)?d|credentials?|(?:api|access|secret|private|auth)_?key)"
_SECRET_NAME = re.compile(rf"(?i)^env\.(?:\w*{_SECRET_WORD}|\w+_key)$")
_ASSIGNED = re.compile(
    rf"""(?i)({_SECRET_WORD}["']?\s*[:=]\s*)("[^"\n]{{6,}}"|'[^'\n]{{6,}}'|[\w+/=-]{{8,}}(?=\s|$))"""
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_SECRET_FILE = re.compile(r"(^|/)(\.env(\..*)?|.*\.(env|pem|key)|\.netrc|\.pypirc|id_\w+|credentials.*|secrets?\..*)$")

_File = tuple[Snapshot, bytes, bytes]
"""A file's snapshot, its path there and its entry."""


def compare(context: CommandContext, before: str, after: str) -> Difference:
    jobs = {job: context.jobs.submission(job) for job in (before, after)}
    names = {*context.secrets.names(), *(name for one in jobs.values() for name in one.job.secrets)}
    values = [value for name in names for value in (context.secrets.get(name), os.environ.get(name)) if value]
    masker = Masker([*values, *(value for job in jobs for value in context.given_secrets.get(job, {}).values())])

    def safe(text: str) -> str:
        text = (masker.feed(text.encode(errors="replace")) + masker.finish()).decode(errors="replace")
        return _URL_LOGIN.sub(_HIDDEN, _ASSIGNED.sub(rf"\1{_HIDDEN}", text))

    def value(name: str, text: str | None) -> str | None:
        return text and (_HIDDEN if _SECRET_NAME.match(name) else safe(text))

    problems: list[str] = []
    settings = _changes(*(_settings(context, job, jobs[job]) for job in (before, after)))
    packages = [_packages(context, job, jobs[job], problems) for job in (before, after)]
    files = _file_changes(context, *(_files(context, job, jobs[job], problems) for job in (before, after)))
    return Difference(
        before=before,
        after=after,
        settings=[Change(one.name, value(one.name, one.before), value(one.name, one.after)) for one in settings],
        packages=[] if None in packages else _changes(packages[0] or {}, packages[1] or {}),
        files=[FileChange(one.path, one.change, one.patch and safe(one.patch), one.note) for one in files],
        problems=problems,
    )


def _changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[Change]:
    pairs = ((name, before.get(name), after.get(name)) for name in {**before, **after})
    return [Change(name, old, new) for name, old, new in pairs if old != new]


def _settings(context: NodeContext, job: str, submission: Submission) -> dict[str, str]:
    data = long_form(without_credentials(submission.job))
    data["target"] = context.jobs.get(job).target
    for path, template in submission.templates.items():
        data["outputs"][path]["to"] = shown(template)
    data["continues"] = submission.continues and submission.continues.job
    data["commit"] = f"{submission.commit} with changes" if submission.dirty else submission.commit
    data["inputs"].pop(TABLE, None)
    return dict(_flat("", data))


def _flat(key: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flat(f"{key}.{name}" if key else name, inner)
    elif value not in (None, []):
        yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _packages(context: NodeContext, job: str, submission: Submission, problems: list[str]) -> dict[str, str] | None:
    if submission.environment is None:
        return {}
    if (versions := history(context, job, refresh=True).versions) is None:
        problems.append(f"job {job} has recorded no versions, so the packages are not compared")
        return None
    rows = {f"{name} ({origin})" if origin else name: version for name, version, origin in versions.rows()}
    return {"python": versions.python} | rows


def _files(context: NodeContext, job: str, submission: Submission, problems: list[str]) -> dict[str, _File]:
    found = {}
    inputs = {submission.file_paths.get(path, path): one for path, one in submission.inputs.items() if path != TABLE}
    parts = {path: one for path, one in submission.parts.items() if path}
    for top, snapshot in {"": submission.code, **inputs, **parts}.items():
        if snapshot and (manifest := context.snapshots.manifest(snapshot.id)) is None:
            problems.append(f"the list of {snapshot.source} for job {job} is no longer stored")
        elif snapshot:
            for path, entry in (manifest or {}).items():
                found[posixpath.normpath(posixpath.join(top, path.decode(errors="replace")))] = (snapshot, path, entry)
    if submission.adopted:
        problems.append(f"job {job} was sent by another client, so its files and most of its settings are not known")
    return found


def _file_changes(context: NodeContext, before: dict[str, _File], after: dict[str, _File]) -> list[FileChange]:
    found: list[FileChange] = []
    for path in sorted({*before, *after}):
        old, new = before.get(path), after.get(path)
        if old and new and old[2] == new[2]:
            continue
        patch, note = (None, "not shown") if len(found) >= _MOST_PATCHES else _patch(context, path, old, new)
        found.append(FileChange(path, "changed" if old and new else "added" if new else "removed", patch, note))
    return found


def _patch(context: NodeContext, path: str, old: _File | None, new: _File | None) -> tuple[str | None, str | None]:
    """Returns a unified diff, or why there is none."""
    entries = [file[2].split() for file in (old, new) if file]
    if old and new and entries[0][1:] == entries[1][1:]:
        return None, f"mode {entries[0][0].decode()} to {entries[1][0].decode()}"
    if _SECRET_FILE.search(path):
        return None, "it may hold secrets"
    if any(int(size) > _LARGEST or mode == FOLDER for mode, _, size in entries):
        return None, "a folder" if any(mode == FOLDER for mode, _, _ in entries) else "over 1 MB"
    try:
        texts = [
            context.snapshots.content(*file).decode() if file and not file[2].endswith(b" 0") else ""
            for file in (old, new)
        ]
    except InputError:
        return None, "its content is not stored here"
    except UnicodeDecodeError:
        return None, "not text"
    if any("\0" in text or "PRIVATE KEY-----" in text for text in texts):
        return None, "not text" if any("\0" in text for text in texts) else "it may hold secrets"
    lines = list(difflib.unified_diff(texts[0].splitlines(True), texts[1].splitlines(True)))[2:]
    return "".join(line if line.endswith("\n") else f"{line}\n" for line in lines), None
