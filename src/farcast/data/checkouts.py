"""Code from a git repository. The client checks it out, so nodes need no git, no access and no token.

Each commit has a folder of its own that never changes, and is then snapshotted like any other.
"""

import os
import re
import subprocess
import urllib.parse
from collections.abc import Callable, Collection

from farcast.data.git import LOCATING
from farcast.model.errors import InputError
from farcast.model.job import Workdir, is_url
from farcast.runner.protocol.manifest import digest_of
from farcast.runner.shared.files import list_folder, remove_tree, temporary_name, tree_size

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_NO_ACCESS = r"Authentication failed|could not read (Username|Password)|Permission denied|error: 40[13]|not found"
_DROPPED = (*LOCATING, "GIT_TRACE", "GIT_CURL")
"""Git does not get these variables, because tracing would print the token."""


def check_out(
    cache: str, workdir: Workdir, origin: str, token: str | None, say: Callable[[str], None]
) -> tuple[str, str]:
    """Returns the checkout's folder, and the commit that the ref stands for now."""
    git = _Git(_location(workdir.git or "", origin), token)
    ref = workdir.ref or "HEAD"
    if ref.startswith("-"):
        raise InputError(f"`{ref}` is no branch, tag or commit. Fix `workdir.ref`.")
    name, commit = (None, ref.lower()) if _COMMIT.fullmatch(ref.lower()) else git.look_up(ref)

    def folder_of(found: str) -> str:
        return os.path.join(cache, f"{digest_of(os.fsencode(f'{git.url} {workdir.include_git}'))[:16]}-{found}")

    if commit and os.path.isdir(folder_of(commit)):
        return folder_of(commit), commit
    say(f"Fetching {ref} of {git.url}")
    fresh = temporary_name(os.path.join(cache, "checkout"))
    try:
        commit = git.clone(fresh, ref, name, shallow=bool(commit) and not workdir.include_git)
        try:
            os.rename(fresh, folder_of(commit))
        except OSError:
            if not os.path.isdir(folder_of(commit)):  # Otherwise another command has just made it.
                raise
    finally:
        remove_tree(fresh)
    return folder_of(commit), commit


def keep_only(cache: str, sources: Collection[str], *, dry_run: bool) -> int:
    """Deletes the other checkouts, and returns their size."""
    doomed = [path for name in list_folder(cache) if (path := os.path.realpath(f"{cache}/{name}")) not in sources]
    freed = sum(map(tree_size, doomed))
    for path in doomed if not dry_run else ():
        remove_tree(path)
    return freed


def _location(given: str, origin: str) -> str:
    if given.startswith("-"):
        raise InputError(f"`{given}` is no repository. Fix `workdir.git`.")
    is_remote = is_url(given) or ":" in given.partition("/")[0]
    return given if is_remote else os.path.normpath(os.path.join(origin, os.path.expanduser(given)))


