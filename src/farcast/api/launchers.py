"""What another tool's launcher needs beyond `Client`: to change a job between reading and running it."""

from collections.abc import Mapping, Sequence

from farcast.api.client import Client
from farcast.api.group import GroupHandle
from farcast.api.handle import JobHandle
from farcast.api.sources import read
from farcast.api.sweeps import start
from farcast.model.clouds import Consent
from farcast.model.groups import Axis, TrialBatch
from farcast.model.job import Job


class LauncherClient(Client):
    """In each method, `farcast-outputs` is made in `origin`."""

    _secrets: Mapping[str, str] = {}
    """Those that the file last read has spelled out."""

    def read(self, file: str | None, overrides: Sequence[str], format: str | None = None) -> Job:
        """Without `file`, the current folder is the workdir. The caller has to give it a `run`."""
        job, _, self._secrets = read(file or {"workdir": "."}, overrides, ["false"], format, self._context)
        return job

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
