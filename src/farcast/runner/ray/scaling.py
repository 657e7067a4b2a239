"""What Ray's autoscaler is started with. It decides on the workers above the minimum; `provider` passes that on."""

from __future__ import annotations

import json
import os

from farcast.runner.protocol import ray as protocol
from farcast.runner.shared.files import read_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from farcast.runner.protocol.spec import Scaling

CONFIG = "autoscaler.yaml"

_MODULE = "farcast_node_provider"
_NO_COMMANDS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")


def files(plan: Scaling, control: int, head: dict[str, Any]) -> dict[str, str]:
    """The autoscaler's files, by name. They are written where Ray runs, since a container may not see the runner."""
    types = {"head": {"node_config": {}, "resources": _whole(head), "min_workers": 0, "max_workers": 0}}
    for number, group in enumerate(plan["groups"]):
        kind = {"node_config": {"group": number}, "resources": _whole(group["provides"]), "min_workers": 0}
        types[group["name"]] = {**kind, "max_workers": group["most"]}
        types[f"{group['name']}-minimum"] = {**kind, "max_workers": 0}
    provider = {
        "type": "external",
        "module": f"{_MODULE}.FarcastProvider",
        "desk": control,
        "types": [group["name"] for group in plan["groups"]],
        **dict.fromkeys(("disable_node_updaters", "disable_launch_config_check", "foreground_node_launch"), True),
        "worker_liveness_check": False,
    }
    config = {
        "cluster_name": "farcast",
        "provider": provider,
        "available_node_types": types,
        "head_node_type": "head",
        "max_workers": plan["most"],
        "idle_timeout_minutes": plan["idle"] / 60,
        "upscaling_speed": plan["speed"],
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in _NO_COMMANDS},
    }
    source = read_file(os.path.join(os.path.dirname(__file__), "provider.py")) or b""
    return {CONFIG: json.dumps(config), f"{_MODULE}.py": source.decode()}


def variables(env: dict[str, str], folder: str, token: str) -> dict[str, str]:
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [env.get("PYTHONPATH"), folder])),
        "FARCAST_RAY_CONTROL_KEY": protocol.control_key(token).decode(),
        "RAY_enable_autoscaler_v2": "0",  # The second cannot leave some nodes to another owner.
    }


def _whole(resources: dict[str, Any]) -> dict[str, int]:
    return {name: int(amount) for name, amount in resources.items() if name != "object_store_memory"}
