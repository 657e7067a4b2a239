"""From a launcher's settings to a job, and to the worker's request for finding the application on a node."""

import contextlib
import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from farcast.api.launchers import LauncherClient, import_places, inside
from farcast.model.errors import InputError, suggest
from farcast.model.job import Input, Job, Output, Workdir
from farcast.model.reading import FileError
from hydra_plugins.farcast_launcher._bundle import PLACE, Application
from hydra_plugins.farcast_launcher._defaults import DEFAULTS, JOB_KEYS

Settings = Mapping[str, Any]

_SECTIONS = ("resources", "slurm", "pbs", "kubernetes")
_NEED_A_WORKSPACE = ("file", "workdir", "image", "dependencies", "setup", "inputs", "outputs", "job")
_ALWAYS_READ = ("cluster_name", "head_node", "worker_nodes")


def check(kind: str, settings: Settings) -> None:
    for key in settings.keys() - DEFAULTS[kind].keys():
        advice = suggest(key, DEFAULTS[kind]) or " A key of the job file goes under `hydra.launcher.job`."
        raise InputError(f"`hydra.launcher.{key}` is no setting of the launcher `{kind}`.{advice}")
    if (parallel := settings.get("parallel")) is not None and (type(parallel) is not int or parallel < 1):
        raise InputError(f"`hydra.launcher.parallel` is {parallel!r}. Give a whole number from 1.")
    calls = settings.get("create_update_cluster", {})
    if calls.get("no_restart") and calls.get("restart_only"):
        raise InputError(
            "`no_restart` and `restart_only` of `hydra.launcher.create_update_cluster` exclude each other."
        )


def runs_in_place(kind: str, settings: Settings) -> bool:
    """Whether the jobs run in the current folder, as the basic launcher's do. They do if local with no workspace."""
    is_open = any(_without_nulls(settings.get(key)) for key in ("resources", "cluster"))
    is_here = settings["target"] == "local" or (settings["target"] is None and not is_open)
    needs_workspace = _python_version(settings) or any(settings.get(key) for key in _NEED_A_WORKSPACE)
    return is_here and kind != "farcast_ray_aws" and not needs_workspace


def native_job(client: LauncherClient, settings: Settings, name: str) -> Job:
    keys: Settings = {
        key: _without_nulls(settings.get(key)) if key in _SECTIONS else settings.get(key) for key in JOB_KEYS
    }
    overrides = [] if settings.get("file") else [f"name={name}"]
    for key, value in (*keys.items(), *(settings.get("job") or {}).items()):
        is_merged = key in (*_SECTIONS, "env") and isinstance(value, dict)
        parts = {f"{key}.{part}": one for part, one in value.items()} if is_merged else {key: value}
        overrides += [f"{path}={_text(one)}" for path, one in parts.items() if one not in (None, {})]
    with _as_settings(settings.get("file")):
        return client.read(settings.get("file"), overrides)


def cluster_job(client: LauncherClient, settings: Settings, name: str, sweep_folder: str, there: str) -> Job:
    """Builds the job of `farcast_ray_aws`. `there` is the sweep's folder on the head."""
    usual, ray = DEFAULTS["farcast_ray_aws"], settings["ray"]
    cluster = _non_defaults(ray["cluster"], usual["ray"]["cluster"])
    cluster |= _without_nulls({key: ray["cluster"].get(key) for key in _ALWAYS_READ})
    data = {key: settings[key] for key in ("env_setup", "stop_cluster", "sync_up")}
    data["ray"] = {"run_env": ray["run_env"], "cluster": cluster}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file, _as_settings(None):
        file.write(json.dumps(data).replace("${", "\\\\${"))
        file.flush()
        job = client.read(file.name, [], "hydra-ray")
    down = settings["sync_down"]
    filters = (*(f"+ {rule}" for rule in down["include"]), *(f"- {rule}" for rule in down["exclude"]))
    source = down["source_dir"] or there
    job = replace(
        job, outputs={source: Output(to=os.path.abspath(down["target_dir"] or sweep_folder), filters=filters)}
    )
    if inside(there, source) is None:
        job = with_results(job, sweep_folder, there)
    if settings["create_update_cluster"]["restart_only"] and job.ray:
        workers = tuple(replace(group, setup=None) for group in job.ray.workers)
        job = replace(job, setup=None, ray=replace(job.ray, head=replace(job.ray.head, setup=None), workers=workers))
    workdir = job.workdir or (None if settings["sync_up"]["source_dir"] else Workdir(path=os.getcwd()))
    return replace(job, name=name, project=job.project or f"hydra-{name}", workdir=workdir)


def with_results(job: Job, sweep_folder: str, there: str) -> Job:
    return replace(job, outputs={**job.outputs, there: Output(to=os.path.abspath(sweep_folder))})


