"""Turns a job into the spec that each of its runners gets."""

import posixpath
import re
from typing import TYPE_CHECKING

import msgspec

from farcast.model.errors import InputError
from farcast.model.job import Input, Job, is_url, job_part, names_folder
from farcast.model.launch import Launch, RankPlacement
from farcast.model.submission import Submission
from farcast.model.transfers import deliverables, is_web, shown, store_key
from farcast.runner.protocol import FORMAT
from farcast.runner.protocol.manifest import digest_of
from farcast.runner.protocol.trials import UNFINISHED
from farcast.schedulers import launchers

if TYPE_CHECKING:
    from farcast.runner.protocol.spec import (
        Demand,
        ImageSpec,
        JobInput,
        Peers,
        RemoteInput,
        RemoteOutput,
        RetrySpec,
        Script,
        Spec,
        Stall,
        TrialWorkerSpec,
    )

_PRIORITY_STEP = 2**64
"""More than any difference between two times in nanoseconds."""
_WORKER_RETRY: "RetrySpec" = {
    "attempts": 10**6,
    "when": [UNFINISHED, "preemption", "node_failure"],
    "delay": 0,
    "exit_codes": [],
}
"""A trial worker is always run again, because other trials wait for it whatever became of its current one."""
_FILE_NAME = r"[^/.]\.[A-Za-z][A-Za-z0-9]*$"


def spec_of(
    launch: Launch,
    submission: Submission,
    rank: int,
    peers: "Peers",
    *,
    leasing: bool,
    engine: str = "auto",
    offline: bool = False,
    rented: bool = False,
) -> "Spec":
    """Builds one rank's spec. Without `leasing`, another scheduler has set the resources aside, and it does not queue.

    `engine` runs the job's image: `auto`, `docker`, `podman`, `apptainer`, or `none` where the runner is started inside
    the image. `offline` nodes use what `runner.job.prefetch` has fetched, and leave uploading to `collect`. On `rented`
    machines Ray takes all resources, and its workers of other kinds come as jobs of their own.
    """
    job, placement = submission.job, launch.placements[rank]
    setup, scripts = _scripts(job)
    starts_tasks = launchers.starts_tasks(job)
    image, is_test = image_spec(job, engine), submission.group and not submission.trial_worker
    on_node = {path: _on_node(path, job) if image else path for path in (*job.inputs, *job.outputs)}
    local = {path: _on_node(file, job) if image else file for path, file in submission.file_paths.items()}
    spec: Spec = {
        "format": FORMAT,
        "job": launch.job,
        "name": job.name or launch.job,
        "attempt": launch.attempt,
        "earlier": launch.folder(rank, launch.earlier) if launch.earlier and not submission.trial_worker else None,
        "rank": rank,
        "hosts": [placement.host for placement in launch.placements],
        "cluster": launch.cluster,
        "named": launch.named,
        "home": submission.home,
        "project": submission.project,
        "priority": launch.priority - (job.priority or 0) * _PRIORITY_STEP,
        "demand": demand_of(placement) if leasing else None,
        "peers": peers,
        "snapshot": submission.code.id if submission.code else None,
        "inputs": [
            {"path": local.get(path, on_node[path]), "snapshot": snapshot.id, "existing": job.inputs[path].existing}
            for path, snapshot in submission.inputs.items()
        ],
        "job_inputs": _job_inputs(submission, on_node),
        "outputs": [on_node[path] for path in job.outputs],
        "output_rules": [{"path": path, "filters": list(output.filters)} for path, output in job.outputs.items()],
        "image": image,
        "inside_image": job.image.name if job.image and not image else None,
        "remote_inputs": [
            _remote_input(job, path, on_node[path], given)
            for path, given in job.inputs.items()
            if is_url(given.source) and not job_part(given.source)
        ],
        "remote_outputs": _remote_outputs(job, on_node),
        "offline": offline,
        "environment": msgspec.to_builtins(submission.environment),
        "setup": setup,
        "setup_as_root": job.setup_as_root,
        "setup_key": submission.setup_key if job.setup_mode == "once" else None,
        "force_setup": submission.force_setup,
        "scripts": scripts,
        "interactive": {"terminal": msgspec.to_builtins(submission.window)}
        if submission.interactive and not submission.joins
        else None,
        "run_on": "first" if starts_tasks else job.run_on,
        "starts_tasks": starts_tasks,
        "batch_script": launchers.batch_script_spec(job),
        "unset": launchers.unset(job),
        "shell": list(job.shell),
        "env": job.env,
        "node_env": job.node_env,
        "timeout": job.timeout,
        "furnishing_timeout": max(job.setup_timeout or 0, job.timeout) if is_test and job.timeout else None,
        "stall": _stall(submission),
        "grace": job.grace,
        "results_dir": job.results_dir,
        "ray": None,
        "retry": _WORKER_RETRY if submission.trial_worker else _retry(job),
        "lane": _worker(launch, submission),
        "order": None,
        "carried": None if submission.carried is None else [snapshot.id for snapshot in submission.carried],
    }
    if job.ray:
        from farcast.schedulers.ray_specs import add_ray

        add_ray(spec, submission, rented=rented)
    return spec


def demand_of(placement: RankPlacement) -> "Demand":
    return {
        "gpus": placement.gpus,
        "eligible": list(placement.eligible),
        "cpus": placement.cpus,
        "memory": placement.memory,
    }


