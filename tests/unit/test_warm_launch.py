"""A warm launch looks at little more than the edit. Random edits on both sides must still give the right workspace."""

import contextlib
import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import msgspec
import pytest

from farcast.data import selection
from farcast.data.git import files as git_files
from farcast.data.listing import Exclusions, list_workdir
from farcast.data.rules import IgnoreFiles
from farcast.data.snapshots import Snapshots
from farcast.model.job import Workdir
from farcast.runner.job import surveying, workspace
from farcast.runner.protocol import manifest as manifests
from farcast.runner.shared import blocks
from farcast.runner.shared.files import replace_file
from farcast.runner.shared.objects import Objects
from farcast.runner.storage import inputs, sync
from farcast.runner.storage.root import Root
from farcast.runner.storage.survey import Survey
from farcast.runner.storage.sync import Syncer

NAMES = [f"{folder}{name}" for folder in ("", "a/", "b/", "a/c/") for name in ("x", "y", "x y", "? z")]
TICK = 0.025
"""The client reads a file again if it is younger than this."""


def git(top, *words):
    who = ("-c", "user.name=t", "-c", "user.email=t@example.org")
    return subprocess.run(["git", *who, *words], cwd=top, capture_output=True, check=False).stdout


def contents(top):
    """The plain model: it reads everything."""
    paths = (path for path in top.rglob("*") if path.relative_to(top).parts[0] != ".git")
    return {
        str(path.relative_to(top)): os.readlink(path) if path.is_symlink() else (path.read_bytes(), os.access(path, 1))
        for path in paths
        if path.is_symlink() or path.is_file()
    }


def edit(draw, top):
    path, other = top / draw.choice(NAMES), top / draw.choice(NAMES)
    with contextlib.suppress(OSError):
        match draw.choice(["write", "write", "sneak", "sneak", "remove", "mode", "move", "link", "swap", "clear"]):
            case "write":
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
                path.write_bytes(draw.randbytes(draw.choice([0, 4, 4, 9])))
            case "sneak":
                before = path.stat()
                path.write_bytes(draw.randbytes(before.st_size))
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            case "remove":
                path.unlink()
            case "mode":
                path.chmod(path.stat().st_mode ^ 0o111)
            case "move":
                path.rename(other)
            case "link":
                path.unlink()
                path.symlink_to("nothing")
            case "swap" if (top / "b").exists():
                for old, new in (("a", "t"), ("b", "a"), ("t", "b")):
                    (top / old).rename(top / new)
            case "clear":
                shutil.rmtree(top / "a/c")


class Project:
    def __init__(self, folder):
        self.top, self.store = folder / "project", str(folder / "snapshots")
        for name in NAMES:
            (self.top / name).parent.mkdir(parents=True, exist_ok=True)
            (self.top / name).write_text(name.ljust(8))
        for words in (["init"], ["add", "."], ["commit", "-m", "files"]):
            git(self.top, *words)
        time.sleep(TICK)

    def take(self):
        """Each snapshot is taken as by a new command."""
        self.snapshots = Snapshots(self.store, print)
        cache = self.snapshots.stat_cache(str(self.top))
        self.listing = list_workdir(cache, Workdir(path="."), Exclusions([], {}), "", print)
        return self.snapshots.take(cache, self.listing)

    def examined(self):
        return set(self.listing.files.examined)


