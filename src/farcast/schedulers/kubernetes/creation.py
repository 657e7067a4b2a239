"""Makes a workload with everything that its pods need to start by themselves."""

import base64
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from farcast.model.job import Image
from farcast.model.launch import Launch
from farcast.runner.protocol import PRIVATE
from farcast.schedulers.kubernetes import bundle, manifests
from farcast.schedulers.kubernetes.manifests import Workload
from farcast.schedulers.kubernetes.namespace import Namespace

if TYPE_CHECKING:
    from farcast.runner.protocol.pods import PodRequest

_INIT_PORT = 19999


def create(
    namespace: Namespace,
    workload: Workload,
    root: str,
    idle: float | None,
    launch: Launch | None = None,
    parts: Sequence[bytes] = (),
    secrets: dict[str, str] | None = None,
) -> None:
    """Without `launch`, the pod runs no job and the workload is deleted when it ends. Safe to repeat."""
    job, login = workload.job, _registry_login(workload.job.image, secrets or {})
    labels = workload.labels | ({manifests.JOB: manifests.job_label(launch)} if launch else {})
    in_bundle = secrets if parts else None
    warm = bool(launch and launch.named)
    workload = replace(
        workload,
        labels=labels,
        parts=len(parts) or 1,
        has_secrets=bool(in_bundle),
        has_registry_login=bool(login),
        edition=manifests.edition(launch) if launch else "",
    )
    request: PodRequest = {
        "cluster": launch.cluster if launch else None,
        "folders": list(map(launch.folder, range(job.nodes))) if launch else [],
        "parts": [f"{manifests.BUNDLE}/part-{number}" for number in range(len(parts))],
        "secrets": f"{manifests.SECRETS}/values" if in_bundle else None,
        "durable": bool(workload.settings.volume),
        "idle": idle,
        "leader": workload.leader if warm and job.nodes > 1 else None,
        "port": _INIT_PORT,
        "report_failure": not warm and job.kubernetes.restart_policy in (None, "Never"),
        "used": manifests.USED,
        "done": manifests.DONE,
    }
    files = [{f"part-{number}": part} for number, part in enumerate(parts)] or [{}]
    files[0]["boot"] = bundle.boot(root, request)
    dependents = [manifests.secret(workload, f"parcel-{number}", one) for number, one in enumerate(files)]
    if in_bundle:
        dependents.insert(0, manifests.secret(workload, "secrets", {"values": json.dumps(in_bundle).encode()}))
    if login:
        kind = "kubernetes.io/dockerconfigjson"
        dependents.insert(0, manifests.secret(workload, "registry", {".dockerconfigjson": login}, kind))
    main = manifests.workload_object(workload, suspended=True)
    if launch is None:
        main["spec"]["ttlSecondsAfterFinished"] = 0
    namespace.create(main, [*dependents, *(manifests.services(workload) if launch else ())], resume=not workload.queue)


def _registry_login(image: Image | None, secrets: dict[str, str]) -> bytes | None:
    login = json.loads(secrets.get(PRIVATE, "{}")).get("registry")
    if image is None or not login:
        return None
    first = image.name.partition("/")[0]
    is_host = "/" in image.name and ("." in first or ":" in first or first == "localhost")
    pair = base64.b64encode(":".join(login).encode()).decode()
    return json.dumps({"auths": {image.registry or (first if is_host else "docker.io"): {"auth": pair}}}).encode()