def image_spec(job: Job, engine: str) -> "ImageSpec | None":
    if (image := job.image) is None or engine == "none":
        return None
    kept_at = {path: _on_node(path, job) for path in (*job.inputs, *job.outputs)}
    places = {posixpath.normpath(path): at for path, at in kept_at.items() if not at.startswith(("/", "~"))}
    files = []
    for path in (posixpath.normpath(path) for path in job.outputs if re.search(_FILE_NAME, path)):
        if any(path.startswith(other + "/") for other in places):
            places.pop(path, None)  # The folder around it is mounted.
        elif path in places and path not in job.inputs:
            files.append(path)
            if path.startswith(("/", "~")):
                raise InputError(
                    f"the output `{path}` is named like a file, and outside the workspace a container can give back "
                    f"only folders. Name a folder to write it in, or write `{path}/` if it is one."
                )
    return {
        "engine": engine,
        "prefer": image.prefer,
        "name": image.name,
        "pull": image.pull,
        "registry": image.registry,
        "mounts": list(image.mounts),
        "user": image.user,
        "privileged": image.privileged,
        "options": list(image.options),
        "post_launch": list(image.post_launch),
        "setup_as_root": job.setup_as_root,
        "own_code": job.workdir is None,
        "places": places,
        "files": files,
        "outside": [kept_at[path] for path in job.outputs if kept_at[path].startswith(("/", "~"))],
    }


def _on_node(path: str, job: Job) -> str:
    """Where a path of the container lies on the node. Outside the job's mounts, that is in the workspace."""
    if not path.startswith(("/", "~")):
        return path
    for mount in job.image.mounts if job.image else ():
        source, _, rest = mount.partition(":")
        inside = posixpath.normpath(rest.partition(":")[0] or source)
        if (posixpath.normpath(path) + "/").startswith(inside + "/"):
            return source.rstrip("/") + posixpath.normpath(path)[len(inside) :]
    return ".farcast-mounts/" + ("home" + path[1:] if path.startswith("~") else "root" + path)


def _job_inputs(submission: Submission, on_node: dict[str, str]) -> "list[JobInput]":
    own = {posixpath.normpath(path): number for number, path in enumerate(submission.job.outputs, 1)}
    earlier = submission.continues.paths if submission.continues else ()
    found: list[JobInput] = []
    for key, (job, part) in submission.sources.items():
        given, snapshot = submission.job.inputs.get(key, Input(source="")), submission.parts.get(key)
        if key or not submission.joins:
            found.append(
                {
                    "key": key,
                    "path": posixpath.join(on_node[key], "") if key and names_folder(key) else on_node.get(key, ""),
                    "existing": given.existing,
                    "job": job,
                    "workers": list(submission.workers.get(job, ())),
                    "part": part,
                    "filters": list(given.filters),
                    "numbers": [0, *(own.get(posixpath.normpath(path)) if path else None for path in earlier)],
                    "snapshot": snapshot.id if snapshot else None,
                }
            )
    return found


def _remote_input(job: Job, path: str, on_node: str, given: Input) -> "RemoteInput":
    web = is_web(given.source)
    numbers = {at: number for number, (at, _) in enumerate(deliverables(job), 1)}
    return {
        "path": posixpath.join(on_node, "") if names_folder(path) else on_node,
        "url": shown(given.source).rstrip("" if web else "/"),
        "store": None if web else store_key(given),
        "address": store_key(given) if web and given.source != shown(given.source) else None,
        "identity": digest_of(repr((store_key(given), given.filters)).encode()),
        "mode": "copy" if web else given.mode,
        "filters": list(given.filters),
        "writable": given.writable,
        "cache": given.cache,
        "existing": given.existing,
        "untested": given.credentials == "node",
        "create": given.create,
        "number": numbers[path] if given.writable else None,
    }


def _remote_outputs(job: Job, on_node: dict[str, str]) -> "list[RemoteOutput]":
    return [
        {
            "number": number,
            "path": on_node[path],
            "url": shown(output.to).rstrip("/"),
            "store": store_key(output),
            "filters": list(output.filters),
            "every": output.every,
            "restore": output.restore,
            "untested": output.credentials == "node",
        }
        for number, (path, output) in enumerate(deliverables(job), 1)
        if is_url(output.to)
    ]


def _scripts(job: Job) -> "tuple[Script | None, list[Script]]":
    inline = job.setup_mode == "inline"
    setup: Script | None = None
    if job.setup and job.setup.strip() and not inline:
        setup = {"phase": "setup", "text": job.setup, "timeout": job.setup_timeout}
    scripts: list[Script] = []
    if job.prepare:
        everywhere = job.run_on == "all"
        scripts.append(
            {"phase": "prepare", "text": job.prepare, "timeout": job.prepare_timeout, "everywhere": everywhere}
        )
    run = f"{job.setup}\n{job.run}" if inline and job.setup else job.run
    return setup, [*scripts, {"phase": "run", "text": run, "timeout": None}]


def _stall(submission: Submission) -> "Stall | None":
    """The stall rule. A Ray worker that is a job of its own prints nothing, so only its GPUs can show a stall."""
    job = submission.job
    if job.stall_timeout is None or (submission.joins and job.min_gpu_utilization is None):
        return None
    return {"timeout": job.stall_timeout, "gpu_utilization": job.min_gpu_utilization}


def _retry(job: Job) -> "RetrySpec":
    retry = job.retry
    return {
        "attempts": retry.attempts,
        "when": list(retry.when),
        "delay": retry.delay,
        "exit_codes": list(retry.exit_codes),
    }


def _worker(launch: Launch, submission: Submission) -> "TrialWorkerSpec | None":
    if (worker := submission.trial_worker) is None:
        return None
    return {
        "sweep": submission.group or "",
        "pool": worker.queue,
        "index": worker.index,
        "count": worker.count,
        "numbers": None if worker.numbers is None else list(worker.numbers),
        "done": list(worker.done),
        "begun": worker.begun and list(worker.begun),
        "earlier": launch.folder(0, launch.earlier) if launch.earlier else None,
        "retry": _retry(submission.job),
        "resident": worker.resident,
    }