@pytest.mark.parametrize("seed", range(6))
def test_the_workspace_is_the_project_after_any_edits_to_either(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(blocks, "_SIZE", 150)
    monkeypatch.setattr(selection, "_RUN", 3)
    monkeypatch.setattr(sync, "_WRITING", seed % 2)  # With 0, the ledger is saved as seldom as it can be.
    draw, project, work = random.Random(seed), Project(tmp_path), tmp_path / "work"
    objects, held, encoded, placed = Objects(project.store), None, b"", set()
    work.mkdir()
    (ledger := tmp_path / "ledger").write_bytes(manifests.encode({}))

    for _ in range(20):
        for folder in draw.choices([project.top, work], k=draw.randrange(6)):
            edit(draw, folder)
        for words in draw.choice([[], [], [["add", "-A"]], [["add", "-A"], ["commit", "-m", "edit"]], [["stash"]]]):
            git(project.top, *words)
        time.sleep(draw.choice([0, TICK, TICK]))
        snapshot, wanted, left = project.take(), contents(project.top), contents(work)
        whole = objects.encoded_manifest(snapshot.id)
        parts = blocks.Blocks(encoded).patched(project.snapshots.difference(held, snapshot.id)) if held else [whole]
        encoded = b"".join(parts)
        assert manifests.digest_of(encoded) == snapshot.id
        assert snapshot.files == len(wanted)
        assert snapshot.bytes == sum((project.top / name).lstat().st_size for name in wanted)
        assert project.listing.dirty == bool(git(project.top, "status", "--porcelain"))
        due = (survey := Survey(str(work), str(ledger))).due(encoded)
        syncer = Syncer(objects, str(work), str(ledger), lambda: None, own=True, only=(survey.ledger, due))
        syncer.place(manifests.patched({}, due))
        assert contents(work) == {name: left[name] for name in left.keys() - placed} | wanted
        held, placed = snapshot.id, wanted.keys()


@pytest.mark.parametrize("seed", range(4))
def test_blocks_agree_with_dictionaries_even_where_paths_look_like_entries(monkeypatch, seed):
    draw = random.Random(seed)
    words = [b"a", b"aa", b"ab", b"b", b"ba", b"c", b"cc", b"d"]

    def rows():
        return {path: draw.choice(words[:3]) for path in draw.sample(words, draw.randrange(9))}

    for _ in range(1000):
        monkeypatch.setattr(blocks, "_SIZE", draw.randrange(1, 12))
        monkeypatch.setattr(blocks, "_REACH", draw.choice([5, 100]))
        old, new = rows(), rows()
        new = draw.choice([new, old | dict(list(new.items())[:1]), dict(list(old.items())[1:])])
        cut, changes = blocks.Blocks(manifests.encode(old)), manifests.difference(old, new)
        assert cut.part(words) == old
        assert list(cut) == sorted(old)
        start = draw.choice([b"", *words])
        assert cut.starting_with(start) == {path: entry for path, entry in old.items() if path.startswith(start)}
        assert cut.difference(manifests.encode(new)) == changes
        assert b"".join(cut.patched(changes)) == manifests.encode(new)


@pytest.mark.parametrize("seed", range(4))
def test_a_warm_snapshot_is_the_cold_one_whatever_happens_to_ignore_files_and_links(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(selection, "_RUN", 3)
    draw, project = random.Random(seed), Project(tmp_path)
    for number in range(25):
        edit(draw, project.top)
        path = project.top / draw.choice(["", "a", "b", "a/c"]) / draw.choice([".farcastignore"] * 3 + [".gitignore"])
        with contextlib.suppress(OSError):
            if lines := draw.sample(["x", "!x", "y", "c/", "!c/", "a", "/b", "link", ".*"], draw.choice([0, 1, 2])):
                path.write_text("\n".join(lines))
            else:
                path.unlink()
        if draw.random() < 0.3:
            (link := project.top / "link").unlink(missing_ok=True)
            link.symlink_to(draw.choice(["a", "a/c", project.top / "b", project.top / "a/x"]))
        time.sleep(TICK)
        warm, store, project.store = project.take(), project.store, str(tmp_path / f"cold{number}")
        assert warm == project.take()
        project.store = store


def test_files_that_an_ignore_file_leaves_out_or_has_passed_cost_nothing_more(tmp_path, monkeypatch):
    project, asked = Project(tmp_path), []
    (project.top / ".farcastignore").write_text("b/\n")
    time.sleep(TICK)
    project.take()
    (project.top / "a/x").write_text("edited")
    for owner, name in ((IgnoreFiles, "verdict"), (os, "lstat")):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, real=real, name=name, **k: asked.append((name, a[-1])) or real(*a, **k)
        )
    project.take()
    assert {path for name, path in asked if name == "verdict"} == {b"a", b"b", b"a/x"}
    assert [path for _, path in asked if os.fsencode(path).endswith(b"b/x")] == []


@pytest.mark.parametrize("seed", range(2))
def test_sorted_lists_are_split_as_sets_are(monkeypatch, seed):
    draw = random.Random(seed)
    for _ in range(1000):
        monkeypatch.setattr(selection, "_RUN", draw.randrange(1, 5))
        paths, known = (
            sorted(draw.choices(range(9), k=draw.randrange(9))),
            sorted(draw.sample(range(9), draw.randrange(9))),
        )
        assert selection.split(paths, known) == (
            sorted({*paths} & {*known}),
            [one for one in paths if one not in known],
        )


def test_a_small_edit_leaves_a_large_ledger_as_it_is_and_a_setups_edit_is_still_kept(tmp_path):
    objects, work, ledger = Objects(str(tmp_path / "objects")), tmp_path / "work", tmp_path / "ledger"
    digest = manifests.digest_of(b"new")
    objects.add_contents({digest: b"new"})
    files = dict.fromkeys((b"%d" % number for number in range(2000)), b"644 %s 0" % manifests.digest_of(b"").encode())

    def syncer(only=None):
        return Syncer(objects, str(work), str(ledger), lambda: None, own=True, only=only)

    syncer().place(files)
    time.sleep(TICK)
    syncer().place(files)
    before, files[b"7"] = ledger.read_bytes(), b"644 %s 3" % digest.encode()
    due = (survey := Survey(str(work), str(ledger))).due(manifests.encode(files))
    syncer((survey.ledger, due)).place(due)
    assert ((work / "7").read_text(), ledger.read_bytes()) == ("new", before)
    (work / "7").write_text("by setup")
    (adopting := syncer()).adopt(adopting.changed(files))
    syncer().place(files)
    assert (work / "7").read_text() == "by setup"


def test_git_lists_unmerged_and_sparse_files_as_tracked(tmp_path):
    top = Project(tmp_path).top
    for branch in ("one", "two"):
        git(top, "checkout", "-b", branch, *(["one~"] if branch == "two" else []))
        (top / "x").write_text(branch)
        git(top, "commit", "-am", branch)
    git(top, "merge", "one")
    git(top, "update-index", "--skip-worktree", "y")
    (top / "H new").touch()
    found = git_files(bytes(top))
    assert (sorted(map(os.fsdecode, found.tracked)), found.untracked) == (sorted([*NAMES, "x", "x"]), [b"H new"])


def test_a_manifest_of_more_blocks_than_one_write_takes_is_stored_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_SIZE", 1)
    rows, objects = {b"%d" % number: b"644 0 0" for number in range(3000)}, Objects(str(tmp_path))
    objects.add_manifest("new", *blocks.Blocks(manifests.encode(rows)).patched({b"7": b"755 0 0"}))
    assert objects.manifest("new") == rows | {b"7": b"755 0 0"}


@pytest.mark.parametrize("seed", range(2))
def test_inputs_displace_the_same_code_with_a_survey_as_without(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(blocks, "_SIZE", 30)
    draw, root = random.Random(seed), Root(str(tmp_path))
    (ledger := tmp_path / "ledger").write_bytes(manifests.encode({}))
    survey = Survey(str(tmp_path), str(ledger))

    def snapshot(names):
        encoded = manifests.encode({name.encode(): b"644 %d 1" % draw.randrange(3) for name in names})
        root.objects.add_manifest(digest := manifests.digest_of(encoded), encoded)
        return digest

    for _ in range(200):
        given = [
            {"path": path, "snapshot": snapshot(draw.choice([["."], draw.sample(NAMES, 3)]))}
            for path in draw.sample([".", "a", "a/c", "a/x", "x/deep/er", "new", "~/outside"], draw.randrange(4))
        ]
        spec = {"snapshot": snapshot(draw.sample(NAMES, 9)), "inputs": given}
        assert inputs._due(root, spec, survey, set())[0] == inputs._due(root, spec, None, set())[0]


def test_only_the_edited_file_is_examined(tmp_path):
    project = Project(tmp_path)
    project.take()
    (project.top / "a/x").write_text("edited")
    project.take()
    assert project.examined() == {b"a/x"}


def test_a_stat_cache_of_version_1_still_spares_the_reading(tmp_path):
    project = Project(tmp_path)
    (project.top / "link").symlink_to("x")
    first, files = project.take(), {}
    for path, entry in project.snapshots.manifest(first.id).items():
        found = (project.top / path.decode()).lstat()
        files[path] = (found.st_mtime_ns, found.st_ctime_ns, found.st_size, entry)
    (cache,) = (path for path in Path(project.store, "caches").iterdir() if not path.suffix)
    cache.write_bytes(msgspec.msgpack.encode([1, first.id, files]))
    assert project.take() == first
    assert project.examined() == {b"link"}


@pytest.mark.parametrize("meanwhile", ["nothing", "another job", "a long wait", "a new ledger"])
def test_a_survey_holds_only_for_the_next_job_and_only_for_a_moment(tmp_path, monkeypatch, meanwhile):
    root = Root(str(tmp_path))

    def run(name):
        taken = workspace.Workspace.take(folder := root.job(name), {"cluster": "c", "project": "p", "snapshot": None})
        os.makedirs(folder.path)
        Path(folder.file("events.jsonl")).write_text('{"event": "ended", "time": 1}\n')
        taken.lock.release()
        return taken

    (ledger := Path(run("first").ledger)).write_bytes(manifests.encode({b"deleted": b"1 644 0 0"}))
    surveying.survey(root, "c")
    surveyed = dict(workspace._surveys)
    if meanwhile == "another job":
        run("other")
        workspace._surveys.update(surveyed)  # That job had a process of its own.
    if meanwhile == "a long wait":
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 60)
    wanted = manifests.encode({b"deleted": b"644 0 0"})
    if meanwhile == "a new ledger":
        replace_file(str(ledger), manifests.encode({}))
    survey = (taken := run("next")).take_survey()
    assert (survey and survey.due(wanted)) == ({b"deleted": b"644 0 0"} if meanwhile == "nothing" else None)
    assert taken.take_survey() is None
