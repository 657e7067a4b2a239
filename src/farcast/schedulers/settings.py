"""The keys of `config.yaml` that several kinds of target have."""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Struct

from farcast.model.fields import Duration, Line, matching
from farcast.transport.channel import SSH_ADDRESS

if TYPE_CHECKING:
    from farcast.runner.protocol.spec import Peers

SshAddress = Annotated[str, matching(SSH_ADDRESS, "`[user@]host[:port]`, or a `Host` of your SSH configuration")]


class NodeSettings(Struct, frozen=True, kw_only=True):
    root: Line | None = None
    ports: Annotated[str, matching(r"^[0-9]{4,5}-[0-9]{4,5}$", "a range such as `20000-29999`")] = "20000-29999"
    peer_timeout: Duration = 10

    @property
    def port_range(self) -> list[int]:
        return sorted(min(65535, int(port)) for port in self.ports.split("-"))

    def peers(self, token: str, leader: tuple[str, ...]) -> "Peers":
        return {"leader": list(leader), "token": token, "ports": self.port_range, "timeout": self.peer_timeout}


class HostSettings(NodeSettings, frozen=True, kw_only=True):
    """The settings for nodes whose agents the client reaches one by one."""

    engine: Literal["auto", "docker", "podman", "apptainer"] = "auto"
    share_files: bool = True

    @property
    def sharing_ports(self) -> list[int] | None:
        return self.port_range if self.share_files else None
