"""Brings a folder to exactly a snapshot, touching only what differs.

A ledger beside it holds, for each path that was placed, its stamp and its manifest entry. The stamp is `CTIME.INODE`.
Whatever a job does to a file moves its change time, and moving its folder leaves another inode at its path, so one
`lstat` tells whether it is still right. Where a stamp differs, as those of version 0.1 do, the content decides.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import time

from farcast.runner.protocol import manifest as manifests
from farcast.runner.protocol.manifest import FOLDER, ITSELF, LINK
from farcast.runner.shared.files import read_file, remove_file, remove_tree, replace_file
from farcast.runner.storage import trees
from farcast.runner.storage.copying import copy_range
from farcast.runner.storage.faults import make_link
from farcast.runner.storage.root import Purged
from farcast.runner.storage.survey import folders_of, odd_folders, stamp_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable

    from farcast.runner.protocol.manifest import Manifest
    from farcast.runner.shared.blocks import Blocks
    from farcast.runner.shared.objects import Objects

_UNSURE = b"0"
"""This stands in place of a stamp when only the content can tell whether the file is right."""
_THEIRS = b"="
"""This precedes a stamp when the right file was already there. It is the user's, and is never touched."""
_PLACED = "user.farcast.placed"
"""Outside a workspace, this attribute of a file repeats its entry, since a purge may take the ledger."""
_OPENING, _WRITING = 4096, 16
"""Each file to read again counts this many bytes more, and all may come to this fraction of the ledger's size."""


