"""A real Kubernetes of one node, whose pods really run, on a lab host of its own. All test processes share it."""

import json
import subprocess
import time
from pathlib import Path

import yaml

from lab import LAB, TOOLS, hosts
from lab.images import image_archive
from lab.services import first_to_need

BIN = TOOLS / "kubernetes/bin"
FOLDER = LAB / "services/kubernetes"
IMAGE, BARE_IMAGE = "lab.test/python:1", "lab.test/bare:1"
"""Both have bash and a few tools; only the first has Python."""
NODE = "worker"
USER = "researcher"
RIGHTS = [
    {"apiGroups": [""], "resources": ["pods", "events"], "verbs": ["list", "watch"]},
    {"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["create", "get"]},
    {"apiGroups": [""], "resources": ["secrets", "services"], "verbs": ["create", "delete"]},
    {
        "apiGroups": ["batch", "kubeflow.org"],
        "resources": ["jobs", "pytorchjobs"],
        "verbs": ["create", "get", "list", "patch", "delete"],
    },
    {"apiGroups": ["kueue.x-k8s.io"], "resources": ["workloads"], "verbs": ["list"]},
]
"""All that the user has, in one namespace."""

_MANUALS_IMAGE = "docker.io/pytorch/pytorch:latest"
_GATEWAY = "10.244.0.1"
_CONTAINERD = """
version = 2
root = "{folder}/containerd"
state = "/run/containerd"
[plugins."io.containerd.grpc.v1.cri"]
restrict_oom_score_adj = true
disable_apparmor = true
sandbox_image = "lab.test/pause:1"
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}
"""
_BOOT = """
cd {folder}; PATH={bin}:/usr/sbin:/usr/bin
# The kubelet would write these settings for the whole machine.
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
  echo ${{setting#*=}} > "$(basename ${{setting%=*}})"
  mount --bind "$(basename ${{setting%=*}})" /proc/sys/${{setting%=*}}
done
mkdir lib log; mount --bind lib /var/lib; mount --bind log /var/log; mount --make-rshared /
ip link add name pods address 02:00:00:00:00:02 type bridge
ip address add {gateway}/16 dev pods; ip link set pods up
start() {{ "$@" > "$1.log" 2>&1 & }}
start etcd --unsafe-no-fsync --data-dir etcd
start containerd --config containerd.toml
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address {address} --tls-cert-file server.crt \\
  --tls-private-key-file server.key --service-account-key-file server.key \\
  --service-account-signing-key-file server.key --service-account-issuer lab \\
  --token-auth-file tokens.csv --authorization-mode RBAC \\
  --feature-gates MutatingAdmissionPolicy=true --runtime-config admissionregistration.k8s.io/v1beta1=true \\
  --service-cluster-ip-range 10.96.0.0/16 --kubelet-preferred-address-types InternalIP
for image in *.tar; do ctr -n k8s.io images import $image; done
until kubectl --kubeconfig admin get --raw /readyz; do sleep 0.3; done
start kube-controller-manager --kubeconfig admin --leader-elect=false --service-account-private-key-file server.key \\
  --root-ca-file server.crt --kube-api-qps 200 --kube-api-burst 400
start kube-scheduler --kubeconfig admin --leader-elect=false
start coredns -conf Corefile
"""


def is_installed():
    return (BIN / "kubelet").exists()


def start():
    """Returns its host to the one caller that had to boot it."""
    with first_to_need("kubernetes") as folder:
        return folder and _boot(folder)


def start_kubelet(host):
    options = f"--kubeconfig admin --config kubelet.yaml --node-ip {host.address} --hostname-override {NODE}"
    host.run(f"cd {FOLDER}; {BIN}/kubelet {options} >> kubelet.log 2>&1 < /dev/null &", user="root")


def kubectl(*arguments, input=None, config=FOLDER / "admin", check=True, on=None):
    """As the cluster's administrator, unless `config` says otherwise. `on` is a host whose network it uses."""
    text = input if input is None or isinstance(input, str) else json.dumps(input)
    command = [BIN / "kubectl", "--kubeconfig", config, "--cache-dir", FOLDER / "cache", *arguments]
    command[:0] = ["nsenter", "--target", str(on.pid), "--net"] if on else []
    done = subprocess.run(command, input=text or "", capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done.stdout


def create(*objects):
    return kubectl("create", "-f", "-", input={"apiVersion": "v1", "kind": "List", "items": objects})


def await_definition(name):
    while "True" not in kubectl(
        "get", "crd", name, "-o", "jsonpath={.status.conditions[?(@.type=='Established')]}", check=False
    ):
        time.sleep(0.1)


def make_namespace(name, config):
    """Writes to `config` the kubeconfig of a user who has `RIGHTS` there and nothing else."""
    rbac, inside = "rbac.authorization.k8s.io", {"name": USER, "namespace": name}
    create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}},
        {"apiVersion": f"{rbac}/v1", "kind": "Role", "metadata": inside, "rules": RIGHTS},
        {
            "apiVersion": f"{rbac}/v1",
            "kind": "RoleBinding",
            "metadata": inside,
            "subjects": [{"kind": "User", "name": USER}],
            "roleRef": {"apiGroup": rbac, "kind": "Role", "name": USER},
        },
    )
    settings = yaml.safe_load((FOLDER / "admin").read_text())
    settings["users"][0]["user"]["token"] = f"{USER}-token"
    settings["contexts"][0]["context"]["namespace"] = name
    Path(config).write_text(yaml.safe_dump(settings))


