"""Turns the outputs that lie in a job's folder into entries of its manifest."""

from __future__ import annotations

import contextlib
import operator
import os
import stat

from farcast.runner.protocol import manifest
from farcast.runner.protocol.manifest import EMPTY_FOLDER
from farcast.runner.shared.files import list_folder
from farcast.runner.storage import baseline, trees
from farcast.runner.storage.root import IN_PLACE, read_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from farcast.runner.storage.outputs import Part
    from farcast.runner.storage.root import JobFolder

_SMALL = 2**18
_THREADS = 8


def describe_all(folder: JobFolder) -> Part:
    """Describes a folder that has no manifest."""
    digester = Digester(folder, lambda: None)
    for number in map(int, list_folder(folder.file("outputs"))):
        digester.add_tree(number, "", lambda name: True)
    digester.add_in_place(read_json(folder.file(IN_PLACE)) or ())
    return digester.part


class Digester:
    def __init__(self, folder: JobFolder, check: Callable[[], None]) -> None:
        self.part: Part = {"files": [], "unreadable": [], "omitted": []}
        self._folder = folder
        self._check = check
        self._spec = folder.spec()
        self._linked: dict[int, tuple[int, list[str]]] = {}
        """By inode, how many hard links a file has, and which of them are here."""

    def add_tree(self, number: int, trial: str, keep: Callable[[str], bool], *, skips_trials: bool = False) -> None:
        """`keep` takes the names under the trial's folder."""
        top = os.path.normpath(self._folder.file("outputs", str(number), trial))
        prefix = f"{trial}/" if trial else ""
        pending = [""] if os.path.isdir(top) else []
        while pending:
            folder = pending.pop()
            try:
                trees.open_folder(path := f"{top}/{folder}", status := os.stat(path))
                with _opened(path) as descriptor, os.scandir(descriptor) as scan:
                    entries = sorted(scan, key=operator.attrgetter("name"))
                    for entry in entries:
                        name = folder + entry.name
                        if entry.name == trees.PARTIAL:
                            continue
                        if entry.is_file(follow_symlinks=False):
                            if keep(name):
                                self._add_file(number, prefix + name, path, entry.name, descriptor)
                        elif entry.is_dir(follow_symlinks=False):
                            if not (skips_trials and name.isdigit()):
                                pending.append(name + "/")
                        elif keep(name):
                            self._add_other(number, prefix + name, path + entry.name, top)
            except OSError as error:
                self.fail(number, prefix + folder, error)
                continue
            if folder and not entries and keep(name := folder[:-1]):
                self.part["files"].append((number, prefix + name, 0o755, 0, status.st_mtime_ns, None, EMPTY_FOLDER))

    def add_in_place(self, files: Iterable[tuple[int, str, str]]) -> None:
        linked = dict(self._linked)
        for number, name, path in files:
            if os.path.islink(path):
                self._add_other(number, name, path, "/")
            else:
                self._add_file(number, name, "", path, None)
        self._linked = linked

    def break_hard_links(self) -> bool:
        """Copies the files that also have a name elsewhere, through which they could change. False if it could not."""
        try:
            for count, (first, *others) in self._linked.values():
                if count > 1 + len(others):
                    trees.copy_file(first, first, self._check)
                    for other in others:
                        trees.copy_file(first, other, self._check)
        except OSError:
            return False
        return True

    def fail(self, number: int, name: str, error: OSError) -> None:
        self.part["unreadable"].append(f"{baseline.shown(self._spec, number, name)} ({error.strerror})")

    def omit(self, number: int, name: str, mode: int) -> None:
        kind = "a socket" if stat.S_ISSOCK(mode) else "a named pipe" if stat.S_ISFIFO(mode) else "a device"
        self.part["omitted"].append(f"{baseline.shown(self._spec, number, name)} is {kind}, and was left out")

    def _add_other(self, number: int, name: str, path: str, top: str) -> None:
        status = os.lstat(path)
        if not stat.S_ISLNK(status.st_mode):
            self.omit(number, name, status.st_mode)
            return
        text = os.readlink(path)
        self.part["files"].append((number, name, 0o777, 0, status.st_mtime_ns, text, None))
        if not (os.path.exists(path) and trees.within(os.path.realpath(path), top)):
            where = f"{baseline.shown(self._spec, number, name)} is a link to {text!r}"
            self.part["omitted"].append(f"{where}, and arrives without what it points to")

    def _add_file(self, number: int, name: str, folder: str, file: str, opened: int | None) -> None:
        """The file's path is `folder` and `file` joined. `opened` is that folder, which saves looking it up."""
        try:
            descriptor = trees.open_file(file, opened)
            try:
                status = os.fstat(descriptor)
                size, mode = status.st_size, status.st_mode & 0o777
                is_read = size <= _SMALL and len(data := os.read(descriptor, size)) == size
                digest = manifest.digest_of(data) if is_read else self._digest(descriptor, size)
            finally:
                os.close(descriptor)
        except OSError as error:
            self.fail(number, name, error)
            return
        if status.st_nlink > 1:
            self._linked.setdefault(status.st_ino, (status.st_nlink, []))[1].append(folder + file)
        if not mode & 0o400:  # rclone has to be able to read it too.
            with contextlib.suppress(OSError):
                os.chmod(folder + file, mode | 0o400)
        self.part["files"].append((number, name, mode, size, status.st_mtime_ns, None, digest))

    def _digest(self, descriptor: int, size: int) -> str:
        self._check()
        if size <= manifest.PIECE:
            return manifest.digest_of_file(descriptor, size)
        from concurrent.futures import ThreadPoolExecutor

        def spread(piece: Callable[[int], bytes], starts: Iterable[int]) -> Iterable[bytes]:
            for digest in pool.map(piece, starts):
                self._check()
                yield digest

        with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
            return manifest.digest_of_file(descriptor, size, spread)


@contextlib.contextmanager
def _opened(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
