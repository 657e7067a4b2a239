"""A folder on the client that receives outputs. Files appear whole, and nothing of the user's is destroyed."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable

from farcast.data.merging import OutputFile
from farcast.runner.protocol.manifest import digest_of
from farcast.runner.shared.files import remove_tree


class Destination:
    def __init__(self, path: str, job: str, shelter: Callable[[], str], expendable: Callable[[str], bool]) -> None:
        """What stands in the way is moved under the folder that `shelter` makes, unless its name is `expendable`."""
        self.path = path
        self.sheltered: list[str] = []
        self._staging = os.path.join(path, f".farcast-{job}")
        self._shelter = shelter
        self._expendable = expendable
        self._was_empty = not os.path.isdir(path) or not os.listdir(path)
        self._folders = {""}
        self.resuming = os.path.isdir(self._staging)

    def has(self, file: OutputFile, name: str) -> bool:
        """Whether an earlier delivery has put this very file there."""
        found = None if self._was_empty else _lstat(os.path.join(self.path, name))
        if found is None or file.link is not None:
            return found is not None and stat.S_ISLNK(found.st_mode) and os.readlink(f"{self.path}/{name}") == file.link
        return stat.S_ISREG(found.st_mode) and (found.st_size, found.st_mtime_ns) == (file.size, file.mtime)

    def begin(self) -> None:
        ignored_folder(self._staging)

    def staged(self, file: OutputFile) -> str:
        return f"{self._staging}/{digest_of(os.fsencode(f'{file.source} {file.number} {file.name}'))}"

    def install(self, staged: str, file: OutputFile, name: str) -> bool:
        """Moves a staged file into place. Returns True if that replaced a different, expendable file.

        The caller installs links last, so that no file is written through one.
        """
        self._ensure_folder(name.rpartition("/")[0])
        target = f"{self.path}/{name}"
        if file.link is not None:
            remove_tree(staged)
            os.symlink(file.link, staged)
        found = _lstat(target)  # Another job or the user may have put it there during the fetch.
        differs = found is not None and not _same(staged, target, found)
        if found and differs and (stat.S_ISDIR(found.st_mode) or not self._expendable(name)):
            self._move_away(name)
            differs = False
        os.replace(staged, target)
        return differs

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

    def _ensure_folder(self, folder: str) -> None:
        """Makes the folder without following a link, since an earlier job may have delivered a link to anywhere."""
        if folder in self._folders:
            return
        self._ensure_folder(folder.rpartition("/")[0])
        found = _lstat(f"{self.path}/{folder}")
        if found and not stat.S_ISDIR(found.st_mode):
            self._move_away(folder)
        os.makedirs(f"{self.path}/{folder}", exist_ok=True)
        self._folders.add(folder)

    def _move_away(self, name: str) -> None:
        import shutil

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


def _same(staged: str, target: str, found: os.stat_result) -> bool:
    import filecmp

    return stat.S_ISREG(found.st_mode) and not os.path.islink(staged) and filecmp.cmp(staged, target, shallow=False)


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
