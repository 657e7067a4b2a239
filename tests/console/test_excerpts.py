"""Reading a journal in pieces, and thinning samples, lose nothing."""

import tempfile

from hypothesis import given, settings
from hypothesis import strategies as st

from farcast.runner import sampling
from farcast.runner.protocol import journal
from farcast.runner.shared import excerpts

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@seeded
@given(st.text("aB é€😀\n\r", max_size=200), st.lists(st.integers(0, 400), max_size=12), st.integers(16, 80))
def test_a_log_reads_the_same_forwards_backwards_and_by_search(text, cuts, limit):
    data, bounds = text.encode(), [0, *sorted(cuts), None]
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        for index, start in enumerate(bounds[:-1]):
            file.write(b"".join(journal.frame(1 + index % 2, data[start : bounds[index + 1]])))
            file.write(b"".join(journal.frame(journal.EVENT, b'{"event": "ab"}')))

        def walk(action, onwards, size):
            answer = {"more": True, onwards: None}
            while answer["more"]:
                answer, piece = excerpts.answer(file.name, action, answer[onwards], size, "Ab")
                yield answer, piece

        assert "".join(piece.decode() for _, piece in walk("after", "end", limit)) == text
        assert b"".join(reversed([piece for _, piece in walk("before", "start", limit)])) == data
        matches = [match for answer, _ in walk("search", "end", 2) for match in answer["matches"]]
        assert [line for _, line in matches] == [line for line in text.splitlines() if "aB" in line]
        for place, line in matches:
            assert excerpts.answer(file.name, "after", place, 1000)[1].decode().startswith(line)


@seeded
@given(st.lists(st.tuples(st.integers(1, 100), st.integers(0, 64), st.integers(0, 99)), min_size=1, max_size=60))
def test_thinning_keeps_the_work_done_and_the_peak(rows):
    samples, clock = [], 0
    for seconds, cpus, memory in rows:
        clock += seconds
        samples.append(
            {"time": clock, "seconds": seconds, "cpus": cpus, "memory": memory, "gpus": {"0": [cpus, memory]}}
        )
    thinned = sampling.thinned(samples, 5)
    assert len(thinned) <= 5
    assert abs(sum(one["cpus"] * one["seconds"] for one in thinned) - sum(a * b for a, b, _ in rows)) <= clock / 1000
    assert max(one["memory"] for one in thinned) == max(row[2] for row in rows)
    assert all(one["gpus"]["0"] == [one["cpus"], one["memory"]] for one in thinned)
