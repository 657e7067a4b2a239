"""Logging in to rented machines: Farcast's key pair, each rental's host key, and its SSH configuration."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence

from farcast.fleet.context import Fleet
from farcast.model.clouds import Rental
from farcast.model.errors import InputError, UnreachableError
from farcast.providers.base import Node, Provider
from farcast.providers.boot import Boot
from farcast.runner.shared.files import Lock, read_file, remove_file, replace_file
from farcast.transport.channel import Route
from farcast.transport.parallel import do_each


def prepare(fleet: Fleet, rental: Rental, provider: Provider, *, can_stop: bool) -> Boot:
    """The host key is made here and pinned, before the machine that will have it exists."""
    own_key, (private, public) = public_key(fleet), new_key(fleet)
    replace_file(_file(fleet, rental.id, "hosts"), f"{rental.id} {public}\n".encode(), durable=True)
    return Boot(
        rental=rental,
        user=provider.login,
        user_key=fleet.client_key or own_key,
        more_keys=(own_key,) if fleet.client_key else (),
        host_key=private,
        host_public=public,
        can_stop=can_stop,
        timeout=provider.traits.boot_timeout,
    )


def public_key(fleet: Fleet) -> str:
    """Makes the pair if there is none."""
    with Lock(fleet.home.file("locks", "key")):
        if not os.path.exists(fleet.key):
            private, public = new_key(fleet)
            replace_file(f"{fleet.key}.pub", public.encode(), durable=True)
            replace_file(fleet.key, private.encode(), durable=True)
            os.chmod(fleet.key, 0o600)
    return (read_file(f"{fleet.key}.pub") or b"").decode().strip()


def authorize(routes: Sequence[Route], key: str) -> None:
    """Lets one more public key log in to these machines."""

    def add(route: Route) -> None:
        command = route.shell(f"echo {shlex.quote(key)} >> ~/.ssh/authorized_keys", terminal=False)
        if (done := subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)).returncode:
            raise UnreachableError(f"{route.name} did not take a key: {done.stderr.decode(errors='replace').strip()}")

    do_each(add, routes)


def config(fleet: Fleet, rental: str) -> str:
    return _file(fleet, rental, "conf")


def write_config(fleet: Fleet, rental: Rental, user: str, nodes: Sequence[Node]) -> None:
    """Editors know the first node by the cluster's name. Rewriting the file drops shared connections."""
    text = "".join(
        f"Host {rental.id}-{node.rank} {rental.cluster}{f'-{node.rank}' if node.rank else ''}\n"
        f"  HostName {node.address}\n  Port {node.port}\n  User {user}\n"
        f"  IdentityFile {_quoted(fleet.key)}\n  IdentitiesOnly yes\n"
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


def new_key(fleet: Fleet) -> tuple[str, str]:
    with tempfile.TemporaryDirectory(dir=fleet.home.folder("ssh")) as folder:
        command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "farcast", "-f", f"{folder}/key"]
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            raise InputError("`ssh-keygen` does not work on this machine. Install the OpenSSH client.") from None
        with open(f"{folder}/key") as private, open(f"{folder}/key.pub") as public:
            return private.read(), public.read().strip()
