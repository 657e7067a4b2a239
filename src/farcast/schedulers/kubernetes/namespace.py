"""Creates, inspects and deletes one user's objects in one namespace."""

import contextlib
import time
from collections.abc import Collection, Sequence

from msgspec import Struct

from farcast.model.errors import InputError
from farcast.schedulers.kubernetes import manifests, states
from farcast.schedulers.kubernetes.manifests import Object
from farcast.schedulers.kubernetes.states import Termination
from farcast.transport.kubernetes.api import Api, ApiError

_COLLECTIONS = {
    "Job": "/apis/batch/v1/namespaces/{}/jobs",
    "PyTorchJob": "/apis/kubeflow.org/v1/namespaces/{}/pytorchjobs",
    "Pod": "/api/v1/namespaces/{}/pods",
    "Secret": "/api/v1/namespaces/{}/secrets",
    "Service": "/api/v1/namespaces/{}/services",
    "Event": "/api/v1/namespaces/{}/events",
}
_KUEUE = "/apis/kueue.x-k8s.io/{}/namespaces/{}/workloads"
_WORTH_REPORTING = (
    "FailedCreate",
    "FailedCreatePod",
    "FailedMount",
    "FailedAttachVolume",
    "FailedCreatePodSandBox",
    "Pulling",
)
_DELETION_TIMEOUT = 120
_MARK_LIFETIME = 30 * 86400
_NO_PYTORCHJOB = (
    "this cluster has no PyTorchJob: Kubeflow's training operator is not installed. A plain Job runs the same script: "
    "give the target `kind: Job`."
)
_FIX = "Change the job's or the target's setting; `farcast render` prints the objects"


class PodStatus(Struct, frozen=True, kw_only=True):
    """How one rank's pod is doing. With neither `container` nor `termination`, it has yet to start."""

    pod: Object | None = None
    container: str | None = None
    termination: Termination | None = None
    workload: Object | None = None
    """The workload is looked up only when there is no pod."""


