"""The route through the user's own OpenSSH, over one shared connection per host."""

import _socket
import contextlib
import itertools
import os
import re
import subprocess
import threading
import time
from collections.abc import Iterator

from msgspec import Struct

from farcast.model.errors import InputError, UnreachableError
from farcast.runner.protocol.manifest import digest_of
from farcast.runner.shared.files import Lock, remove_file
from farcast.transport import parallel
from farcast.transport.bootstrap import bundle, find_python, for_any_shell
from farcast.transport.channel import SSH_ADDRESS, Channel, Link, last_line, read_scratch, runtime_folder, scratch_file

_PLAIN = ("-x", "-oRemoteCommand=none", "-oClearAllForwardings=yes", "-oPermitLocalCommand=no")
"""Settings meant for interactive logins, which would break or pollute a data channel."""
_DEFAULTS = {"connecttimeout": "ConnectTimeout=15", "serveraliveinterval": "ServerAliveInterval=10"}
_KEEP_CONNECTION = "30m"
_FAST_CIPHER = "aes256-gcm@openssh.com"
"""CPUs have instructions for this cipher. With OpenSSH's first choice, encrypting is most of a large transfer."""
_NEEDS_A_PERSON = ("Permission denied", "Host key verification failed", "Too many authentication failures")
KEEPING_TERMINAL = ("sh", "-c", 'trap "" INT; exec "$@"', "sh")
"""To prompt, ssh must share our terminal, and it or a jump host's ssh stays there: a later Ctrl-C must not end it."""

_CHANNELS = 8
"""By default sshd allows ten on a connection. The rest are for shells, and for channels that it has yet to see end."""
_WAIT_FOR_ROOM = 1.5
_HANDSHAKES = 8
"""A jump host drops handshakes beyond ten at a time."""

_new_connections = threading.Semaphore(_HANDSHAKES)


