"""Seals the outputs of a job or a trial: takes them into its folder, where nothing later changes them, and lists them.

Whatever has to be copied is copied before anything is moved, so it is safe to repeat after being killed halfway.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import stat

from farcast.runner.shared.files import list_folder, remove_file, remove_tree
from farcast.runner.storage import baseline, live, outputs, trees
from farcast.runner.storage.digesting import Digester
from farcast.runner.storage.links import Links
from farcast.runner.storage.root import BASELINE, IN_PLACE, read_json, write_json
from farcast.runner.storage.trees import within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from farcast.runner.storage.baseline import Baseline, OutputPath
    from farcast.runner.storage.outputs import Part
    from farcast.runner.storage.root import JobFolder

_SWAPS = "swaps.json"


def seal(folder: JobFolder, check: Callable[[], None] = lambda: None, *, is_running: bool = False) -> Part:
    """Seals what has been written since the baseline. With `is_running`, the script that wrote it goes on."""
    if (noted := baseline.read(folder)) is None:
        return outputs.joined(())
    part = _Sealer(folder, noted, check, is_running=is_running).run()
    outputs.add_part(folder, noted.trial, part)
    remove_file(folder.file(BASELINE))
    return part


def seal_last(folder: JobFolder, check: Callable[[], None]) -> None:
    """Seals what an ended job has left, and the files that its writable mounts have not sent."""
    spec = folder.spec()
    try:
        seal(folder, check)
        numbers = [n for n in map(int, list_folder(folder.file("outputs"))) if spec and n > len(spec["outputs"])]
        if numbers:
            digester = Digester(folder, check)
            for number in numbers:
                digester.add_tree(number, "", lambda name: True)
            outputs.add_part(folder, "mounts", digester.part)
    except OSError:  # The disk is full. Without a manifest, the files are listed as they lie.
        remove_file(folder.file(outputs.MANIFEST))
        remove_file(folder.file(BASELINE))


class _Found:
    """What is under one output path."""

    def __init__(self, output: OutputPath, target: str) -> None:
        self.output = output
        self.target = target
        self.present: dict[str, os.stat_result] = {}
        self.new: dict[str, os.stat_result] = {}
        self.links: dict[str, str | None] = {}
        """The links that have to change on the way, each with its new text, or None for its content."""
        self._partial: set[str] | None = None

    def arrives(self, name: str) -> bool:
        """Whether this file, or this folder with all that is in it, is part of the output."""
        if self._partial is None:
            self._partial = set()
            for other, status in self.present.items():
                if not stat.S_ISDIR(status.st_mode) and not (other in self.new and self.output.keep(other)):
                    self._partial.update(other.rsplit("/", depth)[0] for depth in range(other.count("/") + 1))
        return name in self.present and name not in self._partial

    def copy_of(self, name: str) -> str:
        return f"{self.target}/{self.output.kept_as(name)}"


class _Sealer:
    def __init__(self, folder: JobFolder, noted: Baseline, check: Callable[[], None], *, is_running: bool) -> None:
        self._folder = folder
        self._noted = noted
        self._check = check
        self._is_running = is_running
        self._digester = Digester(folder, check)
        self._links = Links(folder, noted, check)
        self._is_worker = bool(noted.spec and noted.spec["lane"])
        self._closed: list[tuple[str, int]] = []
        """The folders outside the workspace that had to be opened, with their modes."""
        self._left: list[tuple[int, str, str]] = []
        """The files that could be neither moved nor copied, as `IN_PLACE` lists them."""

    def run(self) -> Part:
        own = baseline.OutputPath(0, self._target(0), {}, {}, lambda name: True)
        self._finish_swaps()
        if not self._is_running and self._move_plain_folders(own):
            return self._describe([own, *self._noted.paths])
        try:
            first, *others = [self._list(output) for output in (own, *self._noted.paths)]
            self._leave_to_buckets(others)
            for found in (first, *others):
                self._plan_links(found)
            # Where outputs overlap, the last one moves a file, and the others copy it first.
            movers = {found.output.source(name): found for found in others for name in found.new}
            for found in others:
                self._copy(found, movers)
            self._finish_output_dir(first)
            if any(found.links for found in others):
                with contextlib.suppress(OSError):
                    baseline.note_links_replaced(self._folder)
        finally:
            for path, mode in reversed(self._closed):
                os.chmod(path, mode)
        for found in others:
            self._move(found, movers)
        for found in others:
            self._remove_empty_folders(found)
        return self._describe([own, *self._noted.paths])

    def _move_plain_folders(self, own: OutputPath) -> bool:
        """The usual case: each output is a new folder in the workspace, and has no link. Returns False otherwise."""
        paths, avoided = self._noted.paths, self._noted.avoided
        for output in paths:
            others = [*avoided, *(other.real for other in paths if other is not output)]
            is_new = not (output.start or output.done) and output.real == output.path
            if not (is_new and within(os.path.dirname(output.real), self._noted.workspace)):
                return False
            if any(within(other, output.real) for other in others):
                return False
        if not all(trees.is_plain(output.real) for output in (own, *paths)):
            return False
        return all(_moved(one.real, self._target(one.number)) for one in paths if os.path.lexists(one.real))

    def _target(self, number: int) -> str:
        return os.path.normpath(self._folder.file("outputs", str(number), self._noted.trial))

    def _name(self, name: str) -> str:
        return os.path.join(self._noted.trial, name)

    def _is_inside(self, path: str) -> bool:
        return within(path, self._noted.workspace) or within(path, self._folder.path)

    def _list(self, output: OutputPath) -> _Found:
        def enter(path: str, status: os.stat_result) -> None:
            if self._is_inside(path):
                trees.open_folder(path, status)
            elif status.st_mode & 0o500 != 0o500 and status.st_uid == os.getuid():
                trees.open_folder(path, status)
                self._closed.append((path, stat.S_IMODE(status.st_mode)))

        def fail(name: str, error: OSError) -> None:
            if output.number:  # The folder of output 0 is walked once more.
                self._digester.fail(output.number, self._name(name), error)

        if within(output.path, self._noted.workspace):
            self._open_parents(output)
        found, avoided = _Found(output, self._target(output.number)), self._noted.avoided
        if not output.number and self._is_worker and not self._noted.trial:
            avoided = {f"{output.real}/{name}" for name in list_folder(output.real) if name.isdigit()}
        found.present = dict(trees.walk(output.real, avoided, enter, fail))
        found.new = {name: status for name, status in found.present.items() if output.is_new(name, status)}
        if (itself := found.new.get("")) and not stat.S_ISDIR(itself.st_mode):
            with contextlib.suppress(OSError):
                self._folder.mark(f"one-file-{output.number}")
        return found

    def _open_parents(self, output: OutputPath) -> None:
        parent = self._noted.workspace
        for step in os.path.relpath(output.path, parent).split("/"):
            with contextlib.suppress(OSError):
                if stat.S_ISDIR((status := os.lstat(parent)).st_mode):
                    trees.open_folder(parent, status)
            parent = f"{parent}/{step}"
        output.real = os.path.realpath(output.path)

    def _leave_to_buckets(self, everything: list[_Found]) -> None:
        """A folder on the client does not get what an output inside it sends to a bucket."""
        remote = {output["number"] for output in self._noted.spec["remote_outputs"]} if self._noted.spec else set()
        for inner, outer in itertools.permutations(everything, 2):
            is_nested = inner.output.real != outer.output.real and within(inner.output.real, outer.output.real)
            if is_nested and inner.output.number in remote and outer.output.number not in remote:
                for name in inner.new:
                    if inner.output.keep(inner.output.kept_as(name)):
                        outer.new.pop(os.path.relpath(inner.output.source(name), outer.output.real), None)

    def _plan_links(self, found: _Found) -> None:
        for name in [name for name, status in found.new.items() if name and stat.S_ISLNK(status.st_mode)]:
            if self._noted.has_links_replaced:  # What they lead to may have been moved since.
                if found.output.number and os.path.lexists(found.copy_of(name)):
                    found.links[name] = None
                continue
            with contextlib.suppress(OSError):
                text = self._links.text_of(found.output.real, name, found.arrives)
                if text != os.readlink(found.output.source(name)):
                    found.links[name] = text

    def _may_move(self, found: _Found, name: str) -> bool:
        """Later jobs need what `setup` has made, and nothing outside the workspace is ours to remove."""
        is_from_setup = found.output.done.get(name) == found.new[name].st_ctime_ns
        return within(found.output.real, self._noted.workspace) and not is_from_setup

    def _is_open(self, path: str, status: os.stat_result) -> bool:
        return self._is_running and stat.S_ISREG(status.st_mode) and bool(live.is_open_for_writing(path))

    def _copy(self, found: _Found, movers: dict[str, _Found]) -> None:
        """Copies what stays where it is, what another output moves, and what links lead to."""
        output = found.output
        for name, status in found.new.items():
            if stat.S_ISDIR(status.st_mode):
                continue
            source, is_movable = output.source(name), self._may_move(found, name)
            if name in found.links:
                if not self._noted.has_links_replaced:
                    self._replace_link(found, name)
                continue
            is_open = self._is_open(source, status)
            if is_movable and movers[source] is found and not is_open:
                continue
            if output.keep(output.kept_as(name)):
                self._copy_one(found, name, may_link=is_movable and not is_open)

    def _copy_one(self, found: _Found, name: str, *, may_link: bool = False) -> None:
        """Puts a copy or a hard link of one file into the job's folder."""
        output, mode = found.output, found.new[name].st_mode
        source, target, kept_as = output.source(name), found.copy_of(name), self._name(output.kept_as(name))
        try:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if stat.S_ISLNK(mode):
                trees.make_link(os.readlink(source), target)
            elif not stat.S_ISREG(mode):
                self._digester.omit(output.number, kept_as, mode)
            elif not (may_link and _linked(source, target)):
                trees.copy_file(source, target, self._check)
        except OSError:
            self._left.append((output.number, kept_as, source))

    def _replace_link(self, found: _Found, name: str, target: str | None = None) -> None:
        source, text, target = found.output.source(name), found.links[name], target or found.copy_of(name)

        def name_of(copy: str) -> str:
            return name + copy[len(target) :]

        def fail(original: str, copy: str, error: OSError) -> None:
            if error.errno in (errno.ENOSPC, errno.EDQUOT) and os.path.isfile(original):
                self._left.append((found.output.number, self._name(name_of(copy)), os.path.realpath(original)))
            else:
                self._digester.fail(found.output.number, self._name(name_of(copy)), error)

        try:
            if text is None:
                self._links.copy_content(source, target, lambda copy: found.output.keep(name_of(copy)), fail)
            else:
                trees.make_link(text, target)
        except OSError as error:
            fail(source, target, error)

    def _finish_output_dir(self, own: _Found) -> None:
        """Output 0 is in the job's folder already. Only its links and its open files have to be replaced."""
        for index, name in enumerate(own.links):
            remove_tree(fresh := self._folder.file(f"link-{index}"))
            self._replace_link(own, name, fresh)
        if own.links:
            write_json(self._folder.file(_SWAPS), list(map(own.copy_of, own.links)))
            self._finish_swaps()
        for name, status in own.new.items():
            if self._is_open(path := own.output.source(name), status):
                trees.copy_file(path, path, self._check)

    def _finish_swaps(self) -> None:
        """A folder cannot take the place of a link in one step, so the links that are due are written down."""
        for index, link in enumerate(read_json(self._folder.file(_SWAPS)) or ()):
            if os.path.lexists(fresh := self._folder.file(f"link-{index}")):
                remove_file(link)
                os.rename(fresh, link)
        remove_file(self._folder.file(_SWAPS))

    def _move(self, found: _Found, movers: dict[str, _Found]) -> None:
        output = found.output
        for name, status in found.new.items():
            source, target = output.source(name), found.copy_of(name)
            if stat.S_ISDIR(status.st_mode):
                with contextlib.suppress(OSError):
                    os.makedirs(target if name else found.target, exist_ok=True)
            elif movers[source] is not found or not self._may_move(found, name):
                continue
            elif name in found.links or self._is_open(source, status):
                with contextlib.suppress(OSError):
                    os.unlink(source)
            elif not _moved(source, target) and output.keep(output.kept_as(name)):
                self._copy_one(found, name)

    def _remove_empty_folders(self, found: _Found) -> None:
        """Removes the folders that are left empty."""
        output = found.output
        if within(output.real, self._noted.workspace):
            for name, status in reversed(found.new.items()):
                if stat.S_ISDIR(status.st_mode) and name not in output.done:
                    with contextlib.suppress(OSError):
                        os.rmdir(output.source(name))
        if os.path.islink(output.path) and not os.path.exists(output.path) and self._is_inside(output.path):
            remove_file(output.path)

    def _describe(self, everything: list[OutputPath]) -> Part:
        trial, digester = self._noted.trial, self._digester
        for output in everything:
            digester.add_tree(output.number, trial, output.keep, skips_trials=self._is_worker and not trial)
        has_own_copies = digester.break_hard_links()
        earlier = [(number, name, path) for number, name, path in read_json(self._folder.file(IN_PLACE)) or ()]
        digester.add_in_place(dict.fromkeys([*(() if self._is_worker else earlier), *self._left]))
        if self._left or not has_own_copies:  # The workspace is then kept as it is until the outputs are delivered.
            write_json(self._folder.file(IN_PLACE), list(dict.fromkeys([*earlier, *self._left])))
        return digester.part


def _linked(source: str, target: str) -> bool:
    try:
        remove_file(target)
        os.link(source, target)
    except OSError:
        return False
    return True


def _moved(source: str, target: str) -> bool:
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.rename(source, target)
    except OSError:
        return False
    return True
