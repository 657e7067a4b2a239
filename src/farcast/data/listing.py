"""Decides which files belong to a snapshot."""

import itertools
import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from farcast.data import git
from farcast.data.narrowing import Narrowing
from farcast.data.rules import IgnoreFiles
from farcast.data.selection import Files, Selection, kept_of, split
from farcast.data.stat_cache import StatCache
from farcast.model.errors import InputError
from farcast.model.job import Workdir
from farcast.runner.protocol.manifest import ITSELF
from farcast.runner.shared.filters import Filters

if TYPE_CHECKING:
    from farcast.data.links import Kind


class Listing(Struct, frozen=True):
    files: Selection
    """The files, by their paths in the snapshot."""
    elsewhere: dict[bytes, bytes] = {}
    """Where to read the files that do not lie at their path."""
    commit: str | None = None
    dirty: bool | None = None
    modified: bytes | None = None
    """A tracked file that differs from the commit."""
    rules: str = ""
    """A digest of the ignore files and filters that all the files have passed."""


class Exclusions(Struct, frozen=True):
    """The paths that Farcast itself writes in a working directory. They are left out unless git tracks them."""

    folders: Sequence[bytes]
    delivered: Mapping[bytes, tuple[int, int, str]]


def list_workdir(
    cache: StatCache, workdir: Workdir, own: Exclusions, empty_repository: str, warn: Callable[[str], None]
) -> Listing:
    """Lists the files that git names, less those that the job's own ignore files and filters leave out."""
    top = os.fsencode(cache.source)
    state = _state(top, cache.modified)
    if workdir.use_gitignore:
        found = _as_git_sees(top, empty_repository, warn, lambda: cache.unchanged)
    else:
        found = git.GitFiles([], list(_walk(top, IgnoreFiles(top, workdir.ignore_files))))
    rules = Narrowing(top, workdir, found.tracked + found.untracked, cache.rules)
    if workdir.use_gitignore and rules.has_exceptions():
        found.untracked.extend(_brought_back(top, found, workdir.ignore_files))
    skipped = tuple(folder + b"/" for folder in own.folders)
    untracked = [path for path in found.untracked if not path.startswith(skipped)]
    delivered = {path for path in own.delivered.keys() & untracked if _is_as_delivered(top, path, own.delivered[path])}
    untracked = list(itertools.filterfalse(delivered.__contains__, untracked))
    files = _selected(cache, found.tracked + untracked, warn, wanted=rules.may_keep)
    rules.narrow(files)
    names = [*([".gitignore"] if workdir.use_gitignore else []), *workdir.ignore_files]
    _settle_links(
        top,
        files,
        "workdir",
        lambda folder: _examined(folder, list(_walk(folder, IgnoreFiles(folder, names))), warn),
        lambda: rules.narrow(files),
        warn,
    )
    commit, modified = state.read() if state else (None, None)
    dirty = modified is not None or (workdir.use_gitignore and any(map(files.__contains__, untracked)))
    elsewhere = _git_folder(top, warn) if workdir.include_git else {}
    files.examined |= _examined(b"", list(elsewhere.values()), warn, folders=True, names=list(elsewhere))
    elsewhere = {path: source for path, source in elsewhere.items() if source != top + b"/" + path}
    return Listing(files, elsewhere, commit, dirty if commit else None, modified, rules.passed)


def list_checkout(cache: StatCache, workdir: Workdir, commit: str, warn: Callable[[str], None]) -> Listing:
    """Lists a fresh checkout: every file that the job's own rules keep, and always those that make it a repository."""
    paths = list(_walk(top := os.fsencode(cache.source), None))
    files = _selected(cache, paths, warn, folders=True)
    own = files.keeping(lambda path: b"/.git/" in b"/" + path + b"/")
    Narrowing(top, workdir, paths).narrow(files)
    _settle_links(top, files, "checkout", lambda _: {}, bool, warn)
    files = Selection(files.examined | own.examined, sorted({*files.unchanged, *own.unchanged}))
    return Listing(files, {}, commit, False)


