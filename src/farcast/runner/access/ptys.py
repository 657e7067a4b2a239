"""Pseudo-terminals."""

from __future__ import annotations

import fcntl
import os
import struct
import termios

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

_UTF8_INPUT = 0o40000
"""IUTF8, with which erasing takes back a whole letter. Python has no name for it before 3.13."""


def open_pty(size: Sequence[int]) -> tuple[int, int]:
    """Returns the master and the slave."""
    master, slave = os.openpty()
    settings = termios.tcgetattr(slave)
    settings[0] |= _UTF8_INPUT
    termios.tcsetattr(slave, termios.TCSANOW, settings)
    resize(master, size)
    return master, slave


def resize(master: int, size: Sequence[int]) -> None:
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", size[0], size[1], 0, 0))