class Syncer:
    def __init__(
        self,
        objects: Objects,
        target: str,
        ledger: str,
        check: Callable[[], None],
        *,
        own: bool,
        only: tuple[Blocks, Collection[bytes]] | None = None,
    ) -> None:
        """`own` says that the target is Farcast's own folder, where anything in the way may be removed.

        `only` is the ledger as it stands, and some paths. It is then given that part of the manifest, and leaves all
        other paths as they are.
        """
        self._objects = objects
        self._target = os.fsencode(target)
        self._ledger_path = ledger
        self._check = check
        self._own = own
        self._folders: set[bytes] = set()
        self.written: Collection[bytes] = ()
        """The paths that `place` has had to write."""
        self._only = only
        try:
            self._ledger = only[0].part(only[1]) if only else manifests.decode(read_file(ledger) or b"")
        except ValueError:
            self._ledger = {}
        self._saved = dict(self._ledger) if only else {}

    def place(self, manifest: Manifest, *, keep_theirs: bool = False) -> list[str]:
        """Returns the user's own files that stand in the way. Unless `keep_theirs`, nothing is written then."""
        before = dict(self._ledger)
        if self._own:
            self._mend_folders()
        for path in before.keys() - manifest.keys():
            self._remove(path)
        stale, in_the_way = self._survey(manifest)
        if in_the_way and not keep_theirs:
            return in_the_way
        self.written = stale.keys()
        self._ledger.update((path, _UNSURE + b" " + manifest[path]) for path in stale)
        if not stale.keys() <= before.keys() or (stale and not self._own):
            self._save()  # Killed halfway, the next job still knows which files are ours.
        self._objects.refresh()
        for count, (path, found) in enumerate(stale.items()):
            if not count % 1024:
                self._check()
            self._write(path, manifest[path], found)
        self._objects.close()
        if self._ledger != before and not self._is_cheaper_to_read_again():
            self._distrust_recent([path for path, noted in self._ledger.items() if before.get(path) != noted])
            self._save()
        return in_the_way

    def changed(self, manifest: Manifest) -> Manifest:
        """Returns the rows whose files are no longer as they were placed."""
        return {path: manifest[path] for path in self._survey(manifest)[0]}

    def adopt(self, manifest: Manifest) -> None:
        """Takes these files for right as they are now, until they or their entries change."""
        latest = 0
        for path, entry in manifest.items():
            with contextlib.suppress(OSError):
                latest = max(latest, (found := os.lstat(self._full(path))).st_ctime_ns)
                self._ledger[path] = b"%s %s" % (stamp_of(found), entry)
        trees.clock_after(self._ledger_path + ".clock", latest)
        self._save()

    def distrust(self, paths: Iterable[bytes]) -> None:
        for path in self._ledger.keys() & paths:
            self._ledger[path] = _UNSURE + b" " + self._ledger[path].partition(b" ")[2]
        self._save()

    def _mend_folders(self) -> None:
        for path, status in odd_folders(self._target, folders_of(self._ledger)):
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISDIR(status.st_mode):
                    trees.open_folder(os.fsdecode(path), status)
                else:
                    os.unlink(path)

    def _full(self, path: bytes) -> bytes:
        return self._target if path == ITSELF else self._target + b"/" + path

    def _survey(self, manifest: Manifest) -> tuple[dict[bytes, os.stat_result | None], list[str]]:
        stale: dict[bytes, os.stat_result | None] = {}
        in_the_way = []
        if not os.path.lexists(self._target) or (self._own and not os.listdir(self._target)):
            return dict.fromkeys(manifest), []
        ledger, prefix, lstat = self._ledger, self._target + b"/", os.lstat
        for path, entry in manifest.items():
            try:
                found = lstat(self._target if path == ITSELF else prefix + path)
            except (FileNotFoundError, NotADirectoryError):
                stale[path] = None
                continue
            except PermissionError:  # An earlier job has left a closed folder where this one has files.
                if not self._own:
                    raise
                self._ensure_folder(path.rpartition(b"/")[0])
                stale[path] = lstat(prefix + path) if os.path.lexists(prefix + path) else None
                continue
            current = b"%d.%d %s" % (found.st_ctime_ns, found.st_ino, entry)
            noted = ledger.get(path) or self._recovered(path)
            if noted == current or noted == _THEIRS + current:
                continue
            ours = self._own or not noted.startswith(_THEIRS)
            if self._matches(path, entry, found, mode_matters=ours):
                ledger[path] = current if ours else _THEIRS + current
            elif self._own or self._untouched(path, found):
                stale[path] = found
            else:
                in_the_way.append(os.fsdecode(self._full(path)))
        return stale, in_the_way

    def _recovered(self, path: bytes) -> bytes:
        """Returns what a lost ledger had for this path."""
        if self._own or sys.platform != "linux":
            return _THEIRS
        with contextlib.suppress(OSError):
            self._ledger[path] = _UNSURE + b" " + os.getxattr(self._full(path), _PLACED, follow_symlinks=False)
        return self._ledger.get(path, _THEIRS)

    def _untouched(self, path: bytes, found: os.stat_result) -> bool:
        """Whether this is still the file that Farcast put there."""
        stamp, _, entry = self._ledger.get(path, _THEIRS).partition(b" ")
        if stamp.startswith(_THEIRS) or stat.S_ISDIR(found.st_mode):
            return False
        return stamp == stamp_of(found) or self._matches(path, entry, found, mode_matters=False)

    def _matches(self, path: bytes, entry: bytes, found: os.stat_result, *, mode_matters: bool) -> bool:
        mode, digest, size = entry.split()
        if mode == FOLDER:
            return stat.S_ISDIR(found.st_mode)
        if mode == LINK:
            return stat.S_ISLNK(found.st_mode) and manifests.digest_of(os.readlink(self._full(path))) == digest.decode()
        if not mode_matters and os.path.isfile(self._full(path)):
            found = os.stat(self._full(path))  # The user's dotfiles are often links.
        if not stat.S_ISREG(found.st_mode) or found.st_size != int(size):
            return False
        if mode_matters and (found.st_mode & 0o700 != int(mode, 8) & 0o700 or found.st_mode & 0o044 & ~int(mode, 8)):
            return False
        with open(self._full(path), "rb", buffering=0) as file:
            return manifests.digest_of_file(file.fileno(), found.st_size) == digest.decode()

    def _remove(self, path: bytes) -> None:
        full = self._full(path)
        with contextlib.suppress(OSError):
            found = os.lstat(full)
            if self._reached_directly(path) and (self._own or self._untouched(path, found)):
                (os.rmdir if stat.S_ISDIR(found.st_mode) else os.unlink)(full)
                self._prune(os.path.dirname(path))
        del self._ledger[path]

    def _reached_directly(self, path: bytes) -> bool:
        """False if a folder on the way has become a link, through which we would delete someone else's file."""
        while path := os.path.dirname(path):
            if os.path.islink(self._full(path)):
                return False
        return True

    def _prune(self, folder: bytes) -> None:
        while folder:
            # Left behind, a package's byte code would keep its folder importable.
            if self._own and os.listdir(self._full(folder)) == [b"__pycache__"]:
                remove_tree(self._full(folder) + b"/__pycache__")
            os.rmdir(self._full(folder))
            folder = os.path.dirname(folder)

    def _ensure_folder(self, folder: bytes) -> None:
        if folder in self._folders:
            return
        full = self._full(folder or ITSELF)
        if folder and self._own:
            self._ensure_folder(folder.rpartition(b"/")[0])
            try:
                os.mkdir(full)
            except FileExistsError:
                if stat.S_ISDIR((found := os.lstat(full)).st_mode):
                    trees.open_folder(os.fsdecode(full), found)
                else:
                    os.unlink(full)
                    os.mkdir(full)
        else:
            os.makedirs(full, exist_ok=True)
        self._folders.add(folder)

    def _write(self, path: bytes, entry: bytes, old: os.stat_result | None) -> None:
        mode, digest, size = entry.split()
        full = self._full(path)
        if mode == FOLDER:
            self._ensure_folder(b"" if path == ITSELF else path)
            return
        if path == ITSELF:
            os.makedirs(os.path.dirname(full), exist_ok=True)
        else:
            self._ensure_folder(path.rpartition(b"/")[0])
        source = self._objects.open(digest.decode()) if size != b"0" else None
        if source is None and size != b"0":
            raise Purged(f"the content of {os.fsdecode(path)} is gone from the node")
        if old is not None:
            remove_tree(full)
        if mode == LINK and source:
            make_link(os.pread(source[0], int(size), source[1]), full)
            stamp = stamp_of(os.lstat(full))
        else:
            stamp = self._write_file(full, entry, source, old)
        self._ledger[path] = stamp + b" " + entry

    def _write_file(
        self, full: bytes, entry: bytes, source: tuple[int, int] | None, old: os.stat_result | None
    ) -> bytes:
        mode, size = int(entry.split()[0], 8), int(entry.split()[2])
        descriptor = os.open(full, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            if source:
                copy_range(source[0], source[1], size, descriptor, self._check)
            if not self._own and sys.platform == "linux":
                with contextlib.suppress(OSError):
                    os.setxattr(descriptor, _PLACED, entry)
            # Python trusts cached byte code when the size and the modification time in whole seconds are unchanged.
            if old is not None and old.st_size == size and int(old.st_mtime) >= int(time.time()) - 1:
                os.utime(descriptor, (time.time(), max(time.time(), int(old.st_mtime) + 1)))
            return stamp_of(os.fstat(descriptor))
        except BaseException:
            remove_file(full)
            raise
        finally:
            os.close(descriptor)

    def _distrust_recent(self, paths: Iterable[bytes]) -> None:
        """A file changed within the current tick of the file system's clock could change again unnoticed."""
        now = trees.clock_after(self._ledger_path + ".clock", 0)
        for path in paths:
            stamp, _, entry = self._ledger[path].partition(b" ")
            if int(stamp.lstrip(_THEIRS).partition(b".")[0]) >= now:
                self._ledger[path] = (_THEIRS if stamp.startswith(_THEIRS) else b"") + _UNSURE + b" " + entry

    def _is_cheaper_to_read_again(self) -> bool:
        """A row that is not saved keeps a stamp that no longer holds, so the next job reads that file once more."""
        if self._only is None or self._ledger.keys() != self._saved.keys():
            return False
        unsaved = (noted for path, noted in self._ledger.items() if noted != self._saved[path])
        return sum(manifests.size_of(noted) + _OPENING for noted in unsaved) * _WRITING < self._only[0].size

    def _save(self) -> None:
        if self._only is None:
            replace_file(self._ledger_path, manifests.encode(self._ledger))
        else:
            whole, paths = self._only
            changes = {path: self._ledger.get(path, manifests.REMOVED) for path in paths}
            replace_file(self._ledger_path, *whole.patched(changes))
            self._saved = dict(self._ledger)
