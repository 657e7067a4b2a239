"""Logging in to rented machines: Farcast's key pair, each rental's host key, and its SSH configuration."""

import os
import subprocess
import tempfile
from collections.abc import Sequence

from farcast.fleet.context import Fleet
from farcast.model.clouds import Rental
from farcast.model.errors import InputError
from farcast.providers.base import Node, Provider
from farcast.providers.boot import Boot
from farcast.runner.shared.files import Lock, read_file, remove_file, replace_file


def prepare(fleet: Fleet, rental: Rental, provider: Provider, *, can_stop: bool) -> Boot:
    """The host key is made here and pinned, before the machine that will have it exists."""
    key = fleet.home.file("ssh", "key")
    with Lock(fleet.home.file("locks", "key")):
        if not os.path.exists(key):
            private, public = _new_key(fleet)
            replace_file(f"{key}.pub", public.encode(), durable=True)
            replace_file(key, private.encode(), durable=True)
            os.chmod(key, 0o600)
    private, public = _new_key(fleet)
    replace_file(_file(fleet, rental.id, "hosts"), f"{rental.id} {public}\n".encode(), durable=True)
    user_key = (read_file(f"{key}.pub") or b"").decode().strip()
    return Boot(
        rental=rental,
        user=provider.login,
        user_key=user_key,
        host_key=private,
        host_public=public,
        can_stop=can_stop,
        timeout=provider.traits.boot_timeout,
    )


def config(fleet: Fleet, rental: str) -> str:
    return _file(fleet, rental, "conf")


def write_config(fleet: Fleet, rental: Rental, user: str, nodes: Sequence[Node]) -> None:
    """Editors know the first node by the cluster's name. Rewriting the file drops shared connections."""
    text = "".join(
        f"Host {rental.id}-{node.rank} {rental.cluster}{f'-{node.rank}' if node.rank else ''}\n"
        f"  HostName {node.address}\n  Port {node.port}\n  User {user}\n"
        f"  IdentityFile {_quoted(fleet.home.file('ssh', 'key'))}\n  IdentitiesOnly yes\n"
        f"  UserKnownHostsFile {_quoted(_file(fleet, rental.id, 'hosts'))}\n  HostKeyAlias {rental.id}\n"
        "  HostKeyAlgorithms ssh-ed25519\n  StrictHostKeyChecking yes\n  CheckHostIP no\n  UpdateHostKeys no\n"
        "  PreferredAuthentications publickey\n  ConnectTimeout 8\n"
        for node in nodes
        if node.address
    ).encode()
    if read_file(config(fleet, rental.id)) != text:
        replace_file(config(fleet, rental.id), text)


def forget(fleet: Fleet, rental: str) -> None:
    for kind in ("conf", "hosts"):
        remove_file(_file(fleet, rental, kind))


def _file(fleet: Fleet, rental: str, kind: str) -> str:
    return fleet.home.file("ssh", f"{rental}.{kind}")


def _quoted(path: str) -> str:
    return '"' + path.replace("%", "%%").replace('"', '\\"') + '"'


def _new_key(fleet: Fleet) -> tuple[str, str]:
    with tempfile.TemporaryDirectory(dir=fleet.home.folder("ssh")) as folder:
        command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "farcast", "-f", f"{folder}/key"]
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            raise InputError("`ssh-keygen` does not work on this machine. Install the OpenSSH client.") from None
        with open(f"{folder}/key") as private, open(f"{folder}/key.pub") as public:
            return private.read(), public.read().strip()
