"""This process's standard input and terminal, while they belong to something on a node."""

import contextlib
import os
import re
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable
from typing import Any

from farcast.model.errors import Detached
from farcast.model.submission import Window
from farcast.runner.protocol.wire import write_all

_READ = 2**18
_RESIZE_EVERY = 0.1
_MODE = re.compile(rb"\x1b\[\?([0-9;]+)([hl])")
_USUAL = {b"25": b"h", b"7": b"h"} | dict.fromkeys(b"1 47 1000 1002 1003 1004 1006 1047 1049 2004".split(), b"l")
"""The modes that programs switch, such as the cursor, the mouse and the second screen, as a shell expects them."""


def window() -> Window | None:
    """Returns None unless standard input is a terminal."""
    if not os.isatty(0):
        return None
    columns, rows = os.get_terminal_size(0)
    return Window(os.environ.get("TERM") or "xterm", (rows or 24, columns or 80))


class Keyboard:
    """Reads in a thread from `start` on. Leaving the `with` block restores the terminal, also after a signal."""

    def __init__(self, *, raw: bool) -> None:
        self.is_raw = raw and os.isatty(0)
        self._before: list[Any] | None = None
        self._handlers: dict[int, Any] = {}
        self._modes: dict[bytes, bytes] = {}
        self._is_mid_line = False
        self._stop, self._stopping = os.pipe()
        self._reader: threading.Thread | None = None

    def __enter__(self) -> "Keyboard":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                if signal.getsignal(number) == signal.SIG_DFL:
                    self._handlers[number] = signal.signal(number, _detach)
        return self

    def __exit__(self, *_: object) -> None:
        for number in self._handlers:
            signal.signal(number, signal.SIG_IGN)
        os.close(self._stopping)
        if self._before:
            with contextlib.suppress(OSError, termios.error):  # The terminal may be gone.
                termios.tcsetattr(0, termios.TCSANOW, self._before)
                changed = (mode for mode, state in self._modes.items() if _USUAL.get(mode, state) != state)
                write_all(1, *(b"\x1b[?" + mode + _USUAL[mode] for mode in changed), b"\n" * self._is_mid_line)
        if self._reader is None:
            os.close(self._stop)
        elif self.is_raw:
            self._reader.join(1)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def start(self, take: Callable[[bytes], object], resize: Callable[[tuple[int, int]], object]) -> None:
        """`take` gets what is read, and nothing at its end."""
        if self.is_raw:
            self._before = termios.tcgetattr(0)
            tty.setraw(0, termios.TCSANOW)  # The default would drop what was typed ahead.
        self._reader = threading.Thread(target=self._read, args=(take, resize), daemon=True)
        self._reader.start()

    def show(self, data: bytes) -> None:
        for found in _MODE.finditer(data):
            self._modes.update(dict.fromkeys(found[1].split(b";"), found[2]))
        self._is_mid_line = not data.endswith(b"\n") if data else self._is_mid_line
        write_all(1, data)

    def detach(self) -> None:
        """From another thread: raises Detached in the main one, if that has entered the block."""
        if signal.SIGUSR1 in self._handlers and signal.getsignal(signal.SIGUSR1) is _detach:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def _read(self, take: Callable[[bytes], object], resize: Callable[[tuple[int, int]], object]) -> None:
        size, data = None, b"start"
        with open(self._stop, "rb"), contextlib.suppress(OSError):
            while data and self._stop not in (ready := select.select([0, self._stop], [], [], _RESIZE_EVERY)[0]):
                if self.is_raw and (now := window()) and now.size != size:
                    resize(size := now.size)
                if ready:
                    take(data := os.read(0, _READ))


def _detach(*_: object) -> None:
    raise Detached
