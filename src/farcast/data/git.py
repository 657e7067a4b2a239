"""Asks git which files a folder has, and what its state is."""

import os
import subprocess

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


def files(folder: bytes, empty_repository: str | None = None) -> GitFiles:
    """With `empty_repository`, git applies its ignore rules to a folder that is in none. Raises FileNotFoundError."""
    elsewhere = [f"--git-dir={_made(empty_repository)}", "--work-tree=."] if empty_repository else []
    listed = _output(_start(folder, *elsewhere, "ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard"))
    entries = listed.split(b"\0")[:-1]
    return GitFiles(
        [entry[2:] for entry in entries if entry[0] != ord("?")],
        [entry[2:].rstrip(b"/") for entry in entries if entry[0] == ord("?")],
    )


def is_ignored(folder: bytes) -> bool:
    """Whether the repository around `folder` ignores the folder itself."""
    with _start(folder, "check-ignore", "--quiet", ".") as process:
        return process.wait() == 0


def folders(folder: bytes) -> tuple[bytes, bytes]:
    """A linked worktree's own git folder, and the one that it shares."""
    own, common = _output(_start(folder, "rev-parse", "--git-dir", "--git-common-dir")).splitlines()
    return os.path.join(folder, own), os.path.join(folder, common)


class State:
    """Asks git for the commit in the background, while the files are being read."""

    def __init__(self, folder: bytes) -> None:
        self._process = _start(
            folder, "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=no", "--", "."
        )

    def read(self) -> tuple[str | None, bool]:
        """The commit, and whether a tracked file differs from it."""
        lines = self._process.communicate()[0].decode(errors="replace").splitlines()
        commit = next((line.split()[2] for line in lines if line.startswith("# branch.oid")), "(initial)")
        return None if commit == "(initial)" else commit, any(not line.startswith("#") for line in lines)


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
