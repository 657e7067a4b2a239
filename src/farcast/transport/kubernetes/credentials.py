"""What a kubeconfig says about one context, as Kubernetes's own Python client reads it.

That client takes longer to import than a warm run takes, and an exec plugin longer still. So the answer is kept for
some minutes in the private runtime folder, until the kubeconfig changes or the server rejects it.
"""

import os
import time
from typing import TYPE_CHECKING

import msgspec

from farcast.model.errors import InputError, UnreachableError, missing_extra
from farcast.runner.protocol.manifest import digest_of
from farcast.runner.shared.files import read_file, replace_file
from farcast.transport.channel import runtime_folder

if TYPE_CHECKING:
    from farcast.model.mandate import Credentials

IN_CLUSTER = "in-cluster"
"""Stands for the context of a client that runs in a pod and has no kubeconfig."""

_KEPT_FOR = 600
_IDENTITY_VARIABLES = ("AWS_PROFILE", "AWS_ACCESS_KEY_ID", "CLOUDSDK_ACTIVE_CONFIG_NAME", "AZURE_CONFIG_DIR")
_OWN_NAMESPACE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"


class Access(msgspec.Struct, frozen=True, kw_only=True):
    context: str
    namespace: str
    server: str
    server_name: str | None
    proxy: str | None
    verify: bool
    authority: str | None
    authorization: str | None
    certificate: str | None
    """The path of the client's certificate and key."""
    expires: float


def default_kubeconfig() -> str:
    paths = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    return os.pathsep.join(os.path.abspath(os.path.expanduser(path)) for path in paths if path)


def access(kubeconfig: str, context: str | None, *, fresh: bool = False) -> Access:
    """`kubeconfig` may be a list of files, as in KUBECONFIG. Without `context`, its current one."""
    kept = None if fresh else read_file(_cache(kubeconfig, context))
    try:
        if kept and time.time() < (known := msgspec.json.decode(kept, type=Access)).expires:
            return known
    except msgspec.MsgspecError:
        pass
    found = _load(kubeconfig, context)
    for name in {context, found.context}:
        replace_file(_cache(kubeconfig, name), msgspec.json.encode(found))
    return found


def exported(kubeconfig: str, context: str | None) -> "Credentials":
    """Returns a kubeconfig with only this context, which needs no other file and no exec plugin."""
    import base64

    from farcast.model.mandate import Credentials

    found = access(kubeconfig, context, fresh=True)
    pair = base64.b64encode(read_file(found.certificate) or b"").decode() if found.certificate else None
    cluster: dict[str, object] = {
        "server": found.server,
        "tls-server-name": found.server_name,
        "insecure-skip-tls-verify": not found.verify,
        "certificate-authority-data": found.authority and base64.b64encode(found.authority.encode()).decode(),
    }
    token = found.authorization and found.authorization.partition(" ")[2]
    user: dict[str, object] = {"token": token, "client-certificate-data": pair, "client-key-data": pair}
    own: dict[str, object] = {"cluster": found.context, "user": found.context, "namespace": found.namespace}
    config = {
        f"{kind}s": [{"name": found.context, kind: {key: value for key, value in values.items() if value}}]
        for kind, values in {"cluster": cluster, "user": user, "context": own}.items()
    }
    name = f"kubeconfig-{digest_of(f'{kubeconfig} {found.context}'.encode())[:12]}"
    return Credentials(
        words=f"the login of the Kubernetes context {found.context}",
        warning=token and f"the controller cannot renew the token of {found.context}. If that expires, the work waits.",
        variables={"KUBECONFIG": default_kubeconfig()},
        files={name: msgspec.json.encode({**config, "current-context": found.context}).decode()},
        paths={kubeconfig: name},
        extra="kubernetes",
    )


def _cache(kubeconfig: str, context: str | None) -> str:
    edits = [os.stat(path).st_mtime_ns for path in kubeconfig.split(os.pathsep) if os.path.exists(path)]
    key = repr((kubeconfig, edits, context, [os.environ.get(name) for name in _IDENTITY_VARIABLES]))
    return os.path.join(runtime_folder(), f"kube-{digest_of(key.encode())[:20]}")


def _load(kubeconfig: str, context: str | None) -> Access:
    import logging
    import urllib.parse
    import urllib.request

    try:
        from kubernetes import client, config
    except ImportError:
        raise missing_extra("a Kubernetes target", "kubernetes") from None

    complaints: list[str] = []

    def record_complaint(record: logging.LogRecord) -> bool:
        complaints.append(record.getMessage())  # A failed exec plugin is only logged.
        return False

    settings = client.Configuration()
    has_file = any(map(os.path.exists, kubeconfig.split(os.pathsep)))
    if not has_file and "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise InputError(f"there is no kubeconfig at {kubeconfig}. Set KUBECONFIG, or the target's `kubeconfig`.")
    logging.root.addFilter(record_complaint)
    try:
        if has_file:
            merged = config.kube_config.KubeConfigMerger(kubeconfig)
            loader = config.kube_config.KubeConfigLoader(
                merged.config, context, config_base_path=None, config_persister=merged.save_changes
            )
            loader.load_and_set(settings)
            context, chosen = loader.current_context["name"], loader.current_context["context"]
            namespace = chosen.get("namespace")
            proxy = merged.config["clusters"].get_with_name(chosen["cluster"])["cluster"].safe_get("proxy-url")
        else:
            config.load_incluster_config(settings)
            context, proxy, namespace = IN_CLUSTER, None, (read_file(_OWN_NAMESPACE) or b"").decode()
    except Exception as error:  # It lets YAML's, the file system's and plain KeyErrors through.
        problem = " ".join(str(error).split())
        raise InputError(f"cannot use {kubeconfig}: {problem}. Check it with `kubectl config view`.") from None
    finally:
        logging.root.removeFilter(record_complaint)
    if complaints:
        raise UnreachableError(f"the credentials of the context {context} failed: {complaints[0].strip()}")
    certificate = None
    if settings.cert_file:
        pair = b"\n".join(read_file(path) or b"" for path in (settings.cert_file, settings.key_file))
        replace_file(certificate := os.path.join(runtime_folder(), f"kube-{digest_of(pair)[:20]}.pem"), pair)
    host = urllib.parse.urlsplit(settings.host).hostname or ""
    usual_proxy = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get("https")
    return Access(
        context=str(context),
        namespace=namespace or "default",
        server=settings.host,
        server_name=settings.tls_server_name,
        proxy=proxy or usual_proxy,
        verify=settings.verify_ssl,
        authority=settings.ssl_ca_cert and (read_file(settings.ssl_ca_cert) or b"").decode(),
        authorization=next(iter(settings.api_key.values()), None),
        certificate=certificate,
        expires=time.time() + _KEPT_FOR,
    )
