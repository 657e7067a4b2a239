"""SSH hosts. Each has its own network, name, process ids, home folder and /tmp, and a real sshd.

They are stock: they have the distribution's `python3`, but no `python`, pip, venv module, compiler or sudo.
"""

import contextlib
import fcntl
import os
import re
import shlex
import signal
import socket
import subprocess
import time
from pathlib import Path

from lab import LAB

BRIDGE, CLIENT_ADDRESS = "lab0", "10.77.0.1"
INDEX_ADDRESS = "10.77.0.2"
STOCK = LAB / "stock"
"""The hosts' /usr."""
WITH_SUDO = LAB / "stock-with-sudo"
"""That of a cloud's image."""
EQUIPPED = f"{LAB}/bin:/usr/bin:/bin"
"""A PATH that also has `python`, `torchrun` and `ray`, with the packages of the tests' own environment."""
PATH = EQUIPPED if os.environ.get("FARCAST_LAB_EQUIPPED") else "/usr/bin:/bin"
HOME = "/run/home"
USER, UID = "researcher", 4242
"""Unprivileged. The users `zsh`, `fish` and `tcsh` differ only in their login shell; `otp` also needs PASSWORD."""
PASSWORD = "314159"
NO_INDEX = f"ip route add unreachable {INDEX_ADDRESS}"
_MOST = 1000


def address_of(number):
    return f"10.77.{1 + number // 250}.{1 + number % 250}"


def system_files():
    """What the lab has in place of the machine's own files. Also makes the keys that they name."""
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", LAB / key], check=True)
    (LAB / "known_hosts").write_text(f"node*,10.77.* {(LAB / 'host_key.pub').read_text()}")
    hashed = subprocess.check_output(["openssl", "passwd", "-6", PASSWORD], text=True).strip()
    users = {USER: "bash", "otp": "bash", "zsh": "zsh", "fish": "fish", "tcsh": "tcsh"}
    return {
        "/etc/hosts": f"127.0.0.1 localhost\n{CLIENT_ADDRESS} client\n"
        + "".join(f"{address_of(number)} node{number}\n" for number in range(1, _MOST)),
        "/etc/passwd": Path("/etc/passwd").read_text()
        + "".join(
            f"{user}:{hashed if user == 'otp' else '*'}:{UID}:{UID}::{HOME}:/bin/{shell}\n"
            for user, shell in users.items()
        ),
        "/etc/group": Path("/etc/group").read_text() + f"{USER}:x:{UID}:\n",
        "/etc/ssh/ssh_config": ssh_config(),
    }


def ssh_config():
    return (
        f"Host *\n  User {USER}\n  IdentityFile {LAB}/user_key\n  UserKnownHostsFile {LAB}/known_hosts\n"
        "  UpdateHostKeys no\n"
    )


def start(count, **options):
    return [Host(**options).boot() for _ in range(count)]