def list_input(cache: StatCache, warn: Callable[[str], None], filters: Sequence[str] = ()) -> Listing:
    """Lists a file, or everything in a folder. Git's rules do not apply, since data is usually what git ignores."""
    if not os.path.isdir(top := os.fsencode(cache.source)):
        found = os.stat(top)
        if not stat.S_ISREG(found.st_mode):
            raise InputError(f"the input {os.fsdecode(top)} is neither a file nor a folder. Name one of those.")
        return Listing(Selection({ITSELF: found}))
    if not (everything := _selected(cache, list(_walk(top, None)), warn, folders=True)):
        return Listing(Selection({ITSELF: os.stat(top)}))
    keep = Filters(filters).keep

    def is_kept(path: bytes) -> bool:
        return keep(os.fsdecode(path))

    def whole(folder: bytes) -> Files:
        return _examined(folder, list(_walk(folder, None)), warn, folders=True)

    def narrow() -> None:
        files.examined = kept_of(files.examined, is_kept)

    # The filters see a link to a folder as that folder.
    links = {
        path: found
        for path, found in everything.examined.items()
        if stat.S_ISLNK(found.st_mode) and os.path.isdir(top + b"/" + path) and is_kept(path + b"/")
    }
    files = everything.keeping(is_kept) if filters else everything
    files.examined |= links
    _settle_links(top, files, "input", whole, narrow, warn)
    return Listing(files)


def _settle_links(
    top: bytes,
    files: Selection,
    kind: "Kind",
    list_folder: Callable[[bytes], Files],
    narrow: Callable[[], object],
    warn: Callable[[str], None],
) -> None:
    """Adds the files that links lead to. `narrow` applies the upload's rules to those."""
    if not any(stat.S_ISLNK(found.st_mode) for found in files.examined.values()):
        return
    from farcast.data.links import Links

    links = Links(top, files, kind, list_folder)
    if links.followed:
        narrow()
    if warning := links.warning():
        warn(warning)


def _brought_back(top: bytes, found: git.GitFiles, names: Sequence[str]) -> list[bytes]:
    """Lists the files that git ignores, and that a `!` line in the job's own ignore files names."""
    own, listed = IgnoreFiles(top, names), found.tracked + found.untracked
    seen = {path.rsplit(b"/", depth)[0] for path in listed for depth in range(path.count(b"/") + 1)}

    def is_named(path: bytes, *, is_folder: bool) -> bool:
        """Git has further sources of rules, so what the .gitignore files do not ignore may still be unwanted."""
        if not path or path in seen:
            return False
        return own.verdict(path, is_folder=is_folder) is False or is_named(os.path.dirname(path), is_folder=True)

    return [path for path in _walk(top, IgnoreFiles(top, [".gitignore", *names])) if is_named(path, is_folder=False)]


def _is_as_delivered(top: bytes, path: bytes, delivered: tuple[int, int, str]) -> bool:
    try:
        found = os.lstat(top + b"/" + path)
    except OSError:
        return False
    size, mtime, _ = delivered
    return stat.S_ISLNK(found.st_mode) or (found.st_size == size and abs(found.st_mtime_ns - mtime) < 2 * 10**9)


def _state(top: bytes, modified: bytes | None) -> git.State | None:
    try:
        return git.State(top, modified) if git.in_repository(top) else None
    except FileNotFoundError:
        return None


def _as_git_sees(
    top: bytes, empty_repository: str, warn: Callable[[str], None], meanwhile: Callable[[], object]
) -> git.GitFiles:
    try:
        if git.in_repository(top):
            try:
                found = git.files(top, None, meanwhile)
                if found.tracked or found.untracked or not git.is_ignored(top):
                    return found
            except git.GitError as error:
                if not git.is_ignored(top):
                    warn(f"going by the .gitignore files alone, because git said: {error}")
        return git.files(top, empty_repository, meanwhile)
    except (FileNotFoundError, git.GitError):
        return git.GitFiles([], list(_walk(top, IgnoreFiles(top, [".gitignore"]))))


