"""Runs each batch of a sweeper: as a sweep of Farcast's, or as tasks of one job that drives Ray."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hydra.core.utils import JobReturn, configure_log, filter_overrides, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict

from farcast.api.group import GroupHandle
from farcast.api.handle import JobHandle
from farcast.api.launchers import LauncherClient, inside
from farcast.model.errors import FarcastError
from farcast.model.job import Job
from hydra_plugins.farcast_launcher import _bundle, _jobs, _returns
from hydra_plugins.farcast_launcher._terminal import Terminal

_LAST_LINES = 30
"""Seconds that the output may take to arrive once the jobs have ended."""


class Batches:
    def __init__(
        self, kind: str, settings: Mapping[Any, Any], context: HydraContext, function: TaskFunction, config: DictConfig
    ) -> None:
        with _without_traceback():
            _jobs.check(kind, settings)
            self._terminal = Terminal(settings.get("logging"), confirm=settings["confirm"])
        self._kind = kind
        self._settings = settings
        self._function = function
        self._config = config
        self._application = _bundle.this_application()
        self._client = LauncherClient(listener=self._terminal.show)
        self._composed: dict[tuple[str, ...], DictConfig] = {}
        self._loader = context.config_loader
        self._compose = self._loader.load_sweep_config
        self._cache_composed_configs()

    def launch(self, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        del self._loader.load_sweep_config  # The loader may be pickled.
        try:
            return self._launch(batch, first)
        finally:
            self._cache_composed_configs()

    def _cache_composed_configs(self) -> None:
        """Keeps the configurations that a sweeper composes to validate its jobs.

        Composing them again would be most of what a short job costs.
        """
        self._loader.load_sweep_config = self._remember  # type: ignore[method-assign]

    def _launch(self, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        folder = str(self._config.hydra.sweep.dir)
        os.makedirs(folder, exist_ok=True)
        configs = [self._numbered(overrides, number) for number, overrides in enumerate(batch, first)]
        self._composed.clear()
        if not configs:
            return []
        with _without_traceback():
            job, handle = self._submit(batch, configs, folder)
            self._terminal.say(f"Launching {len(batch)} jobs on {handle.status(refresh=False).target} as {handle.id}")
            for number, overrides in enumerate(batch, first):
                self._terminal.say(f"\t#{number} : {' '.join(filter_overrides(overrides))}")
            self._follow(handle)
            fetched = os.path.join(os.path.realpath(folder), "farcast-outputs", handle.id)
            returns = [
                _returns.job_return(config, os.path.join(fetched, str(number)), folder, why, self._terminal.warn)
                for number, (config, why) in enumerate(
                    zip(configs, _failure_messages(handle, len(configs)), strict=True)
                )
            ]
            _returns.tidy(fetched)
            if self._kind == "farcast_ray_aws":
                _jobs.after_sweep(self._client, job, self._settings, self._terminal.warn)
        return returns

    def _remember(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = self._composed[tuple(sweep_overrides)] = self._compose(master_config, sweep_overrides)
        return config

    def _numbered(self, overrides: Sequence[str], number: int) -> DictConfig:
        config = self._composed.pop(tuple(overrides), None) or self._compose(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        return config

    def _submit(
        self, batch: Sequence[Sequence[str]], configs: list[DictConfig], folder: str
    ) -> tuple[Job, JobHandle | GroupHandle]:
        client, settings, name = self._client, self._settings, self._config.hydra.job.name
        in_place, there = _jobs.runs_in_place(self._kind, settings), inside(folder, ".") or "multirun"
        if self._kind == "farcast_ray_aws":
            job = _jobs.cluster_job(client, settings, name, folder, there)
        else:
            job = _jobs.native_job(client, settings, name)
        if self._kind == "farcast_ray" and not in_place:
            job = _jobs.with_results(job, folder, there)
        on, ray = "local" if in_place else settings["target"], settings.get("ray")
        with tempfile.TemporaryDirectory(prefix="farcast-") as bundle:
            job, request = _jobs.worker_job(job, settings, self._application, bundle, folder, in_place=in_place)
            request["ray"] = ray and {"init": ray["init"], "remote": ray["remote"], "folder": there}
            _bundle.write(bundle, self._application, self._function, configs, request)
            if ray:
                return job, client.run_one(job, folder, on=on, yes=self._terminal.consent)
            parameters = [dict(word.lstrip("+").partition("=")[::2] for word in filter_overrides(one)) for one in batch]
            parallel = settings["parallel"]
            return job, client.run_trials(job, folder, parameters, parallel=parallel, on=on, yes=self._terminal.consent)

    def _follow(self, handle: JobHandle | GroupHandle) -> None:
        def show() -> None:
            for event in handle.events(follow=True):
                self._terminal.show(event)

        (showing := threading.Thread(target=show, daemon=True)).start()
        try:
            handle.wait()
        except KeyboardInterrupt:
            self._terminal.warn(f"Cancelling {handle.id}")
            handle.cancel()
            raise
        showing.join(_LAST_LINES)
        self._terminal.flush()


def _failure_messages(handle: JobHandle | GroupHandle, count: int) -> list[str]:
    """For each job, the error to give if it has left no result."""
    endings = (
        handle.trials(refresh=False) if isinstance(handle, GroupHandle) else [handle.status(refresh=False)] * count
    )
    return [f"the job left no result: {one.reason or one.state}. See `farcast logs {handle.id}`." for one in endings]


@contextlib.contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except FarcastError as error:
        raise _returns.LauncherError(str(error)) from None