class Host:
    def __init__(self, *, home=None, path=None, prepare=""):
        """`home` is a folder to share with other hosts, `path` the PATH of logins, `prepare` a script run at boot."""
        number = next_number()
        self.name, self.address = f"node{number}", address_of(number)
        self.folder = LAB / "hosts" / self.name
        self.home = Path(home or self.folder / "home")
        """The user's home folder, as the client sees it."""
        self.bin = self.folder / "bin"
        """First on the PATH of logins."""
        for folder in (self.home, self.bin, self.folder / "tmp"):
            folder.mkdir(parents=True, exist_ok=True)
        os.chown(self.home, UID, UID)
        (self.folder / "tmp").chmod(0o1777)
        (self.folder / "sshd_config").write_text(
            f"HostKey {LAB}/host_key\nAuthorizedKeysFile {LAB}/user_key.pub\nUsePAM no\nStrictModes no\nPidFile none\n"
            f"SetEnv PATH={self.bin}:{path or PATH}\n"
            "Match User otp\n  AuthenticationMethods publickey,password\n"
        )
        self._sshd = f"/usr/sbin/sshd -f {self.folder}/sshd_config -E {self.folder}/sshd.log"
        self._prepare = prepare
        self._process = None

    def boot(self):
        script = f"""
            hostname {self.name}; mount --bind {self.home} {HOME}; mount --bind {self.folder}/tmp /tmp
            mount --bind {STOCK} /usr
            echo ready; read -r _
            ip link set lo up; ip address add {self.address}/16 dev eth0; ip link set eth0 up
            {self._prepare}
            {self._sshd}
            while :; do sleep 1000 || :; done
        """
        namespaces = ["--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
        with open(self.folder / "boot.log", "a") as log:
            self._process = subprocess.Popen(
                ["unshare", *namespaces, "bash", "-ec", script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd="/",
                start_new_session=True,
            )
        assert self._process.stdout.readline() == b"ready\n", (self.folder / "boot.log").read_text()
        self.pid = int(Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children").read_text())
        mac = "02:00:" + ":".join(f"{int(part):02x}" for part in self.address.split("."))
        peer = ["peer", "name", "eth0", "address", mac, "netns", str(self.pid)]
        _ip("link", "add", "name", self.name, "up", "master", BRIDGE, "type", "veth", *peer)
        self._process.stdin.write(b"\n")
        self._process.stdin.close()
        self._await_sshd()
        return self

    @property
    def is_on(self):
        return self._process is not None

    def run(self, script, *, user=USER, check=True):
        """Runs a shell script there, without SSH, and returns its output."""
        identity = [] if user == "root" else ["--setuid", str(UID), "--setgid", str(UID)]
        command = ["nsenter", "--target", str(self.pid), "--all", *identity, "bash", "-c", f"cd {HOME}; {script}"]
        env = {"HOME": HOME, "PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert not (check and done.returncode), f"{script}: {done.stderr}"
        return done.stdout

    def install(self, name, script):
        """Puts a program on the PATH of logins."""
        (self.bin / name).write_text(script)
        (self.bin / name).chmod(0o755)

    def write(self, name, text):
        self.run(f"printf %s {shlex.quote(text)} > {shlex.quote(name)}")

    def logins(self):
        return (self.folder / "sshd.log").read_text().count("Accepted ")

    def received_over_ssh(self):
        """Bytes, on the connections that are still open."""
        return sum(map(int, re.findall(r"bytes_received:(\d+)", self.run("ss -Htin sport = :22"))))

    def drop_connections(self):
        """Ends every SSH connection at the host's end. sshd goes on listening."""
        self.run("pkill -KILL -f '^sshd(-session)?: [a-z]+( \\[priv\\]|@)'", user="root", check=False)

    def stop_sshd(self):
        """With its connections. Returns once the port is closed."""
        self.run("while pkill -KILL '^sshd' && [ -n \"$(ss -Hltn sport = :22)\" ]; do sleep 0.02; done", user="root")

    def start_sshd(self):
        self.run(self._sshd, user="root")

    @contextlib.contextmanager
    def slow_link(self):
        """A megabyte a second each way, so that a test has time to act in the middle of a transfer."""
        limit = "tc qdisc add dev {} root tbf rate 8mbit burst 128k latency 100ms"
        subprocess.run(limit.format(self.name).split(), check=True)
        self.run(limit.format("eth0"), user="root")
        yield
        subprocess.run(["tc", "qdisc", "delete", "dev", self.name, "root"], check=True)
        self.run("tc qdisc delete dev eth0 root", user="root")

    def cut_off_from_index(self):
        """Like a compute node, or a host behind a firewall: it reaches other hosts, and no package index."""
        self.run(NO_INDEX, user="root")
        return self

    def unplug(self):
        """From now on its packets vanish, and nobody is told."""
        _ip("link", "set", self.name, "nomaster")

    def plug_in(self):
        _ip("link", "set", self.name, "master", BRIDGE)

    def power_off(self):
        """Without a word to anyone. `boot` brings it back with its home folder."""
        if self._process is not None:
            _ip("link", "delete", self.name)
            os.kill(self.pid, signal.SIGKILL)
            self._process.wait()
            self._process.stdout.close()
            self._process = None

    def shut_down(self):
        """Closes its connections first, so that no client waits for it."""
        if self._process is not None:
            self.plug_in()
            self.drop_connections()
            self.power_off()

    def _await_sshd(self):
        deadline = time.monotonic() + 30
        while True:
            try:
                return socket.create_connection((self.address, 22), timeout=1).close()
            except OSError:
                assert time.monotonic() < deadline, (self.folder / "boot.log").read_text()
                time.sleep(0.02)


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def next_number():
    """Test processes run side by side in one lab."""
    with open(LAB / "hosts.count", "ab") as counter:
        fcntl.flock(counter, fcntl.LOCK_EX)
        counter.write(b".")
        counter.flush()
        return os.fstat(counter.fileno()).st_size
