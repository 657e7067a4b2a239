"""What a pod's status means for its job. Pure."""

import re
from typing import NamedTuple

from farcast.schedulers.kubernetes.manifests import NO_PYTHON, RANK_KEYS, STANDBY, Object

_HOPELESS = ("InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")
_NO_SUCH_IMAGE = re.compile(r"not found|manifest unknown|does not exist|denied|unauthorized|forbidden", re.IGNORECASE)
_EVICTED = ("Evicted", "Preempting", "NodeLost", "Terminated")
_NODE_LOST = ("DeletionByTaintManager", "DeletionByPodGC", "NodeLost")


class Termination(NamedTuple):
    """Why a pod will run no more of its job."""

    cause: str
    message: str
    exit_code: int | None = None
    is_deletion: bool = False
    """The whole workload has been deleted."""


DELETED = Termination("preemption", "its pod was deleted")
FETCHED = Termination("cancelled", "another client has adopted it, and has fetched its log and outputs")


def rank_of(pod: Object) -> int:
    marks = pod["metadata"].get("annotations", {}) | pod["metadata"].get("labels", {})
    return int(next((marks[key] for key in RANK_KEYS.values() if key in marks), 0))


def open_container(pod: Object) -> str | None:
    """The container in which an agent can be started: the job's own, or after its end the standby."""
    running = [name for name, status in _containers(pod).items() if "running" in status.get("state", {})]
    if own := [name for name in running if name in ("main", "pytorch")]:
        return own[0]
    return STANDBY if STANDBY in running and "terminated" in _main(pod).get("state", {}) else None


def termination_of(pod: Object) -> Termination | None:
    status, main = pod.get("status", {}), _main(pod)
    disruption = condition(pod, "DisruptionTarget")
    if disruption.get("status") == "True" or status.get("reason") in _EVICTED:
        reason = disruption.get("reason") or status["reason"]
        message = disruption.get("message") or status.get("message") or reason
        if reason in _NODE_LOST:
            return Termination("node_failure", f"its node {pod['spec'].get('nodeName')} was lost ({message})")
        return Termination("preemption", f"its pod was evicted ({message.strip().rstrip('.')})")
    if pod["metadata"].get("deletionTimestamp"):
        return DELETED
    ended = main.get("state", {}).get("terminated") or main.get("lastState", {}).get("terminated")
    if ended:
        return _of_container(ended)
    if status.get("phase") == "Failed":
        failed = (one.get("state", {}).get("terminated", {}) for one in status.get("initContainerStatuses", ()))
        why = status.get("message") or next(
            (f"`python_image` gave {one['reason']}" for one in failed if one), "no reason"
        )
        return Termination("infrastructure", f"its pod failed: {why}")
    for waiting in _waits(pod):
        reason, message = waiting.get("reason", ""), waiting.get("message", "")
        if reason in _HOPELESS or ("ImagePull" in reason and _NO_SUCH_IMAGE.search(message)):
            advice = "Check `image`, and `kubernetes.pull_secrets`" if "Image" in reason else "Check the pod's settings"
            return Termination("infrastructure", f"its pod cannot start: {reason}: {message}. {advice}")
    return None


def waiting_reason(pod: Object) -> str | None:
    """Why a pod has not started, if its status says."""
    scheduled = condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        why = str(scheduled.get("message") or scheduled.get("reason"))
        return f"its pod cannot be scheduled: {why.partition(' preemption:')[0].rstrip('. ')}"
    return next((f"{one['reason']}: {one['message']}" for one in _waits(pod) if one.get("message")), None)


def is_suspended(workload: Object) -> bool:
    return bool(workload["spec"].get("runPolicy", workload["spec"]).get("suspend"))


def has_had_pods(workload: Object) -> bool:
    status = workload.get("status", {})
    replicas = status.get("replicaStatuses") or {"": status}
    return any(one.get("failed") or one.get("succeeded") for one in replicas.values()) or is_finished(workload)


def is_finished(workload: Object) -> bool:
    return any(condition(workload, kind).get("status") == "True" for kind in ("Complete", "Succeeded", "Failed"))


def kueue_reason(workload: Object) -> str | None:
    """Why one of Kueue's Workloads has not been admitted."""
    for kind in ("QuotaReserved", "Admitted"):
        if (found := condition(workload, kind)).get("status") == "False":
            return str(found.get("message") or found["reason"])
    checks = workload.get("status", {}).get("admissionChecks", ())
    return next(
        (f"{one['name']}: {one.get('message') or one['state']}" for one in checks if one["state"] != "Ready"), None
    )


def _of_container(ended: Object) -> Termination | None:
    code, said = ended.get("exitCode"), ended.get("message", "").strip().rpartition("\n")[2]
    if ended.get("reason") == "OOMKilled":
        return Termination(
            "out_of_memory", "its container ran out of memory (OOMKilled). Raise `resources.memory`", 137
        )
    if code == NO_PYTHON:
        advice = "Use one that has, or set the target's `python_image`, such as to `python:3.12-slim`"
        return Termination("infrastructure", f"the image has no Python 3.8 or newer, which the runner needs. {advice}")
    if ended.get("reason") in ("StartError", "ContainerCannotRun"):
        return Termination("infrastructure", f"its container could not start: {said}")
    return Termination(
        "lost", f"its container ended with status {code}" + (f": {said}" if said and code != 137 else "")
    )


def _containers(pod: Object) -> dict[str, Object]:
    return {status["name"]: status for status in pod.get("status", {}).get("containerStatuses", ())}


def _main(pod: Object) -> Object:
    containers = _containers(pod)
    return containers.get("main") or containers.get("pytorch") or {}


def _waits(pod: Object) -> list[Object]:
    statuses = [*pod.get("status", {}).get("initContainerStatuses", ()), *_containers(pod).values()]
    return [status["state"]["waiting"] for status in statuses if "waiting" in status.get("state", {})]


def condition(thing: Object, kind: str) -> Object:
    return next((one for one in thing.get("status", {}).get("conditions") or () if one["type"] == kind), {})


def without_pod_name(message: str) -> str:
    """Removes the pod's name from a refusal. Each try has another name, which would make the same refusal look new."""
    message = re.sub(r"^\(combined from similar events\): ", "", message)
    return re.sub(r'^Error creating: pods "[^"]*"', "its pod", message)