def make_claim(namespace, name, folder=None):
    """A claim on a folder, by default a new one, which is returned."""
    (folder := folder or FOLDER / "volumes" / f"{namespace}-{name}").mkdir(parents=True, exist_ok=True)
    size = {"storage": "1Gi"}
    shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = {"capacity": size, "hostPath": {"path": str(folder)}, "claimRef": {"namespace": namespace, "name": name}}
    create(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": folder.name}, "spec": shared | volume},
        {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": name, "namespace": namespace},
            "spec": shared | {"resources": {"requests": size}, "volumeName": folder.name},
        },
    )
    return folder


def mpi_image():
    """Returns the name of an image like `IMAGE` that also has Open MPI."""
    name = "lab.test/mpi:1"
    with first_to_need("kubernetes-mpi") as folder:
        if folder:
            image_archive(folder / "mpi.tar", name, python=True, mpi=True)
            containerd("images", "import", folder / "mpi.tar")
    return name


def containerd(*arguments):
    inside = ["nsenter", "--target", (FOLDER / "pid").read_text(), "--all"]
    subprocess.run([*inside, "ctr", "-n", "k8s.io", *arguments], check=True)


def inject_sidecar(namespace):
    """From now on the server puts a container that never exits first in each pod, whatever the pod's labels say."""
    script = "trap exit TERM; sleep infinity & wait"
    fields = f'name: "sidecar", image: "{BARE_IMAGE}", command: ["sh", "-c", "{script}"]'
    patch = f'[JSONPatch{{op: "add", path: "/spec/containers/0", value: Object.spec.containers{{{fields}}}}}]'
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    selector = {"matchLabels": {"kubernetes.io/metadata.name": namespace}}
    policy = {
        "matchConstraints": {"resourceRules": [pods], "namespaceSelector": selector},
        "reinvocationPolicy": "Never",
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": patch}}],
    }
    common = {"apiVersion": "admissionregistration.k8s.io/v1beta1", "metadata": {"name": namespace}}
    create(
        common | {"kind": "MutatingAdmissionPolicy", "spec": policy},
        common | {"kind": "MutatingAdmissionPolicyBinding", "spec": {"policyName": namespace}},
    )
    trial = ["-n", namespace, "run", "trial", f"--image={IMAGE}", "--dry-run=server", "-o", "json"]
    while "sidecar" not in kubectl(*trial, check=False):  # The server takes a moment to load a policy.
        time.sleep(0.2)


def _boot(folder):
    host = hosts.Host().boot()
    (folder / "pid").write_text(str(host.pid))
    certify = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=lab", "-keyout", "server.key"]
    subprocess.run(
        [*certify, "-out", "server.crt", "-addext", f"subjectAltName=IP:{host.address}"],
        cwd=folder,
        check=True,
        capture_output=True,
    )
    (folder / "cni").mkdir()
    for name, text in _files(folder, host.address).items():
        (folder / name).write_text(text)
    image_archive(folder / "python.tar", IMAGE, _MANUALS_IMAGE, python=True)
    image_archive(folder / "bare.tar", BARE_IMAGE, python=False)
    image_archive(folder / "pause.tar", "lab.test/pause:1", python=False, entrypoint=["sleep", "infinity"])
    script = _BOOT.format(folder=folder, bin=BIN, gateway=_GATEWAY, address=host.address)
    host.run(f"(set -e; {script}) > {folder}/boot.log 2>&1 < /dev/null", user="root")
    start_kubelet(host)
    deadline = time.monotonic() + 180
    while kubectl("get", "nodes", "-o", "jsonpath={.items[*].spec}", check=False) != "{}":  # Until it has no taint.
        assert time.monotonic() < deadline, (folder / "kubelet.log").read_text()[-3000:]
        time.sleep(0.3)
    return host


def _files(folder, address):
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "clusters": [
            {
                "name": "lab",
                "cluster": {"server": f"https://{address}:6443", "certificate-authority": f"{folder}/server.crt"},
            }
        ],
        "users": [{"name": "lab", "user": {"token": "admin-token"}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
    }
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "makeIPTablesUtilChains": False,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "1Mi"},
        "resolvConf": "",
        "clusterDNS": [_GATEWAY],
        "clusterDomain": "cluster.local",
        # Without control groups of its own, the kubelet crashes now and then in its code for resizing pods.
        "featureGates": {"KubeletInUserNamespace": True, "InPlacePodVerticalScaling": False},
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
    }
    routes = [{"dst": f"{reachable}/32"} for reachable in (hosts.INDEX_ADDRESS, address)]
    bridge = {
        "type": "bridge",
        "bridge": "pods",
        "isGateway": True,
        "ipam": {"type": "host-local", "subnet": "10.244.0.0/16", "routes": routes},
        "ipMasq": True,
    }
    return {
        "admin": yaml.safe_dump(kubeconfig),
        "tokens.csv": f"admin-token,admin,1,system:masters\n{USER}-token,{USER},2\n",
        "kubelet.yaml": yaml.safe_dump(kubelet),
        "containerd.toml": _CONTAINERD.format(folder=folder),
        "cni/pods.conflist": json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}),
        "Corefile": f".:53 {{\n  kubernetes cluster.local in-addr.arpa {{\nkubeconfig {folder}/admin lab\n}}\n}}\n",
    }
