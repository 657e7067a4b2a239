"""Takes snapshots, reading only the files that changed since the last one of the same folder.

The client keeps a copy of small files, so a job can be sent again after they were edited. Large ones are only
digested: nobody wants a second copy of a data set in their home folder. Those are read again when a node needs them.
"""

import contextlib
import functools
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from farcast.data.selection import Files, split
from farcast.data.stat_cache import UNSURE, StatCache, stamp_of
from farcast.model.errors import InputError
from farcast.model.events import Listener, Notice, Progress
from farcast.model.launch import Snapshot
from farcast.model.units import counted, format_bytes
from farcast.runner.protocol import manifest as manifests
from farcast.runner.shared.blocks import Blocks
from farcast.runner.shared.files import Lock, list_folder, read_file, remove_file, replace_file
from farcast.runner.shared.objects import LARGE, Objects, PackWriter

if TYPE_CHECKING:
    from farcast.data.listing import Listing

Manifest = dict[bytes, bytes]

Offer = Callable[[Sequence[tuple[str, bytes, int]]], contextlib.AbstractContextManager[dict[str, str]]]
"""Given digests with their paths and sizes, it provides a file on this machine for each digest."""

VERY_LARGE = 2**28
"""An upload of this many bytes names its biggest files first. Also the most that one snapshot copies."""
_HISTORY = 64


