"""Turns what the jobs have left into Hydra's results, and puts their folders where the basic launcher would."""

import base64
import json
import os
import pickle
from collections.abc import Callable
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import CompactHydraException
from omegaconf import DictConfig, OmegaConf

from farcast.api import launchers
from farcast.api.launchers import RemoteTraceback
from hydra_plugins.farcast_launcher._worker import FILES, RESULT


class LauncherError(CompactHydraException):
    """Hydra prints these without a traceback."""


def job_return(
    config: DictConfig, fetched: str, sweep_folder: str, otherwise: str, warn: Callable[[str], None]
) -> JobReturn:
    """Builds one job's result. `fetched` is its folder of outputs, and `otherwise` is the error if it left none."""
    _merge(os.path.join(fetched, FILES), sweep_folder)
    done = JobReturn(
        overrides=list(config.hydra.overrides.task),
        cfg=OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]),
        hydra_cfg=config,
        task_name=config.hydra.job.name,
        working_dir=os.getcwd(),
        status=JobStatus.FAILED,
    )
    try:
        with open(os.path.join(fetched, RESULT)) as file:
            result = json.load(file)
    except (FileNotFoundError, ValueError):
        done.return_value = LauncherError(otherwise)
        return done
    if result["subdir"] is not None:
        folder = os.path.normpath(os.path.join(sweep_folder, result["subdir"]))
        config.hydra.runtime.output_dir = os.path.abspath(folder)
        done.working_dir = folder if result["entered"] else done.working_dir
    value = _decoded(result, warn)
    if result["traceback"]:
        value = value if isinstance(value, BaseException) else RuntimeError(value)
        value.__cause__ = RemoteTraceback("\n" + result["traceback"].rstrip())
    done.status, done.return_value = JobStatus.FAILED if result["traceback"] else JobStatus.COMPLETED, value
    return done


def tidy(fetched: str) -> None:
    """Removes what only this launcher had use for, and keeps anything else that a job wrote to its output folder."""
    launchers.tidy(fetched, {RESULT, "metrics.json"})
    launchers.remove_if_unused(os.path.dirname(fetched))


def _decoded(result: dict[str, Any], warn: Callable[[str], None]) -> Any:
    if result["exact"]:
        return result["plain"]
    try:
        return pickle.loads(base64.b64decode(result["pickled"]))
    except Exception as error:
        if not result["traceback"]:
            why = error if result["pickled"] else "it cannot be pickled"
            warn(f"a return value came back as plain data: {why}")
        return result["plain"]


def _merge(source: str, target: str) -> None:
    for name in os.listdir(source) if os.path.isdir(source) else ():
        path, goal = os.path.join(source, name), os.path.join(target, name)
        if os.path.isdir(path) and not os.path.islink(path) and os.path.isdir(goal):
            _merge(path, goal)
        else:
            os.replace(path, goal)