class _Git:
    def __init__(self, url: str, token: str | None) -> None:
        self.url = url
        self._token = token
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED)}
        self._settings = ["core.logAllRefUpdates=false", "core.autocrlf=false", "init.defaultBranch=main"]
        if url.startswith(("/", "file://")):
            self._settings.append("protocol.file.allow=always")
        if token or not os.isatty(0):
            self._env["GIT_TERMINAL_PROMPT"] = "0"
        if token and url.startswith(("https://", "http://")):
            self._use_token(token)

    def look_up(self, ref: str) -> tuple[str | None, str | None]:
        """Returns the ref's full name and its commit.

        Both are None for a ref that may be the start of a commit's id.
        """
        lines = self._run(None, "ls-remote", self.url, ref, f"{ref}^{{}}").splitlines()
        known = {name: commit for commit, _, name in (line.partition("\t") for line in lines)}
        for name in (ref, f"refs/{ref}", f"refs/heads/{ref}", f"refs/tags/{ref}"):
            if name in known:
                return name, known.get(f"{name}^{{}}", known[name])
        if re.fullmatch(r"[0-9a-fA-F]{4,}", ref):
            return None, None
        raise self._no_such(ref)

    def clone(self, folder: str, ref: str, name: str | None, *, shallow: bool) -> str:
        self._run(None, "init", "--quiet", "--template=", folder)
        self._run(folder, "remote", "add", "origin", self.url)
        wanted = f"{name}:{name}" if name and name.startswith("refs/tags/") else name or ref
        # Not every server gives out a commit by its id.
        if not (shallow and self._tries(folder, "fetch", "--quiet", "--depth=1", "origin", wanted)):
            self._run(folder, "fetch", "--quiet", "--tags", "origin")
            if name:
                self._run(folder, "fetch", "--quiet", "origin", wanted)
        revision = f"{'FETCH_HEAD' if name else ref}^{{commit}}"
        if not self._tries(folder, "rev-parse", "--verify", revision):
            raise self._no_such(ref)
        self._run(folder, "checkout", "--quiet", "--detach", revision)
        if os.path.exists(os.path.join(folder, ".gitmodules")):
            update = ["submodule", "--quiet", "update", "--init", "--recursive", "--jobs=4"]
            if not (shallow and self._tries(folder, *update, "--depth=1")):
                self._run(folder, "submodule", "--quiet", "deinit", "--all", "--force")
                remove_tree(os.path.join(folder, ".git", "modules"))
                self._run(folder, *update)
        return self._run(folder, "rev-parse", "HEAD").strip()

    def _use_token(self, token: str) -> None:
        """Only the repository's own host is given it, and no helper of the user's gets to store it."""
        parts = urllib.parse.urlsplit(self.url)
        server = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        user = parts.username or ("x-token-auth" if parts.hostname == "bitbucket.org" else "x-access-token")
        self._env |= {"FARCAST_GIT_USER": urllib.parse.unquote(user), "FARCAST_GIT_TOKEN": token.strip()}
        helper = '!f() { printf \'username=%s\\npassword=%s\\n\' "$FARCAST_GIT_USER" "$FARCAST_GIT_TOKEN"; }; f'
        self._settings += [f"credential.{server}.helper=", f"credential.{server}.helper={helper}"]
        self._settings.append(f"url.{server}/.insteadOf=git@{parts.hostname}:")

    def _no_such(self, ref: str) -> InputError:
        if ref == "HEAD":
            return InputError(f"{self.url} has no default branch. Name one as `workdir.ref`.")
        return InputError(f"{self.url} has no branch, tag or commit `{ref}`. Push it, or fix `workdir.ref`.")

    def _tries(self, folder: str, *arguments: str) -> bool:
        try:
            self._run(folder, *arguments)
        except InputError:
            return False
        return True

    def _run(self, folder: str | None, *arguments: str) -> str:
        command = ["git", *(word for setting in self._settings for word in ("-c", setting)), *arguments]
        try:
            done = subprocess.run(
                command, cwd=folder or "/", env=self._env, stdin=subprocess.DEVNULL, capture_output=True, check=False
            )
        except FileNotFoundError:
            raise InputError("`workdir.git` needs git on this machine. Install it.") from None
        if not done.returncode:
            return os.fsdecode(done.stdout)
        errors = done.stderr.decode(errors="replace").replace(self._token or "\0", "***")
        said = next(filter(None, map(str.strip, errors.splitlines())), "git gave no reason").removeprefix("fatal: ")
        advice = "Check the address, and that `git ls-remote` works on it here."
        if re.search(_NO_ACCESS, errors):
            advice = "Check the address, and " + (
                "that the token is valid and may read it."
                if self._token
                else "for a private repository, name the secret with its token as `workdir.token`."
            )
        what = f"a submodule of {self.url}" if arguments[0] == "submodule" else self.url
        raise InputError(f"cannot fetch {what}: {said.rstrip('.')}. {advice}")