class Snapshots:
    def __init__(self, folder: str, listener: Listener) -> None:
        self.listener = listener
        self._folder = folder
        self._manifests: dict[str, Manifest] = {}
        self._announced: set[str] = set()
        self._differences: dict[tuple[str, str], Manifest] = {}
        self._offers: dict[str, Offer] = {}
        self._computing = threading.RLock()  # A thread for each node asks for the same thing at the same moment.

    def lock(self, *, shared: bool) -> Lock:
        """The lock is shared from taking a snapshot until a job refers to it. `keep_only` needs it exclusively."""
        return Objects(self._folder).lock(shared=shared)

    def objects(self) -> Objects:
        """Returns a new reader of the store, for use by one thread."""
        objects = Objects(self._folder)
        objects.refresh()
        return objects

    def history(self, source: str) -> list[str]:
        """The latest snapshots of `source`, newest first."""
        return (read_file(self._cache_path(source) + ".history") or b"").decode().split()

    def manifest(self, snapshot: str) -> Manifest | None:
        with self._computing:
            if snapshot not in self._manifests and (stored := Objects(self._folder).manifest(snapshot)) is not None:
                self._manifests[snapshot] = stored
            return self._manifests.get(snapshot)

    def rows(self, snapshot: Snapshot | None) -> Blocks:
        """Returns the manifest for looking up a few paths. It is empty if there is no such snapshot."""
        encoded = snapshot and Objects(self._folder).encoded_manifest(snapshot.id)
        return Blocks(encoded or manifests.encode({}))

    def difference(self, old: str, new: str) -> Manifest | None:
        """Returns None unless both are stored. That of a new snapshot from its predecessor is known already."""
        with self._computing:
            if (old, new) not in self._differences:
                before, after = map(Objects(self._folder).encoded_manifest, (old, new))
                if before is None or after is None:
                    return None
                self._differences[old, new] = Blocks(before).difference(after)
            return self._differences[old, new]

    def stat_cache(self, source: str) -> StatCache:
        return StatCache(source, self._cache_path(source), Objects(self._folder))

    def take(self, cache: StatCache, listing: "Listing") -> Snapshot:
        """Stores the files of a listing that was made with this cache."""
        objects, source, files = Objects(self._folder), cache.source, listing.files
        changed = {path: found for path, found in files.examined.items() if cache.get(path)[0] != stamp_of(found)}
        with objects.new_pack() as pack:
            entries, stamps = self._read_changed(cache, listing, changed, pack)
        for path in split(cache.paths, files.unchanged)[1]:
            if path not in files.examined:
                entries[path], stamps[path] = manifests.REMOVED, None
        encoded, size = cache.updated(entries)
        objects.add_manifest(snapshot := manifests.digest_of(*encoded), *encoded)
        if cache.snapshot:
            self._differences[cache.snapshot, snapshot] = entries
        if stamps or (snapshot, listing.modified, listing.rules) != (cache.snapshot, cache.modified, cache.rules):
            cache.save(snapshot, size, stamps, listing.modified, listing.rules)
            history = list(dict.fromkeys([snapshot, *self.history(source)]))[:_HISTORY]
            replace_file(self._cache_path(source) + ".history", " ".join(history).encode())
        more = sum((entry != manifests.REMOVED) - bool(cache.get(path)[1]) for path, entry in entries.items())
        return Snapshot(id=snapshot, source=source, files=len(cache.paths) + more, bytes=size)

    def add(self, source: str, manifest: Manifest, contents: dict[str, bytes]) -> Snapshot:
        """Stores a snapshot of files that are not on this machine. Those that `contents` lacks need an `offer`."""
        objects, encoded = Objects(self._folder), manifests.encode(manifest)
        objects.add_contents(contents)
        objects.add_manifest(snapshot := manifests.digest_of(encoded), encoded)
        size = sum(map(manifests.size_of, manifest.values()))
        return Snapshot(id=snapshot, source=source, files=len(manifest), bytes=size)

    def copy_from(self, other: Objects, snapshots: Iterable[str]) -> None:
        """Stores these snapshots of a node's store with all their contents, so that it needs none of the originals."""
        objects, copied = Objects(self._folder), set[str]()
        other.refresh()
        for snapshot in snapshots:
            if (encoded := other.encoded_manifest(snapshot)) is None:
                raise InputError(f"snapshot {snapshot} has disappeared from this machine. Run the job again.")
            with objects.new_pack() as pack:
                for digest in set(manifests.contents(manifests.decode(encoded))) - copied:
                    pack.expect(digest, (other.find(digest) or (0, 0, 0))[2])
                    for chunk in other.read(digest):
                        pack.write(chunk)
                    copied.add(digest)
            objects.add_manifest(snapshot, encoded)

    def offer(self, snapshot: Snapshot, offer: Offer) -> None:
        self._offers[snapshot.id] = offer

    @contextlib.contextmanager
    def offered(self, snapshot: Snapshot, contents: Sequence[tuple[str, bytes, int]]) -> Iterator[dict[str, str]]:
        """Provides files for those of these contents that are neither stored nor the user's own."""
        objects, offer = self.objects(), self._offers.get(snapshot.id)
        lacking = [content for content in contents if objects.find(content[0]) is None] if offer else []
        with offer(lacking) if offer and lacking else contextlib.nullcontext({}) as paths:
            yield paths

    def announce(self, source: str, sizes: Iterable[tuple[int, bytes]]) -> None:
        """Names the biggest files of a very large upload, once, while there is time to press Ctrl-C."""
        ranked = sorted(sizes, reverse=True)
        total = sum(size for size, _ in ranked)
        if total < VERY_LARGE or source in self._announced:
            return
        self._announced.add(source)
        lines = [f"{format_bytes(total)} in {counted(len(ranked), 'file')} to upload from {source}. The biggest:"]
        lines += [f"  {format_bytes(size):>8}  {_shown(source, path)}" for size, path in ranked[:5]]
        self.listener(Notice("\n".join([*lines, "A .farcastignore file leaves files of the workdir out."]), True))

    @contextlib.contextmanager
    def originals(self, snapshot: Snapshot) -> Iterator["Originals"]:
        originals = Originals(snapshot.source, functools.cache(lambda: self.stat_cache(snapshot.source)))
        try:
            yield originals
        finally:
            originals.close()

    def content(self, snapshot: Snapshot, path: bytes, entry: bytes) -> bytes:
        """Returns a small file of the snapshot, given its entry in the manifest."""
        _, digest, size = entry.decode().split()
        with contextlib.closing(self.objects()) as objects, self.originals(snapshot) as originals:
            if objects.find(digest):
                return b"".join(objects.read(digest))
            return os.pread(originals.open(path, digest, int(size)), int(size), 0)

    def keep_only(self, snapshots: list[Snapshot], *, dry_run: bool) -> int:
        """Deletes all other snapshots, and returns the bytes freed."""
        wanted = {os.path.basename(self._cache_path(snapshot.source)) for snapshot in snapshots}
        for name in list_folder(os.path.join(self._folder, "caches")):
            if not dry_run and name.partition(".")[0] not in wanted:
                remove_file(os.path.join(self._folder, "caches", name))
        return Objects(self._folder).keep_only((snapshot.id for snapshot in snapshots), dry_run=dry_run)

    def _cache_path(self, source: str) -> str:
        return os.path.join(self._folder, "caches", manifests.digest_of(os.fsencode(source)))

    def _read_changed(
        self, cache: StatCache, listing: "Listing", changed: Files, pack: PackWriter
    ) -> tuple[Manifest, dict[bytes, int | None]]:
        """Returns the difference from the cache's manifest, and the new stamps. A file that is gone has none."""
        sizes = sorted((found.st_size, path) for path, found in changed.items())
        total, done, reported = sum(size for size, _ in sizes), 0, 0
        self.announce(cache.source, sizes)
        began, top, stored = time.time_ns(), os.fsencode(cache.source), set()
        entries: Manifest = {}
        stamps: dict[bytes, int | None] = {}
        for size, path in sizes:
            found, location = changed[path], listing.elsewhere.get(path) or _location(top, path)
            copied = path in listing.elsewhere or (size < LARGE and done < VERY_LARGE)
            try:
                mode, digest, length, data = _read(location, found, copied=copied)
            except FileNotFoundError:
                entries[path], stamps[path] = manifests.REMOVED, None
                continue
            except OSError as error:
                raise InputError(
                    f"cannot read {os.fsdecode(location)}: {error.strerror}. Fix that, or leave it out."
                ) from None
            if (entry := b"%s %s %d" % (mode, digest.encode(), length)) != cache.get(path)[1]:
                entries[path] = entry
            if data and digest not in stored and path in entries:
                stored.add(digest)
                pack.expect(digest, length)
                pack.write(data)
            # A file written within the last tick of the file system's clock could change again unnoticed.
            tick = 2 * 10**7 if found.st_ctime_ns % 10**9 else 2 * 10**9
            is_settled = found.st_ctime_ns < began - tick
            stamps[path] = stamp_of(found) if is_settled else UNSURE
            done += size
            if done - reported >= LARGE or (reported and done == total):
                reported = done
                self.listener(Progress("Reading", done, total))
        return entries, stamps


