"""Copies the folder of an ended job to another place, as a tar stream: what says how it ended, and its outputs."""

from __future__ import annotations

import os
import tarfile
from types import SimpleNamespace

from farcast.runner.protocol.trials import RECORDS
from farcast.runner.protocol.wire import CHUNK
from farcast.runner.shared.entries import MTIME, NAME, NUMBER, TARGET
from farcast.runner.shared.files import private_folder, remove_tree, temporary_name
from farcast.runner.storage import outputs
from farcast.runner.storage.root import VERSIONS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from farcast.runner.storage.root import JobFolder

_FACTS = ("spec.json", RECORDS, VERSIONS, outputs.UPLOADED)
_LOG = ("journal", "usage.jsonl")
_LAST = "events.jsonl"
"""A stream that lacks this file has been cut short."""


def write(folder: JobFolder, send: Callable[[bytes], object], *, with_outputs: bool, with_log: bool = False) -> None:
    """Links and empty folders need no entry, since the manifest says all about them."""
    names = [*_FACTS, outputs.MANIFEST] if with_outputs else list(_FACTS)
    if with_log:
        names += _LOG
    files = [(folder.file(name), name, None) for name in names]
    contents = [
        (path, f"outputs/{entry[NUMBER]}/{entry[NAME]}", entry[MTIME])
        for path, entry in (outputs.listing(folder) if with_outputs else ())
        if entry[TARGET] is None
    ]
    stream: Any = SimpleNamespace(write=send)
    with tarfile.open(fileobj=stream, mode="w|", bufsize=CHUNK) as archive:
        archive.copybufsize = CHUNK  # type: ignore[attr-defined]
        for path, name, sealed_at in (*files, *contents, (folder.file(_LAST), _LAST, None)):
            if os.path.exists(path):
                with open(path, "rb") as file:
                    member, status = tarfile.TarInfo(name), os.fstat(file.fileno())
                    if sealed_at in (None, status.st_mtime_ns):  # One that has been changed counts as lost.
                        member.size = status.st_size
                        archive.addfile(member, file)


def read(folder: JobFolder, receive: Callable[[int], bytes]) -> None:
    """The folder appears whole or not at all, in place of any earlier copy. Raises OSError if the stream is damaged.

    `receive` returns the next bytes that have arrived.
    """
    stream: Any = SimpleNamespace(read=receive)
    unfinished = folder.root.job(os.path.basename(temporary_name(folder.path)))
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=CHUNK) as archive:
            for member in archive:
                if (content := archive.extractfile(member)) is None or {"", ".."} & {*member.name.split("/")}:
                    raise tarfile.ReadError(f"it has an entry named {member.name}")
                private_folder(os.path.dirname(path := unfinished.file(member.name)))
                with open(path, "wb") as file:
                    while data := content.read(CHUNK):
                        file.write(data)
                    file.flush()
                    os.fsync(file.fileno())  # The original may be deleted next.
        if unfinished.ending() is None:
            raise tarfile.ReadError("it was cut short")
        for path, entry in outputs.listing(unfinished) if unfinished.has(outputs.MANIFEST) else ():
            if entry[TARGET] is None:
                os.utime(path, ns=(entry[MTIME], entry[MTIME]))
        remove_tree(folder.path)
        os.rename(unfinished.path, folder.path)
    except tarfile.TarError as error:
        raise OSError(f"the copy of {folder.name} is damaged: {error}") from None
    finally:
        remove_tree(unfinished.path)
