"""A Kubernetes target's keys in `config.yaml`."""

import posixpath
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from farcast.model.fields import Duration, Label, Line
from farcast.model.job import Job


class KubernetesSettings(Struct, frozen=True, kw_only=True):
    kubeconfig: Line | None = None
    context: Line | None = None
    namespace: Label | None = None
    image: Label | None = None
    volume: Label | None = None
    root: Line | None = None
    kind: Literal["Job", "PyTorchJob"] | None = None
    queue: Label | None = None
    service_account: Label | None = None
    priority_class: Label | None = None
    pull_secrets: tuple[Label, ...] | None = None
    tolerations: tuple[dict[str, Any], ...] = ()
    pod_patch: dict[str, Any] = {}
    restricted: bool = False
    python_image: Label | None = None
    peer_timeout: Duration = 10
    idle_timeout: Duration = 1800
    share_files: bool = True
    internet: bool = True


DEFAULT_IMAGE = "python:3.12"


def for_job(settings: KubernetesSettings, job: Job) -> KubernetesSettings:
    """The settings with the job's own choices in place of the target's, so that its files can be reached again."""
    own = job.kubernetes
    claim, path = results_place(job) or (settings.volume, settings.root)
    return replace(
        settings,
        context=own.context or settings.context,
        namespace=own.namespace or settings.namespace,
        image=job.image.name if job.image else settings.image or DEFAULT_IMAGE,
        volume=claim,
        root=path,
        kind=settings.kind or own.kind,
        service_account=own.service_account or settings.service_account,
        pull_secrets=tuple(dict.fromkeys([*(settings.pull_secrets or ()), *own.pull_secrets])),
    )


def results_place(job: Job) -> tuple[str, str] | None:
    """The claim that `results_dir` lies on, and Farcast's folder in it."""
    wanted = posixpath.normpath(job.results_dir or ".") + "/"
    for path, volume in job.volumes.items():
        mount = posixpath.normpath(path) + "/"
        if volume.name and not volume.read_only and wanted.startswith(mount):
            return volume.name, posixpath.join(volume.sub_path or "", wanted[len(mount) :], "farcast")
    return None