def after_sweep(client: LauncherClient, job: Job, settings: Settings, warn: Callable[[str], None]) -> None:
    """Ends the cluster of `farcast_ray_aws`. Workers above the minimum have gone with the job."""
    teardown = settings["teardown_cluster"]
    if not settings["stop_cluster"] or not job.cluster:
        return
    if teardown["workers_only"] or (teardown["keep_min_workers"] and job.nodes > 1):
        if job.nodes > 1 and not (teardown["workers_only"] and teardown["keep_min_workers"]):
            warn(f"the head and the minimum of workers stay or go together, so all stay. `farcast down {job.cluster}`")
    elif job.on_idle == "stop" and any(one.state for one in client.clusters(refresh=False) if one.name == job.cluster):
        client.stop(job.cluster)
    else:
        client.down(job.cluster)


def worker_job(
    job: Job, settings: Settings, application: Application, bundle: str, sweep_folder: str, *, in_place: bool
) -> tuple[Job, dict[str, Any]]:
    """Returns the job that runs the worker, and the worker's request."""
    request: dict[str, Any] = {
        "in_place": in_place,
        "script": application.script,
        "installed": False,
        "cwd": os.getcwd(),
    }
    inputs, workdir = {**job.inputs, PLACE: Input(source=bundle)}, job.workdir
    if in_place:
        job = replace(job, project=f"hydra-{job.name}")
        request["path"], workdir = [path or os.getcwd() for path in sys.path], None
    else:
        top = os.path.expanduser(workdir.path) if workdir and workdir.path else None
        request["cwd"], own = import_places(workdir, sys.path)

        def there(path: str) -> str | None:
            relative = top and inside(path, top)
            return relative and os.path.relpath(relative, request["cwd"])

        request["path"] = [*own, *filter(None, [settings.get("sync_up", {}).get("target_dir")])]
        if script := application.script:
            request["installed"] = os.path.dirname(script) == os.path.realpath(os.path.dirname(sys.executable))
            request["script"] = (not request["installed"] and there(script)) or os.path.basename(script)
            if not request["installed"]:  # The script is sent even if the workdir's filters leave it out.
                inputs[os.path.normpath(os.path.join(request["cwd"], request["script"]))] = Input(source=script)
        if workdir and top and (results := inside(sweep_folder, top)) not in (None, "."):
            pattern = re.sub(r"[*?[\\]", r"\\\g<0>", str(results))
            workdir = replace(workdir, filters=(f"- /{pattern}/", *workdir.filters))
    version = _python_version(settings)
    if version or job.dependencies or job.python:
        job = replace(job, python=version or job.python, dependencies=(*(job.dependencies or ()), *_hydra()))
    usual = shlex.quote(sys.executable) if in_place or _is_local(job, settings) else "python3"
    python = usual if version else settings["python"] or usual
    return replace(job, run=f"exec {python} {PLACE}/worker.py", workdir=workdir, inputs=inputs), request


def _python_version(settings: Settings) -> str | None:
    """The launcher's `python` is either a version, or the command that starts an interpreter."""
    text = str(settings["python"])
    if text == "3.1":
        raise InputError("`hydra.launcher.python` was read as the number 3.1. Put it in quotes, as in `'\"3.10\"'`.")
    return text if re.fullmatch(r"3\.\d+(\.\d+)?", text) else None


def _hydra() -> list[str]:
    """The worker reads the configurations that this Hydra wrote, so it needs the same minor version."""
    from importlib.metadata import version

    return [f"{name}=={'.'.join(version(name).split('.')[:2])}.*" for name in ("hydra-core", "omegaconf")]


def _is_local(job: Job, settings: Settings) -> bool:
    """Whether the job can use the client's own Python, which has what the application needs."""
    return (settings["target"] or job.target) == "local" and not (job.setup or job.image or job.has_environment)


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: found for key, one in value.items() if (found := _without_nulls(one)) not in (None, {})}


def _non_defaults(value: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    """Keeps only the values that the user has changed, so that no default gets a warning."""
    return _without_nulls(  # type: ignore[no-any-return]
        {
            key: _non_defaults(one, usual[key]) if isinstance(one, dict) and isinstance(usual.get(key), dict) else one
            for key, one in value.items()
            if key not in usual or one != usual[key]
        }
    )


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


@contextlib.contextmanager
def _as_settings(file: str | None) -> Iterator[None]:
    """Errors name the launcher's key, unless they are about the user's own file."""
    try:
        yield
    except FileError as error:
        if file:
            raise
        raise InputError("\n".join(f"hydra.launcher: {problem.message}" for problem in error.diagnostics)) from None