class Namespace:
    def __init__(self, api: Api, name: str, owner: str, kind: str, *, durable: bool = False) -> None:
        """`durable` says that the pods keep their files on a volume."""
        self._durable = durable
        self.api = api
        self.name = name
        self.kind = kind
        self._mine = f"{manifests.OWNER}={owner}"
        self._versions: dict[str, str] = {}

    def path(self, kind: str, name: str | None = None) -> str:
        import urllib.parse

        return _COLLECTIONS[kind].format(urllib.parse.quote(self.name, "")) + (f"/{name}" if name else "")

    def statuses(self, places: Collection[tuple[str, int]]) -> dict[tuple[str, int], PodStatus]:
        """The status of each workload and rank. It takes one request, and one more if a pod is missing or over."""
        names = {name for name, _ in places}
        pods, version = self.api.items(self.path("Pod"), labelSelector=self._selector(names))
        self._versions |= dict.fromkeys(names, version)
        if self._durable:  # Only its workload says whether a pod that was deleted has failed, or was suspended.
            pods = [pod for pod in pods if states.open_container(pod) or states.termination_of(pod) != states.DELETED]
        # Of a pod and its replacement, the first has the job's files.
        pods.sort(key=lambda pod: pod["metadata"]["creationTimestamp"], reverse=True)
        by_place = {(pod["metadata"]["labels"].get(manifests.WORKLOAD), states.rank_of(pod)): pod for pod in pods}
        workloads = {}
        may_be_fetched = not self._durable and any(map(states.termination_of, pods))
        if may_be_fetched or not by_place.keys() >= set(places):
            workloads = {one["metadata"]["name"]: one for one in self.workloads(self._selector(names))}
        return {place: self._status(place, by_place.get(place), workloads.get(place[0])) for place in places}

    def explain(self, status: PodStatus) -> str | None:
        """Why the pod has not started, if there is more to say than that it takes a moment."""
        if status.pod and (reason := states.waiting_reason(status.pod)):
            return reason
        thing = status.pod or status.workload
        if thing is None:
            return None
        if status.pod is None and states.is_suspended(thing):
            if not (queue := thing["metadata"]["labels"].get(manifests.QUEUE)):
                return "it is suspended"
            reason = self._kueue_reason(thing["metadata"]["uid"])
            return f"Kueue has not admitted it from the queue {queue}" + (f": {reason}" if reason else "")
        events = [one for one in self._events_of(thing) if one["reason"] in _WORTH_REPORTING]
        latest = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
        return states.without_pod_name(latest["message"]) if latest else None

    def await_change(self, workload: str, seconds: float) -> None:
        """Waits for a change to the workload's pods since they were last looked at."""
        version = self._versions.get(workload, "")
        self.api.await_change(self.path("Pod"), version, seconds, labelSelector=self._selector([workload]))

    def workloads(self, selector: str) -> list[Object]:
        try:
            return self.api.items(self.path(self.kind), labelSelector=f"{self._mine},{selector}")[0]
        except ApiError as error:
            if error.status == 404:
                return []
            raise

    def create(self, workload: Object, dependents: Sequence[Object], *, resume: bool) -> None:
        """Creates a workload and its dependents, and may be repeated.

        The workload starts suspended, so that no pod holds GPUs while it waits for a Secret.
        """
        name = workload["metadata"]["name"]
        new = self._create(workload)
        made = new or self.api.request("GET", self.path(self.kind, name))
        for dependent in (manifests.owned(dependent, made) for dependent in dependents):
            if not self._create(dependent) and new:  # It is left over from an earlier workload of this name.
                self.delete(dependent["kind"], dependent["metadata"]["name"])
                self._create(dependent)
        is_queued = manifests.QUEUE in made["metadata"]["labels"]  # Kueue adds a namespace's default queue.
        changes: Object = {"suspend": False} if resume and not is_queued else {}
        if "backoffLimitPerIndex" in workload["spec"].keys() - made["spec"].keys():
            changes["backoffLimit"] = 0  # Before 1.29. Without either limit, a failed pod's job would run again.
        if changes:
            self.api.request("PATCH", self.path(self.kind, name), {"spec": self._policy(changes)})

    def delete(self, kind: str, name: str) -> None:
        """Deletes an object and all that it owns. One that is gone already is no error."""
        self._unless_absent("DELETE", self.path(kind, name), {"propagationPolicy": "Background"})

    def mark_fetched(self, name: str) -> None:
        """Ends the pods of another client's workload, and marks it as fetched so that the client does not retry it."""
        expiry: Object = {"activeDeadlineSeconds": 1, "ttlSecondsAfterFinished": _MARK_LIFETIME}
        expiry |= {"cleanPodPolicy": "All"} if self.kind == "PyTorchJob" else {}
        note = {"metadata": {"annotations": {manifests.FETCHED: "true"}}}
        self._unless_absent("PATCH", self.path(self.kind, name), note | {"spec": self._policy(expiry)})

    def serves(self, group: str, resource: str) -> bool:
        """Whether the cluster has this kind of resource."""
        found = self._unless_absent("GET", f"/apis/{group}")
        return any(one["name"] == resource for one in found.get("resources", ()))

    def require_pytorchjob(self) -> None:
        if not self.serves("kubeflow.org/v1", "pytorchjobs"):
            raise InputError(_NO_PYTORCHJOB)

    def await_no_pods(self, workload: str) -> None:
        deadline = time.monotonic() + _DELETION_TIMEOUT
        while time.monotonic() < deadline:
            pods, self._versions[workload] = self.api.items(self.path("Pod"), labelSelector=self._selector([workload]))
            if not pods:
                return
            self.await_change(workload, 2)

    def _unless_absent(self, method: str, path: str, body: object = None) -> Object:
        try:
            return self.api.request(method, path, body)
        except ApiError as error:
            if error.status != 404:
                raise
            return {}

    def _selector(self, workloads: Collection[str]) -> str:
        few = len(workloads) <= 50
        return self._mine + (f",{manifests.WORKLOAD} in ({','.join(sorted(workloads))})" if few else "")

    def _create(self, thing: Object) -> Object | None:
        """Returns the new object, or None if it exists already."""
        try:
            return self.api.request("POST", self.path(thing["kind"]), thing, fieldValidation="Strict")
        except ApiError as error:
            if error.status == 409:
                return None
            if error.status == 404 and thing["kind"] == "PyTorchJob" and "namespaces" not in str(error):
                raise InputError(_NO_PYTORCHJOB) from None
            advice = "Ask for those rights, or choose another `namespace`" if "cannot create" in str(error) else _FIX
            raise InputError(f"{error}. {advice}.") from None

    def _policy(self, changes: Object) -> Object:
        return changes if self.kind == "Job" else {"runPolicy": changes}

    def _status(self, place: tuple[str, int], pod: Object | None, workload: Object | None) -> PodStatus:
        is_fetched = workload and manifests.FETCHED in workload["metadata"].get("annotations", {})
        if is_fetched and (pod is None or states.termination_of(pod)):
            return PodStatus(workload=workload, termination=states.FETCHED)
        if pod is None:
            return self._without_pod(place, workload)
        return PodStatus(pod=pod, container=states.open_container(pod), termination=states.termination_of(pod))

    def _without_pod(self, place: tuple[str, int], workload: Object | None) -> PodStatus:
        if workload is None or workload["metadata"].get("deletionTimestamp"):
            gone = f"its {self.kind} is gone from the namespace {self.name}"
            return PodStatus(termination=Termination("lost", gone, is_deletion=True))
        if not states.has_had_pods(workload):
            return PodStatus(workload=workload, termination=self._refusal(workload))
        pod = f"{place[0]}-{place[1]}-" if self.kind == "Job" else f"{place[0]}-worker-{place[1]}"
        lost = any(one["involvedObject"]["name"].startswith(pod) for one in self._events("reason=TaintManagerEviction"))
        return PodStatus(
            workload=workload, termination=Termination("node_failure", "its node was lost") if lost else states.DELETED
        )

    def _refusal(self, workload: Object) -> Termination | None:
        """Detects that Pod Security has accepted the workload but refuses its pods, which no wait would change."""
        if states.is_suspended(workload) or workload.get("status", {}).get("active"):
            return None
        for event in self._events_of(workload):
            if "violates PodSecurity" in event.get("message", ""):
                advice = "Give the target `restricted: true`, and leave out host paths and `image.privileged`"
                return Termination("infrastructure", f"{states.without_pod_name(event['message'])}. {advice}")
        return None

    def _events_of(self, thing: Object) -> list[Object]:
        return self._events(f"involvedObject.uid={thing['metadata']['uid']}")

    def _events(self, selector: str) -> list[Object]:
        with contextlib.suppress(ApiError):  # They only add detail, so the right to read them is optional.
            return self.api.items(self.path("Event"), fieldSelector=selector)[0]
        return []

    def _kueue_reason(self, uid: str) -> str | None:
        for version in ("v1beta2", "v1beta1"):
            with contextlib.suppress(ApiError):
                found, _ = self.api.items(
                    _KUEUE.format(version, self.name), labelSelector=f"kueue.x-k8s.io/job-uid={uid}"
                )
                return states.kueue_reason(found[0]) if found else None
        return None