class SshRoute(Struct, frozen=True):
    name: str
    """`[user@]host[:port]`"""
    root: str
    config: str | None = None
    python: str | None = None
    alone: bool = True
    """No other host is being connected to at the same time, so a prompt needs no lock."""

    @property
    def is_connected(self) -> bool:
        """A shared connection that is full does not count, since one more channel would take another login."""
        slot = _free_slot(f"{path}.channel", _CHANNELS) if _listens(path := self._socket()) else None
        if slot:
            slot.release()
        return slot is not None

    def open(self, program: str, *, may_prompt: bool) -> Link:
        command = for_any_shell(find_python(program, self.python))
        # If the shared connection has just died, ssh makes its own, which must neither prompt nor hang.
        path, slot = self._take_slot()
        try:
            options = ("-T", "-oBatchMode=yes", "-oConnectTimeout=15", *self._shared(path, may_prompt=may_prompt))
        except BaseException:
            slot.release()
            raise
        return Channel(self._ssh(*options, command=command), slot.release)

    def shell(self, script: str, *, terminal: bool) -> list[str]:
        options = ("-t" if terminal else "-T", "-oLogLevel=ERROR", *self._shared(self._socket(), may_prompt=True))
        return self._ssh(*options, command=for_any_shell(script))

    def hang_up(self) -> None:
        """Drops the shared connections, which have gone silent, so that the next channel makes a new one."""
        for path in self._sockets():
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                command = self._ssh("-Oexit", f"-oControlPath={path}")
                subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=5, check=False)

    def _sockets(self) -> Iterator[str]:
        """Yields the first connection's socket, and those of the further ones that are open."""
        yield (first := self._socket())
        folder, name = os.path.split(first)
        further = (one for one in sorted(os.listdir(folder)) if one.startswith(f"{name}-") and "." not in one)
        yield from filter(_listens, (os.path.join(folder, one) for one in further))

    def _take_slot(self) -> tuple[str, Lock]:
        """Returns the socket of a connection with room for a channel, and the lock that keeps that room.

        On a connection that is full, ssh would log in by itself, and many such logins at once exceed sshd's
        `MaxStartups`. So a channel waits a moment for room, and then shares a further connection.
        """
        deadline = time.monotonic() + _WAIT_FOR_ROOM
        while time.monotonic() < deadline:
            for path in self._sockets():
                if slot := _free_slot(f"{path}.channel", _CHANNELS):
                    return path, slot
            time.sleep(0.05)
        further = (f"{self._socket()}-{number}" for number in itertools.count(2))
        return next((path, slot) for path in further if (slot := _free_slot(f"{path}.channel", _CHANNELS)))

    def _ssh(self, *options: str, command: str | None = None) -> list[str]:
        match = re.match(SSH_ADDRESS, self.name)
        assert match is not None
        _, user, host, port = match.groups()
        chosen = [*(["-F", self.config] if self.config else []), *(["-p", port[1:]] if port else [])]
        return ["ssh", *chosen, *_PLAIN, *options, "--", (user or "") + host.strip("[]"), *filter(None, [command])]

    def _socket(self) -> str:
        config = self.config or os.path.expanduser("~/.ssh/config")
        edited = os.stat(config).st_mtime_ns if os.path.exists(config) else 0  # The name may now mean another host.
        return os.path.join(runtime_folder(), digest_of(os.fsencode(f"{self.name} {config} {edited}"))[:20])

    def _shared(self, path: str, *, may_prompt: bool) -> list[str]:
        """The options that join a shared connection, which is made first if there is none."""
        if not _listens(path):
            settings = self.settings()
            if "controlpath" in settings and path == self._socket() and self._has_users_connection():
                return ["-oControlMaster=no"]  # The user's own, whose password they have typed already.
            with Lock(self._socket() + ".lock"):
                if not _listens(path):
                    remove_file(path)
                    self._connect(path, settings, may_prompt=may_prompt and can_prompt())
        return ["-oControlMaster=no", f"-oControlPath={path}"]

    def settings(self) -> dict[str, str]:
        """Returns what the SSH configuration says about the host."""
        try:
            done = subprocess.run(self._ssh("-G"), stdin=subprocess.DEVNULL, capture_output=True, check=False)
        except FileNotFoundError:
            raise InputError("`ssh` is not installed on this machine. Install the OpenSSH client.") from None
        if done.returncode:
            raise InputError(f"ssh refuses its configuration: {done.stderr.decode(errors='replace').strip()}")
        pairs = (line.partition(" ") for line in done.stdout.decode(errors="replace").splitlines())
        return {key: value for key, _, value in pairs if value not in ("none", "0")}

    def _has_users_connection(self) -> bool:
        done = subprocess.run(self._ssh("-Ocheck"), stdin=subprocess.DEVNULL, capture_output=True, check=False)
        return done.returncode == 0

    def _defaults(self, settings: dict[str, str]) -> list[str]:
        """The options of a new connection, where the user's `settings` leave them open."""
        options = [f"-o{option}" for name, option in _DEFAULTS.items() if name not in settings]
        ciphers = settings.get("ciphers", "").split(",")
        if ciphers[0].startswith("chacha20") and _FAST_CIPHER in ciphers:
            options.append(f"-oCiphers={','.join(dict.fromkeys([_FAST_CIPHER, *ciphers]))}")
        return options

    def _connect(self, path: str, settings: dict[str, str], *, may_prompt: bool) -> None:
        options = self._defaults(settings)
        persist = settings.get("controlpersist", "no")
        persist = _KEEP_CONNECTION if persist in ("no", "false") else persist
        options += ["-N", "-oControlMaster=yes", f"-oControlPath={path}", f"-oControlPersist={persist}"]
        if self.alone:
            parallel.Task(bundle)  # The host may lack the runner, and the login leaves time to pack that.
        said = ""
        if not (may_prompt and self.alone):
            with _new_connections, _turn_at(settings.get("proxyjump")):
                said = self._attempt(path, [*options, "-oBatchMode=yes"], prompting=False)
        if may_prompt and (self.alone or any(sign in said for sign in _NEEDS_A_PERSON)):
            with parallel.prompting:
                said = self._attempt(path, options, prompting=True)
        if said:
            raise UnreachableError(f"{self.name} is unreachable ({said})")

    def _attempt(self, path: str, options: list[str], *, prompting: bool) -> str:
        """What ssh complained of, or nothing once it has logged in and moved to the background."""
        errors = scratch_file()
        command = KEEPING_TERMINAL if prompting else ()
        try:
            process = subprocess.Popen(
                [*command, *self._ssh(*options)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=not prompting,
            )
            over = threading.Event()
            threading.Thread(target=_end_if_overtaken, args=(process, path, over), daemon=True).start()
            try:
                return complaint(errors) if process.wait() and not _listens(path) else ""
            finally:
                over.set()
                process.terminate()
        finally:
            os.close(errors)


def _free_slot(prefix: str, count: int) -> Lock | None:
    """Takes one of `count` locks that all commands on this machine share."""
    return next((lock for number in range(count) if (lock := Lock(f"{prefix}{number}.lock")).acquire(wait=False)), None)


def _turn_at(jump_host: str | None) -> contextlib.AbstractContextManager[object]:
    """Waits until the other commands, too, leave room for a handshake with the jump host."""
    if jump_host is None:
        return contextlib.nullcontext()
    prefix = os.path.join(runtime_folder(), digest_of(jump_host.partition(",")[0].encode())[:20] + ".handshake")
    while (slot := _free_slot(prefix, _HANDSHAKES)) is None:
        time.sleep(0.05)
    return slot


def _end_if_overtaken(process: "subprocess.Popen[bytes]", path: str, over: threading.Event) -> None:
    """The ssh of a command that gave up waiting may get through and take the socket. Ours would then never return."""
    while not over.wait(1):
        if _listens(path) and not over.wait(1):
            process.terminate()


def complaint(errors: int) -> str:
    text = read_scratch(errors)
    if "REMOTE HOST IDENTIFICATION HAS CHANGED" in text:
        return "ssh: its host key has changed. If you expect that, remove the old one with `ssh-keygen -R`"
    if "Host key verification failed" in text:
        return "ssh: Host key verification failed. Connect once with plain ssh to check and accept its key"
    causes = [line for line in text.splitlines() if line.startswith("ssh:") or "Permission denied" in line]
    return "ssh: " + (causes[0] if causes else last_line(errors) or "failed").removeprefix("ssh: ").strip()


def _listens(path: str) -> bool:
    with contextlib.closing(_socket.socket(_socket.AF_UNIX)) as probe:  # `socket` takes 2 ms to import.
        return probe.connect_ex(path) == 0


def can_prompt() -> bool:
    if os.environ.get("SSH_ASKPASS"):
        return True
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
    except OSError:
        return False
    return True
