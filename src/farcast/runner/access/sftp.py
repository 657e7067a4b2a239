"""A server of version 3 of SFTP on standard input and output, which `scp` needs and most images lack.

It runs by itself with whatever Python the job has, and so imports nothing of the runner.
"""

from __future__ import annotations

import errno
import itertools
import os
import stat
import struct
import sys
import time

_INIT, _VERSION, _STATUS, _HANDLE, _DATA, _NAME, _ATTRIBUTES = 1, 2, 101, 102, 103, 104, 105
_OK, _END, _NO_SUCH_FILE, _DENIED, _FAILURE, _UNSUPPORTED = 0, 1, 2, 3, 4, 8
_CODES = {errno.ENOENT: _NO_SUCH_FILE, errno.ENOTDIR: _NO_SUCH_FILE, errno.EACCES: _DENIED, errno.EPERM: _DENIED}
_HAS_SIZE, _HAS_OWNER, _HAS_MODE, _HAS_TIMES = 1, 2, 4, 8
_OPEN_FLAGS = {4: os.O_APPEND, 8: os.O_CREAT, 16: os.O_TRUNC, 32: os.O_EXCL}
_REQUESTS = (
    *("open", "close", "read", "write", "lstat", "fstat", "setstat", "fsetstat", "opendir", "readdir", "remove"),
    *("mkdir", "rmdir", "realpath", "stat", "rename", "readlink", "symlink"),
)
"""By their numbers, which start at 3."""
_NAMES_AT_ONCE, _LARGEST_READ = 100, 2**17


class _Request:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def number(self, size: int = 4) -> int:
        self._at += size
        return int.from_bytes(self._data[self._at - size : self._at], "big")

    def text(self) -> bytes:
        size = self.number()
        self._at += size
        return self._data[self._at - size : self._at]

    def mode(self, default: int) -> int:
        flags = self.number()
        self._at += sum(8 for skipped in (_HAS_SIZE, _HAS_OWNER) if flags & skipped)
        return self.number() & 0o7777 if flags & _HAS_MODE else default

    def apply_to(self, file: int | bytes) -> None:
        flags = self.number()
        if flags & _HAS_SIZE:
            os.truncate(file, self.number(8))
        if flags & _HAS_OWNER:
            os.chown(file, self.number(), self.number())
        if flags & _HAS_MODE:
            os.chmod(file, self.number() & 0o7777)
        if flags & _HAS_TIMES:
            os.utime(file, (self.number(), self.number()))


