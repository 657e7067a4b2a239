"""Carries what the client's SSH configuration says of some hosts over to a controller, without any key."""

import os
import re
import subprocess
from collections.abc import Sequence

from farcast.model.mandate import SshHost
from farcast.transport.channel import SSH_ADDRESS
from farcast.transport.ssh import SshRoute

_CARRIED_OVER = ("hostkeyalias", "proxycommand")


def describe(name: str, config: str | None) -> SshHost:
    settings = SshRoute(name, "", config).settings()
    user, host, port = (settings[key] for key in ("user", "hostname", "port"))
    known_as = settings.get("hostkeyalias") or (host if port == "22" else f"[{host}]:{port}")
    files = " ".join(settings.get(key, "") for key in ("userknownhostsfile", "globalknownhostsfile")).split()
    found = (_host_keys(known_as, path) for path in map(os.path.expanduser, files) if os.path.exists(path))
    jumps = filter(None, settings.get("proxyjump", "").split(","))
    return SshHost(
        name=name,
        address=(user, host, port),
        settings=tuple(f"{key} {settings[key]}" for key in _CARRIED_OVER if key in settings),
        jumps=tuple(hop for jump in jumps for hop in _with_its_jumps(describe(jump.removeprefix("ssh://"), config))),
        host_keys="".join(found),
    )


def configuration(host: SshHost, own: SshHost | None, keys: Sequence[str], host_keys: str) -> str:
    """The controller's own configuration and keys apply too. It needs no jump to get to where it is."""
    addresses = [jump.address for jump in host.jumps]
    jumps = host.jumps[addresses.index(own.address) + 1 :] if own and own.address in addresses else host.jumps
    match = re.match(SSH_ADDRESS, host.name)
    assert match is not None
    names = [*(f"farcast-jump-{number}" for number in range(len(jumps))), match[3].strip("[]")]
    lines = []
    for number, (name, one) in enumerate(zip(names, (*jumps, host), strict=True)):
        user, address, port = one.address
        lines += [f"Host {name}", f"User {user}", f"HostName {address}", f"Port {port}", *one.settings]
        lines += [f"ProxyJump {names[number - 1]}"] if number else []
    lines += ["Host *", *(f'IdentityFile "{key}"' for key in keys), "UpdateHostKeys no"]
    lines += [f'IdentityFile "~/.ssh/id_{kind}"' for kind in ("ed25519", "ecdsa", "rsa") if keys]
    lines += [f'UserKnownHostsFile "{host_keys}" ~/.ssh/known_hosts', "Include ~/.ssh/config /etc/ssh/ssh_config"]
    return "\n".join(lines) + "\n"


def _with_its_jumps(host: SshHost) -> tuple[SshHost, ...]:
    return (*host.jumps, host)


def _host_keys(host: str, path: str) -> str:
    command = ["ssh-keygen", "-F", host, "-f", path]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False).stdout
