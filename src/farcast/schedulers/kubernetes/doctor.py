"""What `farcast doctor` says about a Kubernetes target: its version, its operators and the user's rights."""

from farcast.model.status import Finding
from farcast.model.units import counted
from farcast.schedulers.kubernetes.namespace import Namespace
from farcast.schedulers.kubernetes.settings import KubernetesSettings

_RIGHTS = {
    ("batch", "jobs"): ("create", "get", "list", "patch", "delete"),
    ("", "pods"): ("list", "watch"),
    ("", "pods/exec"): ("create", "get"),
    ("", "secrets"): ("create", "delete"),
    ("", "services"): ("create", "delete"),
    ("", "events"): ("list",),
}


def findings(target: str, namespace: Namespace, settings: KubernetesSettings) -> list[Finding]:
    api = namespace.api
    version = api.request("GET", "/version")["gitVersion"]
    extras = {"PyTorchJob": namespace.serves("kubeflow.org/v1", "pytorchjobs")}
    extras["Kueue"] = any(namespace.serves(f"kueue.x-k8s.io/{one}", "workloads") for one in ("v1beta2", "v1beta1"))
    summary = f"Kubernetes {version} at {api.access.server}, namespace {namespace.name}"
    found = [Finding(target, "ok", "; ".join([summary, *(f"has {name}" for name, there in extras.items() if there)]))]
    lacking = [
        f"{verb} {resource}"
        for (group, resource), verbs in _RIGHTS.items()
        for verb in verbs
        if not _may(namespace, group, resource, verb)
    ]
    if lacking:
        message = f"you lack {counted(len(lacking), 'right')} in {namespace.name}: {', '.join(lacking)}. Ask for them."
        found.append(Finding(target, "warning" if lacking == ["list events"] else "error", message))
    if settings.queue and not extras["Kueue"]:
        found.append(
            Finding(target, "error", "it has a `queue`, but no Kueue, so jobs would wait for ever. Remove it.")
        )
    return found


def _may(namespace: Namespace, group: str, resource: str, verb: str) -> bool:
    resource, _, part = resource.partition("/")
    question = {"namespace": namespace.name, "group": group, "resource": resource, "subresource": part, "verb": verb}
    review = {"spec": {"resourceAttributes": question}}
    answer = namespace.api.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
    return bool(answer["status"]["allowed"])
