"""Asks git which files a folder has, and what its state is."""

import os
import subprocess
from collections.abc import Callable

from msgspec import Struct

LOCATING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
"""Git sets these variables inside hooks, where they would point it at some other folder."""


class GitFiles(Struct, frozen=True):
    tracked: list[bytes]
    untracked: list[bytes]
    """A repository inside another is one entry, in either list."""


class GitError(Exception):
    """Git is there but would not answer. The message is git's."""


def in_repository(folder: bytes) -> bool:
    while not os.path.lexists(folder + b"/.git"):
        if folder == (folder := os.path.dirname(folder)):
            return False
    return True


def files(folder: bytes, empty_repository: str | None = None, meanwhile: Callable[[], object] = bool) -> GitFiles:
    """With `empty_repository`, git applies its ignore rules to a folder that is in none. Raises FileNotFoundError."""
    elsewhere = [f"--git-dir={_made(empty_repository)}", "--work-tree=."] if empty_repository else []
    with _start(folder, *elsewhere, "ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard") as process:
        meanwhile()
        listed = _output(process)
    # A tracked file is marked H, or S or M if it is sparse or unmerged. Git lists the untracked ones first.
    first, *tracked = listed[:-1].replace(b"\0S ", b"\0H ").replace(b"\0M ", b"\0H ").split(b"\0H ")
    if first.startswith(b"? "):
        return GitFiles(tracked, [path.rstrip(b"/") for path in first[2:].split(b"\0? ")])
    return GitFiles([first[2:], *tracked] if first else [], [])


def is_ignored(folder: bytes) -> bool:
    """Whether the repository around `folder` ignores the folder itself."""
    with _start(folder, "check-ignore", "--quiet", ".") as process:
        return process.wait() == 0


def folders(folder: bytes) -> tuple[bytes, bytes]:
    """A linked worktree's own git folder, and the one that it shares."""
    own, common = _output(_start(folder, "rev-parse", "--git-dir", "--git-common-dir")).splitlines()
    return os.path.join(folder, own), os.path.join(folder, common)


class State:
    """Asks git for the commit in the background, while the files are being read.

    `modified` is a file that differed from the commit last time. If it still does, git is spared the others.
    """

    def __init__(self, folder: bytes, modified: bytes | None = None) -> None:
        self._folder = folder
        self._is_whole = modified is None
        paths = "." if modified is None else f":(top,literal){os.fsdecode(modified)}"
        options = ("--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames", "--untracked-files=no")
        self._process = _start(folder, "status", *options, "--", paths)

    def read(self) -> tuple[str | None, bytes | None]:
        """The commit, and a tracked file that differs from it, by its path in the repository."""
        lines = self._process.communicate()[0].split(b"\0")[:-1]
        commit = next((line.split()[2].decode() for line in lines if line.startswith(b"# branch.oid")), "(initial)")
        changes = (line.split(b" ", 10 if line.startswith(b"u") else 8) for line in lines if not line.startswith(b"#"))
        modified = next((fields[-1] for fields in changes), None)
        if modified is None and not self._is_whole:
            return State(self._folder).read()
        return None if commit == "(initial)" else commit, modified


def _made(repository: str) -> str:
    if not os.path.exists(os.path.join(repository, "HEAD")):
        for name in ("objects", "refs"):
            os.makedirs(os.path.join(repository, name), exist_ok=True)
        with open(temporary := os.path.join(repository, os.urandom(6).hex()), "w") as head:
            head.write("ref: refs/heads/main\n")
        os.replace(temporary, os.path.join(repository, "HEAD"))
    return repository


def _start(folder: bytes, *arguments: str) -> subprocess.Popen[bytes]:
    env = {name: value for name, value in os.environ.items() if name not in LOCATING}
    return subprocess.Popen(
        ["git", "--no-optional-locks", *arguments],
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def _output(process: subprocess.Popen[bytes]) -> bytes:
    output, errors = process.communicate()
    if process.returncode:
        raise GitError(errors.decode(errors="replace").strip().partition("\n")[0])
    return output
