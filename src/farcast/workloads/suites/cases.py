"""From the jobs of a suite's file to what is submitted for each test. Pure."""

import fnmatch
import posixpath
import shlex
from collections import Counter
from collections.abc import Collection, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from farcast.lifecycle import targets, validation
from farcast.model.errors import InputError, suggest
from farcast.model.job import Job
from farcast.model.suite import SuiteEntry
from farcast.model.units import abridged
from farcast.runner.protocol.manifest import digest_of

RESULTS, ARTIFACTS = "results.json", "artifacts"
"""These are names in a test's folder of outputs."""

_GETTING_READY = 3600
"""Seconds for `setup`, and for Ray's nodes, where the test gives none. They are no part of its `timeout`."""
_OF_THE_CLUSTER = (
    *("target", "login", "nodes", "resources", "image", "python", "setup", "volumes", "labels", "idle_timeout"),
    *("on_idle", "slurm", "pbs", "kubernetes"),
)
_KEEPING = """farcast_keep() {{
  [ "$FARCAST_NODE_RANK" != 0 ] || [ ! -e "$1" ] || [ "$FARCAST_OUTPUT_DIR/.began" -nt "$1" ] || {{
    mkdir -p "$(dirname "$FARCAST_OUTPUT_DIR/$2")" && cp -RL -- "$1" "$FARCAST_OUTPUT_DIR/$2"
  }} || :
}}
farcast_collect() {{
{copies}
  rm -f "$FARCAST_OUTPUT_DIR/.began"
}}
: >"$FARCAST_OUTPUT_DIR/.began"
trap farcast_collect EXIT
trap 'exit 143' TERM
(
{run}
)"""
"""What is older than the script is an earlier test's, on the same cluster."""


class Case(Struct, frozen=True, kw_only=True):
    name: str
    """The name is unique in its suite."""
    job: Job
    entry: SuiteEntry
    shape: str
    """Tests with the same shape can share a cluster."""


def cases(jobs: Sequence[Job], on: str | None, *, smoke: bool) -> list[Case]:
    found, names, seen = [], Counter(job.name for job in jobs), Counter[str | None]()
    for job in jobs:
        seen[job.name] += 1
        entry, name = job.test or SuiteEntry(), f"{job.name}-{seen[job.name]}" if names[job.name] > 1 else str(job.name)
        try:
            ready = _as_submitted(job, entry, on, smoke=smoke)
        except InputError as error:
            raise InputError(f"the test {name}: {error}") from None
        roles = ready.ray and (ready.ray.head, ready.ray.workers)
        shape = digest_of(msgspec.json.encode([on, roles, *(getattr(ready, key) for key in _OF_THE_CLUSTER)]))[:8]
        for run in range(1, entry.repeat + 1):
            own = f"{name}#{run}" if entry.repeat > 1 else name
            found.append(Case(name=own, job=replace(ready, name=own[:200]), entry=entry, shape=shape))
    return found


def chosen(found: Sequence[Case], only: Sequence[str], among: Collection[str] | None) -> list[Case]:
    """`only` holds patterns for a name or a group."""

    def matches(case: Case, pattern: str) -> bool:
        names = filter(None, (case.name, case.name.partition("#")[0], case.entry.group))
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)

    for pattern in only:
        if not any(matches(case, pattern) for case in found):
            names = [case.name for case in found]
            advice = suggest(pattern, names) or f" The tests are {abridged(names, 20)}."
            raise InputError(f"no test matches `{pattern}`.{advice}")
    wanted = [case for case in found if not only or any(matches(case, pattern) for pattern in only)]
    return [case for case in wanted if among is None or case.name in among]


def artifact_path(name: str, path: str) -> str:
    return posixpath.join(ARTIFACTS, targets.slug(name, 100), posixpath.basename(path.rstrip("/")) or "root")


def _as_submitted(job: Job, entry: SuiteEntry, on: str | None, *, smoke: bool) -> Job:
    job = validation.completed(job, on)
    defaults = {"TEST_OUTPUT_JSON": entry.results or f"{{FARCAST_OUTPUT_DIR}}/{RESULTS}", "IS_SMOKE_TEST": str(+smoke)}
    if job.timeout:
        ray = job.ray and replace(job.ray, wait_timeout=job.ray.wait_timeout or _GETTING_READY)
        limits = {
            "setup_timeout": job.setup_timeout or _GETTING_READY,
            "prepare_timeout": job.prepare_timeout or job.timeout,
        }
        job = replace(job, ray=ray, **limits)
    return replace(job, test=None, node_env=defaults | job.node_env, run=_keeping(job, entry))


def _keeping(job: Job, entry: SuiteEntry) -> str:
    """Returns the script, followed by copying its files to the outputs. That works wherever the script runs."""
    files = {artifact_path(name, path): _quoted(path) for name, path in entry.artifacts.items()}
    if entry.results or "TEST_OUTPUT_JSON" in job.env:
        files[RESULTS] = '"$TEST_OUTPUT_JSON"'
    if not files:
        return job.run
    if posixpath.basename(job.shell[0]) not in ("bash", "sh", "dash", "zsh"):
        raise InputError(
            f"`test.results` and `test.artifacts` need a POSIX `shell`, not {job.shell[0]}. "
            "Write the files to $FARCAST_OUTPUT_DIR instead."
        )
    copies = "\n".join(f"  farcast_keep {path} {shlex.quote(name)}" for name, path in files.items())
    return _KEEPING.format(copies=copies, run=job.run)


def _quoted(path: str) -> str:
    return "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)
