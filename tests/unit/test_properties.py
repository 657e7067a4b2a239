"""Invariants of the pure parts, over generated cases."""

import os
import tempfile

from hypothesis import given, settings
from hypothesis import strategies as st

from farcast.data.merging import OutputFile, merge
from farcast.runner.protocol import journal
from farcast.runner.protocol import manifest as manifests
from farcast.runner.resources.leases import plan
from farcast.runner.shared.masking import Masker

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@seeded
@given(st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3), st.lists(st.text("abc ", max_size=6)))
def test_masking_does_not_depend_on_where_reads_cut(secrets, reads):
    whole, pieces = Masker(secrets), Masker(secrets)
    expected = whole.feed("".join(reads).encode()) + whole.finish()
    assert b"".join(pieces.feed(read.encode()) for read in reads) + pieces.finish() == expected
    assert not any(secret.encode() in expected for secret in secrets)


@seeded
@given(
    st.lists(st.tuples(st.sampled_from([1, 2, 3]), st.text("a\n", min_size=1, max_size=8))),
    st.integers(0, 6),
    st.integers(0, 11),
)
def test_a_torn_journal_gives_its_whole_frames_and_their_tail(written, lines, torn):
    data = b"".join(part for kind, text in written for part in journal.frame(kind, text.encode()))
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(data + b"".join(journal.frame(1, b"cut"))[:torn])
        assert journal.whole_length(file.fileno()) == len(data)
        offset, skip, _ = journal.tail_start(file.fileno(), lines)
        rest = journal.frames(journal.read_frames(file.fileno(), offset))
        tail = b"".join(bytes(body) for kind, body in rest if kind != journal.EVENT)[skip:]
    output = "".join(text for kind, text in written if kind != journal.EVENT).splitlines(keepends=True)
    assert tail.decode() == "".join(output[-lines:] if lines else [])


MANIFESTS = st.dictionaries(
    st.binary(min_size=1, max_size=3).filter(lambda path: b"\0" not in path), st.sampled_from([b"644 a 1", b"755 b 2"])
)


@seeded
@given(MANIFESTS, MANIFESTS)
def test_a_manifest_travels_as_its_difference(old, new):
    changes = manifests.decode(manifests.encode(manifests.difference(old, new)))
    assert manifests.patched(old, changes) == new


@seeded
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 8)), min_size=1, max_size=8))
def test_the_oldest_job_can_always_go_and_nothing_is_leased_twice(demands):
    tickets = [
        {
            "folder": str(place),
            "priority": place,
            "held": None,
            "gpus": gpus,
            "eligible": [0, 1, 2, 3],
            "cpus": cpus,
            "memory": 0,
            "claims": {},
        }
        for place, (gpus, cpus) in enumerate(demands)
    ]
    going = {
        int(folder): share
        for folder, share in plan(tickets, {"cpus": 8, "memory": 1}).items()
        if isinstance(share, list)
    }
    leased = [index for share in going.values() for index in share]
    assert 0 in going
    assert len(leased) == len(set(leased)) == sum(demands[place][0] for place in going)
    assert sum(demands[place][1] for place in going) <= 8


NAMES = st.sampled_from(["a", "b", "a/b", "a/b/c", "node-1", "node-1/a", "node-2/a"])


@seeded
@given(st.dictionaries(st.tuples(st.integers(0, 2), NAMES), st.sampled_from("xy")))
def test_merging_keeps_every_distinct_file_at_a_path_of_its_own(contents):
    files = {OutputFile(source, 0, name, 0o644, 1, 0, None, text): text for (source, name), text in contents.items()}
    names = merge(list(files), ["/out"], ["node-0", "node-1", "node-2"])
    assert {(file.name, files[file]) for file in names} == {(file.name, text) for file, text in files.items()}
    paths = sorted(names.values())
    assert len(set(paths)) == len(paths)
    assert not any(os.path.commonpath([path, other]) == path for path in paths for other in paths if other != path)


def test_each_line_of_a_secret_is_masked_however_short():
    masker = Masker(["me\r\n  pin   42\n", '{\n"k": 7\n}'])
    assert masker.feed(b'me pin 42 {"k": 7} {}') + masker.finish() == b"*** *** {***} {}"