def _selected(
    cache: StatCache,
    paths: list[bytes],
    warn: Callable[[str], None],
    *,
    folders: bool = False,
    wanted: Callable[[list[bytes]], list[bytes]] = list,
) -> Selection:
    """Examines the `wanted` ones among the paths that the cache does not vouch for."""
    unchanged, others = split(sorted(paths), cache.unchanged)
    files = Selection(_examined(os.fsencode(cache.source), wanted(others), warn, folders=folders), unchanged)
    for path, found in files.examined.items():
        if stat.S_ISLNK(found.st_mode):  # Git still lists the files of a tracked folder that has become a link.
            del files.unchanged[files.under(path)]
    return files


def _examined(
    top: bytes,
    paths: list[bytes],
    warn: Callable[[str], None],
    *,
    folders: bool = False,
    names: list[bytes] | None = None,
) -> Files:
    """Looks at each path. A folder is kept with `folders`. Otherwise it is a repository, whose files are added."""
    files: Files = {}
    links = []
    prefix, lstat = top + b"/", os.lstat
    for name, path in zip(names or paths, paths, strict=True):
        try:
            found = lstat(prefix + path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        kind = found.st_mode & 0o170000
        if kind == stat.S_IFREG or (kind == stat.S_IFDIR and folders):
            files[name] = found
        elif kind == stat.S_IFLNK:
            files[name] = found
            links.append(name + b"/")
        elif kind == stat.S_IFDIR and os.path.lexists(prefix + path + b"/.git"):
            files |= {name + b"/" + inner: status for inner, status in _repository(prefix + path, warn).items()}
    if links:
        beneath = tuple(links)
        files = {name: found for name, found in files.items() if not name.startswith(beneath)}
    return files


def _repository(top: bytes, warn: Callable[[str], None]) -> Files:
    try:
        found = git.files(top)
    except (FileNotFoundError, git.GitError) as error:
        warn(f"going by the .gitignore files alone in {os.fsdecode(top)}, because git said: {error}")
        return _examined(top, list(_walk(top, IgnoreFiles(top, [".gitignore"]))), warn)
    return _examined(top, found.tracked + found.untracked, warn)


def _walk(top: bytes, rules: IgnoreFiles | None) -> Iterator[bytes]:
    """With `rules`, the files that they leave, outside `.git`. Without, every file and every empty folder."""
    pending = [b""]
    while pending:
        folder = pending.pop()
        with os.scandir(os.path.join(top, folder)) as scan:
            entries = [(folder + entry.name, entry.is_dir(follow_symlinks=False), entry.name) for entry in scan]
        if folder and not entries and rules is None:
            yield folder[:-1]
        for path, is_folder, name in entries:
            if rules is None or not (name == b".git" or rules.ignores(path, is_folder=is_folder)):
                if is_folder:
                    pending.append(path + b"/")
                else:
                    yield path


def _git_folder(top: bytes, warn: Callable[[str], None]) -> dict[bytes, bytes]:
    """Lists a `.git` folder that stands alone, also where `.git` is a worktree's pointer to two other folders."""
    if os.path.isdir(top + b"/.git"):
        sources = [top + b"/.git"]
    elif os.path.isfile(top + b"/.git"):
        try:
            sources = list(reversed(git.folders(top)))
        except (FileNotFoundError, git.GitError) as error:
            warn(f".git is not sent, because git said: {error}")
            return {}
    else:
        return {}
    found = {b".git/" + path: os.path.join(source, path) for source in sources for path in _walk(source, None)}
    local = (b".git/worktrees", b".git/commondir", b".git/gitdir")
    return {
        path: source for path, source in found.items() if not path.startswith(local) and not path.endswith(b".lock")
    }
