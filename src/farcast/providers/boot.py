"""The script that a rented machine runs as root when it boots. It may run more than once."""

import json
import os
import shlex
from typing import Any

from msgspec import Struct

from farcast.model.clouds import Rental
from farcast.runner.protocol import RENTED

FOLDER = "/var/opt/farcast"
ROOT = f"{FOLDER}/node"
PERSISTENT = "/mnt/persistent"
POWER_OFF = {"command": ["poweroff"]}
_HANDOVER = 300
"""Seconds for the first job to arrive once the slowest node has started."""
_LEAST_IDLE = 10
"""Seconds for an attached command to fetch the end of the log."""

Action = dict[str, Any]
"""How to stop or delete the machine, as `watchdog._do` reads it."""

# The timer starts first and the host key comes last, so a machine that can be logged in to is ready and will end.
_SCRIPT = """#!/bin/sh
umask 022
mkdir -p {folder} /run/sshd
(umask 077; printf %s {orders} > {folder}/orders.json)
cat > {folder}/watchdog.py <<'END_OF_WATCHDOG'
{watchdog}
END_OF_WATCHDOG
command -v python3 >/dev/null || (apt-get update && apt-get install -y python3 ca-certificates) || poweroff
if [ -d /run/systemd/system ]; then
  printf '%s\\n' '[Service]' 'ExecStart=/usr/bin/env python3 {folder}/watchdog.py' 'Restart=always' 'RestartSec=5' \\
    '[Install]' 'WantedBy=multi-user.target' > /etc/systemd/system/farcast-watchdog.service
  systemctl enable --now --no-block farcast-watchdog.service
else
  setsid python3 {folder}/watchdog.py </dev/null >>{folder}/watchdog.log 2>&1 &
fi
{engine}
id {user} >/dev/null 2>&1 || useradd -m -s /bin/bash -p '*' {user}
id -nG {user} | grep -qw docker || ! getent group docker >/dev/null || usermod -aG docker {user}
mkdir -p /etc/sudoers.d
(umask 227; echo "#$(id -u {user}) ALL=(ALL) NOPASSWD:ALL" > /etc/sudoers.d/farcast)
command -v sudo >/dev/null || (apt-get update && apt-get install -y sudo)
touch {rented}
home=$(getent passwd {user} | cut -d: -f6)
mkdir -p -m 700 "$home/.ssh" {root}
for key in {user_keys}; do
  grep -qsF "$key" "$home/.ssh/authorized_keys" || echo "$key" >> "$home/.ssh/authorized_keys"
done
chown {user} "$home/.ssh" "$home/.ssh/authorized_keys" {root}
{disk}
[ -x /usr/sbin/sshd ] || (apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y openssh-server)
(umask 077; printf %s {host_key} > /etc/ssh/ssh_host_ed25519_key)
echo {host_public} > /etc/ssh/ssh_host_ed25519_key.pub
if [ -d /run/systemd/system ]; then systemctl restart ssh || systemctl restart sshd
else pkill -HUP -o -x sshd || /usr/sbin/sshd; fi
"""
_BLOCK_DEVICE = """until device=$(for path in {paths}; do lsblk $path >/dev/null 2>&1 && echo $path; done | head -1)
  [ -n "$device" ]; do sleep 1; done
blkid -p "$device"; [ $? != 2 ] || mkfs.ext4 -q "$device"
mkdir -p {mount}
grep -qs ' {mount} ' /etc/fstab || echo "$device {mount} auto defaults,nofail 0 2" >> /etc/fstab
mountpoint -q {mount} || mount "$device" {mount} || exit 1
chown {user} {mount}"""
_ENGINE = """add() {
  apt-get update && DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=120 install -y "$1"
}
command -v docker >/dev/null || command -v podman >/dev/null || add docker.io
if command -v nvidia-smi >/dev/null && command -v docker >/dev/null && ! command -v nvidia-ctk >/dev/null; then
  add nvidia-container-toolkit && systemctl restart docker
fi"""


class Boot(Struct, frozen=True, kw_only=True):
    rental: Rental
    user: str
    user_key: str
    more_keys: tuple[str, ...] = ()
    """Other public keys that may log in. The boot script adds them, and the cloud is not told."""
    host_key: str
    host_public: str
    can_stop: bool
    timeout: float = 900
    """Seconds that another node may take to start."""

    def script(
        self,
        *,
        stop: Action | None,
        delete: Action,
        devices: tuple[str, ...] = (),
        mounted: str | None = None,
        peers: Action | None = None,
    ) -> str:
        """`devices` are the paths that the persistent disk may turn up at, unless the cloud has `mounted` it somewhere.

        `peers` lists the hosts of a TPU slice, if `stop` and `delete` end all of them at once.
        """
        idle = max(_LEAST_IDLE, self.rental.idle_timeout)
        orders = {
            "idle": idle,
            "first": _HANDOVER + (self.timeout if self.rental.offer.nodes > 1 else min(self.timeout, 900)),
            "on_idle": self.rental.on_idle,
            "stop": stop if self.can_stop else None,
            "delete": delete,
            "peers": peers,
        }
        with open(os.path.join(os.path.dirname(__file__), "watchdog.py")) as file:
            watchdog = file.read()
        disk = _BLOCK_DEVICE.format(paths=shlex.join(devices), mount=PERSISTENT, user=self.user) if devices else ""
        if mounted:
            disk = f"ln -sfn {shlex.quote(mounted)} {PERSISTENT}"
        return _SCRIPT.format(
            engine=_ENGINE if self.rental.containers else "",
            folder=FOLDER,
            root=ROOT,
            rented=RENTED,
            user=self.user,
            watchdog=watchdog,
            disk=disk,
            orders=shlex.quote(json.dumps(orders)),
            host_key=shlex.quote(self.host_key),
            host_public=shlex.quote(self.host_public),
            user_keys=shlex.join([self.user_key, *self.more_keys]),
        )