class _Server:
    """Each method answers the request of its name with a type and a body, or with None for success."""

    def __init__(self) -> None:
        self._files: dict[bytes, int] = {}
        self._folders: dict[bytes, tuple[bytes, list[bytes]]] = {}
        self._handles = (b"%d" % number for number in itertools.count())

    def open(self, request: _Request) -> tuple[int, bytes]:
        path, wanted = request.text(), request.number()
        flags = (os.O_RDONLY, os.O_RDONLY, os.O_WRONLY, os.O_RDWR)[wanted & 3]
        flags |= sum(flag for bit, flag in _OPEN_FLAGS.items() if wanted & bit)
        handle = next(self._handles)
        self._files[handle] = os.open(path, flags, request.mode(0o666))
        return _HANDLE, _text(handle)

    def close(self, request: _Request) -> None:
        if self._folders.pop(handle := request.text(), None) is None:
            os.close(self._files.pop(handle))

    def read(self, request: _Request) -> tuple[int, bytes]:
        file, offset = self._files[request.text()], request.number(8)
        data = os.pread(file, min(request.number(), _LARGEST_READ), offset)
        return (_DATA, _text(data)) if data else _status(_END)

    def write(self, request: _Request) -> None:
        file, offset, data = self._files[request.text()], request.number(8), request.text()
        while data:
            written = os.pwrite(file, data, offset)
            data, offset = data[written:], offset + written

    def lstat(self, request: _Request) -> tuple[int, bytes]:
        return _ATTRIBUTES, _attributes(os.lstat(request.text() or b"."))

    def fstat(self, request: _Request) -> tuple[int, bytes]:
        return _ATTRIBUTES, _attributes(os.fstat(self._files[request.text()]))

    def stat(self, request: _Request) -> tuple[int, bytes]:
        return _ATTRIBUTES, _attributes(os.stat(request.text() or b"."))

    def setstat(self, request: _Request) -> None:
        request.apply_to(request.text())

    def fsetstat(self, request: _Request) -> None:
        request.apply_to(self._files[request.text()])

    def opendir(self, request: _Request) -> tuple[int, bytes]:
        path = request.text() or b"."
        handle = next(self._handles)
        self._folders[handle] = (path, os.listdir(path))
        return _HANDLE, _text(handle)

    def readdir(self, request: _Request) -> tuple[int, bytes]:
        path, names = self._folders[request.text()]
        found: list[bytes] = []
        while names and len(found) < _NAMES_AT_ONCE:
            name = names.pop()
            try:
                status = os.lstat(os.path.join(path, name))
            except FileNotFoundError:
                continue
            when = time.strftime("%b %e %H:%M", time.localtime(status.st_mtime))
            line = f"{stat.filemode(status.st_mode)} 1 {status.st_uid} {status.st_gid} {status.st_size:10} {when} "
            found.append(_text(name) + _text(line.encode() + name) + _attributes(status))
        return (_NAME, struct.pack("!I", len(found)) + b"".join(found)) if found else _status(_END)

    def remove(self, request: _Request) -> None:
        os.unlink(request.text())

    def mkdir(self, request: _Request) -> None:
        os.mkdir(request.text(), request.mode(0o777))

    def rmdir(self, request: _Request) -> None:
        os.rmdir(request.text())

    def realpath(self, request: _Request) -> tuple[int, bytes]:
        return _one_name(os.path.realpath(request.text()))

    def rename(self, request: _Request) -> None:
        os.rename(request.text(), request.text())

    def readlink(self, request: _Request) -> tuple[int, bytes]:
        return _one_name(os.readlink(request.text()))

    def symlink(self, request: _Request) -> None:
        os.symlink(request.text(), request.text())  # OpenSSH sends the target first, and the other clients follow it.


def _text(data: bytes) -> bytes:
    return struct.pack("!I", len(data)) + data


def _status(code: int, message: str = "") -> tuple[int, bytes]:
    return _STATUS, struct.pack("!I", code) + _text(message.encode()) + _text(b"")


def _one_name(path: bytes) -> tuple[int, bytes]:
    return _NAME, struct.pack("!I", 1) + _text(path) * 2 + bytes(4)


def _attributes(status: os.stat_result) -> bytes:
    times = (int(moment) % 2**32 for moment in (status.st_atime, status.st_mtime))
    flags = _HAS_SIZE | _HAS_OWNER | _HAS_MODE | _HAS_TIMES
    return struct.pack("!IQ5I", flags, status.st_size, status.st_uid, status.st_gid, status.st_mode, *times)


def _answer(server: _Server, kind: int, request: _Request) -> tuple[int, bytes]:
    if not 0 <= kind - 3 < len(_REQUESTS):
        return _status(_UNSUPPORTED)
    try:
        return getattr(server, _REQUESTS[kind - 3])(request) or _status(_OK)
    except OSError as error:
        return _status(_CODES.get(error.errno or 0, _FAILURE), error.strerror or "")
    except (KeyError, ValueError):
        return _status(_FAILURE)


def main() -> None:
    server, incoming, outgoing = _Server(), sys.stdin.buffer, sys.stdout.buffer
    while size := int.from_bytes(incoming.read(4), "big"):
        request = _Request(incoming.read(size))
        kind, number = request.number(1), request.number()
        if kind == _INIT:  # Its number is the protocol's version, and not a request's id.
            kind, body, number = _VERSION, b"", 3
        else:
            kind, body = _answer(server, kind, request)
        outgoing.write(struct.pack("!IBI", len(body) + 5, kind, number) + body)
        outgoing.flush()


if __name__ == "__main__":
    main()
