"""A folder on the client that receives outputs. Files appear whole, and nothing of the user's is destroyed."""

import contextlib
import errno
import os
import re
import shutil
import stat
import unicodedata
from collections.abc import Callable

from farcast.data.merging import OutputFile
from farcast.model.delivered import Delivered
from farcast.runner.protocol.manifest import digest_of, digest_of_file
from farcast.runner.shared.files import remove_tree

_BAD_NAME = (errno.EINVAL, errno.EILSEQ, errno.ENAMETOOLONG, errno.ENOENT)
"""What file systems answer for a name that they cannot hold."""
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
_LONGEST_NAME = 120
"""Bytes. Encrypted home folders take 143."""


class Destination:
    def __init__(self, path: str, job: str, shelter: Callable[[], str], expendable: Callable[[str], bool]) -> None:
        """What stands in the way is moved under the folder that `shelter` makes, unless its name is `expendable`."""
        self.path = path
        self.sheltered: list[str] = []
        self.renamed: dict[str, str] = {}
        """The names that this file system cannot hold, each with the name that was used."""
        self.unlinked: list[str] = []
        """The links that this file system cannot hold."""
        self._staging = os.path.join(path, f".farcast-{job}")
        self._shelter = shelter
        self._expendable = expendable
        self._was_empty = not os.path.isdir(path) or not os.listdir(path)
        self._staged: dict[OutputFile, str] = {}
        self._folders = {""}
        self._taken: dict[str, str] = {}
        """The names that this delivery has filled, by their form without case."""
        self.resuming = os.path.isdir(self._staging)

    def has(self, file: OutputFile, name: str, known: Delivered | None) -> bool:
        """Whether this very file is there already. Its content is read unless `known` vouches for it."""
        found = None if self._was_empty or self._lies_behind_a_link(name) else self.examine(name)
        if found is None or not self._is(file, name, found, known):
            return False
        self._taken[_folded(name)] = name
        return True

    def examine(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(f"{self.path}/{name}")
        except OSError as error:
            if error.errno not in (errno.ENOTDIR, *_BAD_NAME):
                raise
        return None

    def is_as_delivered(self, name: str, known: Delivered) -> bool:
        """Whether the user has left a delivered file alone."""
        found = self.examine(name)
        if found is None or self._lies_behind_a_link(name):
            return False
        if stat.S_ISDIR(found.st_mode):
            return known.size < 0
        if (found.st_size, found.st_mtime_ns) != known[:2]:
            return False
        return known.digest is None or found.st_ctime_ns == known.ctime or self.digest(name) == known.digest

    def digest(self, name: str) -> str | None:
        """Returns None for a link, and an empty text for a file that cannot be read."""
        if os.path.islink(path := f"{self.path}/{name}"):
            return None
        with contextlib.suppress(PermissionError), open(path, "rb", buffering=0) as file:
            return digest_of_file(file.fileno(), os.fstat(file.fileno()).st_size)
        return ""

    def begin(self) -> None:
        ignored_folder(self._staging)

    def staged(self, file: OutputFile) -> str:
        if file not in self._staged:
            key = f"{file.source} {file.number} {file.name} {file.digest or 'live'}"
            self._staged[file] = f"{self._staging}/{digest_of(os.fsencode(key))}"
        return self._staged[file]

    def install(self, staged: str, file: OutputFile, name: str) -> str:
        """Moves a staged file into place, and returns its name there. Links come last, so that none is followed."""
        try:
            placed = self._install(staged, file, self._unlike_others(name))
        except OSError as error:
            if error.errno not in _BAD_NAME:
                raise
            placed = self._install(staged, file, self._unlike_others("/".join(map(_portable, name.split("/")))))
        if placed != name:
            self.renamed[name] = placed
        self._taken[_folded(placed)] = placed
        return placed

    def extend(self, staged: str, name: str) -> bool:
        """Appends to a log what its longer copy has more, since a program that follows it keeps it open."""
        with open(staged, "rb") as longer, open(f"{self.path}/{name}", "r+b") as log:
            while data := log.read(2**20):
                if longer.read(len(data)) != data:
                    return False
            shutil.copyfileobj(longer, log)
        shutil.copystat(staged, f"{self.path}/{name}")
        self._taken[_folded(name)] = name
        return True

    def retire(self, name: str) -> None:
        """Takes away a file that an earlier delivery has put there, and the folders that this leaves empty."""
        if (found := self.examine(name)) is None or self._is_filled_as_another(name):
            return
        if stat.S_ISDIR(found.st_mode):
            name += "/"
        else:
            self._clear(name, found)
        with contextlib.suppress(OSError):
            while (name := name.rpartition("/")[0]) and _folded(name) not in self._taken:
                os.rmdir(f"{self.path}/{name}")
                self._folders.discard(name)

    def flush(self, names: list[str]) -> None:
        """Syncs these files, and the folders that lead to them, so that they survive a power failure."""
        folders = {*self._folders, "..", "../.."}
        for name in [*names, *folders]:
            with contextlib.suppress(PermissionError):
                descriptor = os.open(os.path.join(self.path, name), os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                except OSError as error:
                    if error.errno != errno.EINVAL:  # Some file systems cannot, for a folder.
                        raise
                finally:
                    os.close(descriptor)

    def finish(self) -> None:
        remove_tree(self._staging)

    def _is(self, file: OutputFile, name: str, found: os.stat_result, known: Delivered | None) -> bool:
        if file.is_folder:
            return stat.S_ISDIR(found.st_mode)
        if file.link is not None:
            return stat.S_ISLNK(found.st_mode) and os.readlink(f"{self.path}/{name}") == file.link
        if not stat.S_ISREG(found.st_mode) or found.st_size != file.size:
            return False
        if file.digest is None:
            return known is not None and known.live and found.st_mtime_ns == file.mtime
        is_vouched = known is not None and (known.ctime, known.mtime) == (found.st_ctime_ns, found.st_mtime_ns)
        return file.digest == (known.digest if known and is_vouched else self.digest(name))

    def _lies_behind_a_link(self, name: str) -> bool:
        folder = name.rpartition("/")[0]
        return folder not in self._folders and os.path.realpath(path := f"{self.path}/{folder}") != path

    def _is_filled_as_another(self, name: str) -> bool:
        """On a file system that ignores case, two names may be one file. Only one of them is then listed."""
        other = self._taken.get(_folded(name), name)
        return other != name and self.examine(name) is not None and not all(map(self._is_listed, (name, other)))

    def _is_listed(self, name: str) -> bool:
        folder, _, own = name.rpartition("/")
        return own in os.listdir(f"{self.path}/{folder}") and (not folder or self._is_listed(folder))

    def _unlike_others(self, name: str) -> str:
        return _with_mark(name, name) if self._is_filled_as_another(name) else name

    def _install(self, staged: str, file: OutputFile, name: str) -> str:
        self._ensure_folder(name if file.is_folder else name.rpartition("/")[0])
        if file.is_folder:
            return name
        target = f"{self.path}/{name}"
        if file.link is not None:
            self._make_link(file.link, staged, name)
        # Another job or the user may have put it there during the fetch.
        found = self.examine(name) if os.access(target, os.F_OK, follow_symlinks=False) else None
        if found and not (file.digest and self._is(file, name, found, None)):
            self._clear(name, found)
        os.replace(staged, target)
        return name

    def _make_link(self, text: str, staged: str, name: str) -> None:
        remove_tree(staged)
        try:
            os.symlink(text, staged)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            self.unlinked.append(name)
            source = os.path.normpath(os.path.join(self.path, os.path.dirname(name), text))
            is_inside = source.startswith(self.path + "/") and not f"{self.path}/{name}".startswith(source + "/")
            if is_inside and os.path.isdir(source):
                shutil.copytree(source, staged, copy_function=shutil.copyfile)
            elif is_inside and os.path.isfile(source):
                shutil.copyfile(source, staged)
            else:
                with open(staged, "wb") as stand_in:
                    stand_in.write(os.fsencode(text))

    def _ensure_folder(self, folder: str) -> None:
        """Makes the folder without following a link, since an earlier job may have delivered a link to anywhere."""
        if folder in self._folders:
            return
        self._ensure_folder(folder.rpartition("/")[0])
        found = self.examine(folder)
        if found and not stat.S_ISDIR(found.st_mode):
            self._clear(folder, found)
        os.makedirs(f"{self.path}/{folder}", exist_ok=True)
        self._folders.add(folder)

    def _clear(self, name: str, found: os.stat_result) -> None:
        if not stat.S_ISDIR(found.st_mode) and self._expendable(name):
            os.unlink(f"{self.path}/{name}")
            return
        shelter = self._shelter()
        target = os.path.join(
            shelter, "" if os.path.dirname(shelter) == self.path else os.path.basename(self.path), name
        )
        while os.path.lexists(target):
            target += "~"
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.move(f"{self.path}/{name}", target)
        self.sheltered.append(name)


def ignored_folder(path: str) -> str:
    """Makes a folder that git, and so the next snapshot, does not see."""
    os.makedirs(path, exist_ok=True)
    if not os.path.exists(os.path.join(path, ".gitignore")):
        with open(os.path.join(path, ".gitignore"), "w") as rules:
            rules.write("*\n")
    return path


def _folded(name: str) -> str:
    """macOS also takes the two ways to write an accent for one."""
    return unicodedata.normalize("NFC", name).casefold()


def _portable(name: str) -> str:
    """Returns a name that FAT, NTFS and APFS all take."""
    odd = r'[^ -~]|[<>:"\\|?*]|[. ]$'
    plain = re.sub(odd, lambda found: "".join(f"%{byte:02X}" for byte in os.fsencode(found[0])), name)
    stem, ending = os.path.splitext(plain)
    return plain if len(plain) <= _LONGEST_NAME else _with_mark(stem[: _LONGEST_NAME - 20] + ending[:10], name)


def _with_mark(name: str, original: str) -> str:
    stem, ending = os.path.splitext(name)
    return f"{stem}~{digest_of(os.fsencode(original))[:8]}{ending}"
