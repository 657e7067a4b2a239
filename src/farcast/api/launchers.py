"""What the Hydra launcher and the executor need beyond `Client`, to run a program's own work as trials."""

import contextlib
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from farcast.api import resident
from farcast.api.client import Client
from farcast.api.group import GroupHandle
from farcast.api.handle import JobHandle
from farcast.api.sources import read
from farcast.api.sweeps import start
from farcast.model.clouds import Consent
from farcast.model.groups import Axis, Trial, TrialBatch
from farcast.model.job import Job, Workdir


class RemoteTraceback(Exception):
    """The cause of an exception that was raised on a node."""


class LauncherClient(Client):
    """In each method, `farcast-outputs` is made in `origin`."""

    _secrets: Mapping[str, str] = {}
    """Those that the file last read has spelled out."""

    def read(self, file: str | None, overrides: Sequence[str], format: str | None = None) -> Job:
        """Without `file`, the current folder is the workdir. The caller has to give it a `run`."""
        job, _, self._secrets = read(file or {"workdir": "."}, overrides, ["false"], format, self._context)
        return job

    def read_data(self, keys: Mapping[str, Any]) -> Job:
        """Reads a native job without its `run`."""
        job, _, self._secrets = read(keys, (), ["false"], None, self._context)
        return job

    def changes(self, sweep: GroupHandle) -> Iterator[list[Trial]]:
        """Yields the trials that have begun or ended since the last time, until the sweep has ended."""
        from farcast.controller.groups import changes

        return changes(self._context, sweep.group, pull=True, deadline=None)

    def fetch_finished(self, sweep: GroupHandle) -> None:
        """Fetches the outputs of the trials that have ended. What fails now is tried again when their job ends."""
        from farcast.workloads.sweeps.fetching import fetch_early

        fetch_early(self._context, sweep.id)

    def withdraw_trial(self, sweep: GroupHandle, number: int) -> bool:
        """Keeps a trial from starting. Returns False if it has started, or if its node cannot be asked."""
        from farcast.workloads.sweeps.steering import withdraw_trial

        return withdraw_trial(self._context, sweep.group, number)

    def run_one(self, job: Job, origin: str, *, on: str | None, yes: Consent) -> JobHandle:
        return self._submit(job, origin, self._secrets, on=on, yes=yes)

    def run_trials(
        self,
        job: Job,
        origin: str,
        parameters: Sequence[Mapping[str, str]],
        *,
        parallel: int | None,
        on: str | None,
        yes: Consent,
    ) -> GroupHandle:
        """A sweep whose script tells its trials apart by their numbers, and goes from one to the next by itself."""
        keys = tuple(dict.fromkeys(key for own in parameters for key in own))
        axis = Axis(keys, tuple(tuple(own.get(key, "") for key in keys) for own in parameters))
        batch = TrialBatch(job=job, trials=[(number, {}, None) for number in range(len(parameters))], resident=True)
        group = start(
            self._context,
            [axis],
            [batch],
            origin,
            self._secrets,
            parallel=parallel,
            metric=None,
            maximize=False,
            on=on,
            cluster=None,
            setup=False,
            yes=yes,
        )
        return self._group_handle(group)


def add_worker(bundle: str, script: str) -> None:
    """Puts a script into a job's bundle as `worker.py`, with `resident.py`, which takes it from trial to trial."""
    shutil.copy(script, os.path.join(bundle, "worker.py"))
    shutil.copy(resident.__file__, os.path.join(bundle, "resident.py"))


def inside(path: str, folder: str) -> str | None:
    """The path relative to the folder, if it lies there."""
    relative = os.path.relpath(os.path.realpath(path), os.path.realpath(folder))
    return None if relative.split(os.sep)[0] == os.pardir else relative


def import_places(workdir: Workdir | None, paths: Iterable[str]) -> tuple[str, list[str]]:
    """Returns where the current folder is in a workspace, and from there those of the paths that are sent along."""
    top = os.path.expanduser(workdir.path) if workdir and workdir.path else None
    cwd = (top and inside(".", top)) or "."
    sent = (top and inside(path or ".", top) for path in paths if not inside(path or ".", sys.prefix))
    return cwd, [*(os.path.relpath(path, cwd) for path in sent if path), "."]


def tidy(fetched: str, names: Collection[str]) -> None:
    """Removes these files from each trial's folder, and keeps anything else that a trial has written there."""
    for folder, _, present in os.walk(fetched, topdown=False):
        if os.path.dirname(folder) == fetched:
            for name in {*names} & {*present}:
                os.remove(os.path.join(folder, name))
        if not os.listdir(folder):
            os.rmdir(folder)


def remove_if_unused(outputs: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if os.listdir(outputs) == [".gitignore"]:
            shutil.rmtree(outputs)
