"""The node provider that Ray's autoscaler loads. It runs in Ray's Python, so it imports nothing of Farcast's.

A worker that it asks for becomes an entry in the head's membership. The workers of the minimum are shown as unmanaged:
they count as capacity, and are never taken away.
"""

from __future__ import annotations

import json
import os
import socket
import struct
from typing import Any

from ray.autoscaler import tags
from ray.autoscaler.node_provider import NodeProvider

_LENGTHS = struct.Struct("!II")


class FarcastProvider(NodeProvider):  # type: ignore[misc]
    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        self._nodes: dict[str, tuple[str, dict[str, str]]] = {}

    def non_terminated_nodes(self, tag_filters: dict[str, str]) -> list[str]:
        present = self._ask()
        return [name for name in present if tag_filters.items() <= self._nodes[name][1].items()]

    def node_tags(self, node_id: str) -> dict[str, str]:
        return self._nodes[node_id][1]

    def internal_ip(self, node_id: str) -> str:
        return self._nodes[node_id][0]

    def create_node(self, node_config: dict[str, Any], tags: dict[str, str], count: int) -> None:
        self._ask(add=[node_config["group"]] * count)

    def terminate_node(self, node_id: str) -> None:
        self._ask(remove=[int(node_id)])

    def _ask(self, **request: object) -> list[str]:
        """Nodes that are gone stay known, as the autoscaler still asks about them in the same round."""
        text = json.dumps(request).encode()
        with socket.create_connection(("127.0.0.1", self.provider_config["desk"]), timeout=30) as link:
            link.sendall(os.environ["FARCAST_RAY_CONTROL_KEY"].encode() + _LENGTHS.pack(len(text), 0) + text)
            answer = json.loads(link.makefile("rb").read()[_LENGTHS.size :])
        present = {"0": (answer["head"], _tags(tags.NODE_KIND_HEAD, "head", is_up=True))}
        for number, worker in answer["workers"].items():
            kind = tags.NODE_KIND_WORKER if worker["scaled"] else tags.NODE_KIND_UNMANAGED
            name = self.provider_config["types"][worker["group"]] + ("" if worker["scaled"] else "-minimum")
            present[number] = (
                worker["address"] or f"worker-{number}",
                _tags(kind, name, is_up=bool(worker["address"])),
            )
        self._nodes.update(present)
        return list(present)


def _tags(kind: str, name: str, *, is_up: bool) -> dict[str, str]:
    status = tags.STATUS_UP_TO_DATE if is_up else tags.STATUS_SETTING_UP
    return {tags.TAG_RAY_NODE_KIND: kind, tags.TAG_RAY_NODE_STATUS: status, tags.TAG_RAY_USER_NODE_TYPE: name}
