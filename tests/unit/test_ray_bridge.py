"""What keeps the bridge on a node of a Ray cluster, and so keeps the autoscaler from taking that node."""

import pytest

from farcast.runner.ray.bridge import holds_results

STARTED, TORN = '{"event": "started", "attempt": 1}\n', '{"event": "notice", "mess\n'


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (STARTED, True),
        (STARTED + '{"event": "ended", "files": 2}\n', True),
        (STARTED + '{"event": "ended", "files": 0}\n', False),
        (STARTED + TORN + '{"event": "ended", "files": 2}\n', True),
        (STARTED + TORN + '{"event": "ended", "files": 0}\n', False),
    ],
)
def test_a_node_is_held_for_undelivered_results_even_if_a_full_disk_has_torn_an_event(tmp_path, events, expected):
    (folder := tmp_path / "jobs/job-1-0").mkdir(parents=True)
    (folder / "spec.json").write_text("{}")
    (folder / "events.jsonl").write_text(events)
    assert holds_results(str(tmp_path)) is expected
