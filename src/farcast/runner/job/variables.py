"""The variables that a job's scripts get."""

from __future__ import annotations

import os
import re

from farcast.runner.storage.outputs import output_dir

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from farcast.runner.protocol.spec import Spec
    from farcast.runner.storage.root import JobFolder

_GKE_DRIVER = "/usr/local/nvidia"
"""GKE mounts NVIDIA's driver here, where only NVIDIA's own images look for it."""


class RankPlacement:
    """The addresses, port, GPUs and workspace that this rank was given. They stay the same for all attempts."""

    def __init__(self, addresses: list[str], port: int, gpus: list[int] | None, workspace: str) -> None:
        self.addresses = addresses
        self.port = port
        self.gpus = gpus
        self.workspace = workspace


def environment(
    folder: JobFolder,
    spec: Spec,
    placement: RankPlacement,
    attempt: int,
    secrets: dict[str, str],
    login: Mapping[str, str] = os.environ,
) -> dict[str, str]:
    """The login's variables, then defaults, then the job's own, which win over everything but a GPU lease."""
    rank, nodes = str(spec["rank"]), str(len(placement.addresses))
    inherited = [device for device in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if device]
    gpus = len(inherited if placement.gpus is None else placement.gpus)
    env = {
        "PYTHONUNBUFFERED": "1",
        **_network_defaults(placement.addresses[spec["rank"]]),
        **login,
        "PATH": f"{placement.workspace}/.venv/bin:{login.get('PATH', os.defpath)}",
        "PWD": placement.workspace,
        # A repository above Farcast's folder, such as one of dotfiles in the home folder, is not the job's.
        "GIT_CEILING_DIRECTORIES": ":".join(filter(None, [folder.root.path, login.get("GIT_CEILING_DIRECTORIES")])),
        "FARCAST_JOB_ID": spec["job"],
        "FARCAST_JOB_NAME": spec["name"],
        "FARCAST_CLUSTER": spec["cluster"],
        "FARCAST_ATTEMPT": str(attempt),
        "FARCAST_NODE_RANK": rank,
        "FARCAST_NUM_NODES": nodes,
        "FARCAST_NODE_IPS": "\n".join(placement.addresses),
        "FARCAST_HOSTFILE": folder.file("hostfile"),
        "FARCAST_GPUS_PER_NODE": str(gpus),
        "FARCAST_TOTAL_GPUS": str(gpus * len(placement.addresses)),
        "FARCAST_OUTPUT_DIR": output_dir(folder),
        "FARCAST_WORKSPACE": placement.workspace,
        "MASTER_ADDR": placement.addresses[0],
        "MASTER_PORT": str(placement.port),
        "NODE_RANK": rank,
        "PET_NNODES": nodes,
        "PET_NODE_RANK": rank,
        "PET_NPROC_PER_NODE": str(gpus or 1),
        "PET_MASTER_ADDR": placement.addresses[0],
        "PET_MASTER_PORT": str(placement.port),
    }
    for name in spec.get("unset", ()):
        env.pop(name, None)
    for name, addition in _additions(placement.addresses, login).items():
        env[name] = ("," if name.lower() == "no_proxy" else ":").join(filter(None, [env.get(name), addition]))
    lease = {} if placement.gpus is None else {"CUDA_VISIBLE_DEVICES": ",".join(map(str, placement.gpus))}
    if placement.gpus:
        # CUDA numbers devices fastest first unless told otherwise; nvidia-smi numbers them by bus.
        lease["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        env.pop("HIP_VISIBLE_DEVICES", None)  # ROCm would prefer it to the lease.
    env.update({**lease, **spec["env"], **secrets, **(lease if placement.gpus else {})})
    made = {
        name: re.sub(r"\{(\w+)\}", lambda match: env.get(match[1], match[0]), template)
        for name, template in spec["node_env"].items()
        if name not in spec["env"]
    }
    return {**env, **made}


def _additions(addresses: list[str], login: Mapping[str, str]) -> dict[str, str]:
    """Returns what is appended to the login's lists."""
    found = {}
    if addresses[1:] and (login.get("http_proxy") or login.get("HTTP_PROXY")):
        others = {name: login.get(name.swapcase()) if name not in login else "" for name in ("no_proxy", "NO_PROXY")}
        found = {name: ",".join(filter(None, [other, *addresses])) for name, other in others.items()}
    if "KUBERNETES_SERVICE_HOST" in login and os.path.isdir(f"{_GKE_DRIVER}/lib64"):
        found.update(LD_LIBRARY_PATH=f"{_GKE_DRIVER}/lib64", PATH=f"{_GKE_DRIVER}/bin")
    return found


def _network_defaults(address: str) -> dict[str, str]:
    if address.startswith("127."):
        return {}
    from farcast.runner.gang.links import interface_of

    # Gloo would go by the host's name, which many distributions resolve to a loopback address.
    interface = interface_of(address)
    return {"GLOO_SOCKET_IFNAME": interface} if interface else {}