class Originals:
    """Opens the user's own files for the contents that have no copy, provided that they are unchanged."""

    def __init__(self, source: str, cache: Callable[[], StatCache]) -> None:
        self._top = os.fsencode(source)
        self._cache = cache
        self._open: tuple[int, bytes, int] | None = None

    def open(self, path: bytes, digest: str, size: int) -> int:
        """A descriptor that is valid until the next call."""
        self.close()
        location = _location(self._top, path)
        try:
            descriptor = os.open(location, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            raise _changed(location) from None
        found, (stamp, entry) = os.fstat(descriptor), self._cache().get(path)
        self._open = (descriptor, location, found.st_ctime_ns)
        unchanged = entry and stamp == stamp_of(found) and digest.encode() in entry
        if not unchanged and (found.st_size != size or _digest(descriptor, size) != digest):
            raise _changed(location)
        return descriptor

    def close(self) -> None:
        """Raises if the file that was open has changed meanwhile."""
        if self._open is not None:
            (descriptor, location, changed), self._open = self._open, None
            moved = os.fstat(descriptor).st_ctime_ns != changed
            os.close(descriptor)
            if moved:
                raise _changed(location)


def _changed(location: bytes) -> InputError:
    return InputError(
        f"{os.fsdecode(location)} has changed since the job was submitted, and was too large to keep a copy of. "
        "Use `farcast run` to run the files as they are now."
    )


def _read(location: bytes, found: os.stat_result, *, copied: bool) -> tuple[bytes, str, int, bytes]:
    """Mode, digest, size, and the content if it is to be stored."""
    kind = found.st_mode & 0o170000
    if kind != stat.S_IFREG:
        data = os.readlink(location) if kind == stat.S_IFLNK else b""
        return manifests.LINK if data else manifests.FOLDER, manifests.digest_of(data), len(data), data
    runs, shared = found.st_mode & 0o100, found.st_mode & 0o044
    mode = (b"755" if runs else b"644") if shared else (b"700" if runs else b"600")
    descriptor = os.open(location, os.O_RDONLY)
    try:
        if not copied:
            return mode, _digest(descriptor, found.st_size), found.st_size, b""
        data = os.read(descriptor, found.st_size)
        while len(data) < found.st_size and (more := os.read(descriptor, found.st_size - len(data))):
            data += more
        digest = _digest(descriptor, len(data)) if len(data) > manifests.PIECE else manifests.digest_of(data)
        return mode, digest, len(data), data
    finally:
        os.close(descriptor)


def _digest(descriptor: int, size: int) -> str:
    if size <= manifests.PIECE:
        return manifests.digest_of_file(descriptor, size)
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return manifests.digest_of_file(descriptor, size, pool.map)


def _location(top: bytes, path: bytes) -> bytes:
    return top if path == manifests.ITSELF else top + b"/" + path


def _shown(source: str, path: bytes) -> str:
    return os.path.basename(source) if path == manifests.ITSELF else path.decode(errors="replace")
