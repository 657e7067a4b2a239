"""What the typed client makes of the events and records that this runner, an older one or a newer one has written."""

import contextlib
import json
import re
import subprocess
import sys
import tarfile
import typing

import msgspec
import pytest

from driver import eventually
from farcast.model.errors import InfrastructureError
from farcast.runner.agent.server import Agent
from farcast.runner.protocol import events
from farcast.runner.protocol.trial_records import TrialRecord
from farcast.transport import agent, bootstrap, session
from farcast.transport.events import decode_events
from farcast.transport.local import LocalRoute
from farcast.transport.session import Sessions
from lab import CHECKOUT

OUTCOME = {"cause": "failure", "exit_code": 3, "message": "run exited with status 3", "node": 0}
RELEASED = [
    {"event": "queued", "message": "waiting for 1 GPU"},
    {"event": "arrived", "attempt": 1, "host": "cn1"},
    {"event": "started", "attempt": 1, "gpus": None, "workspace": "/w"},
    {"event": "phase", "phase": "driver", "attempt": 1, "addresses": ["10.0.0.1"], "desk": 20001, "client": 20002},
    {"event": "notice", "message": "could not end these processes of the job: 7"},
    {"event": "ray", "what": "wanted", "worker": 2, "attempt": 1, "group": 0, "replaces": None}
    | {"leader": "10.0.0.1", "ports": [20000, 29999], "timeout": 30},
    {"event": "trial", "number": 4, "attempt": 1},
    {"event": "uploading"},
    {"event": "stopping"},
    *({"event": name, "attempt": 1, **OUTCOME} for name in ("retrying", "interrupted", "decided")),
    {"event": "ended", "attempt": 1, **OUTCOME, "files": 1, "bytes": 2, "paused": None}
    | {"uploaded": [{"to": "s3://bucket/out", "files": 1, "bytes": 9}]},
]
"""One event of each name, with every key that release 0.1.0 writes."""


def stored_lines(name):
    for archive in (CHECKOUT / "tests/stored").glob("*.tar.xz"):
        with tarfile.open(archive) as stored:
            for member in stored:
                if member.name.endswith(f"/{name}"):
                    yield from map(json.loads, filter(None, stored.extractfile(member).read().splitlines()))


def test_every_event_of_the_released_runner_decodes_with_all_its_keys():
    written = [event | {"time": 1.5} for event in RELEASED]
    assert {event["event"] for event in written} == set(typing.get_args(events.EventName))
    assert decode_events(written) == written


def test_the_events_and_trials_in_stored_node_folders_decode_unchanged():
    written, trials = list(stored_lines("events.jsonl")), list(stored_lines("trials.jsonl"))
    assert {"started", "phase", "decided", "ended"} <= {event["event"] for event in written}
    assert decode_events(written) == written
    assert {None, "succeeded", "failure"} <= {trial["cause"] for trial in trials}
    assert msgspec.convert(trials, list[TrialRecord]) == trials


def test_events_and_keys_of_a_newer_runner_are_skipped():
    known = {"event": "phase", "time": 1.5, "phase": "run"}
    assert decode_events([{"event": "checkpointed", "time": 1.0}, known | {"step": 7}]) == [known]


def test_a_malformed_event_is_reported_and_never_taken_for_an_ending():
    with pytest.raises(InfrastructureError, match="missing required field `cause`"):
        decode_events([{"event": "ended", "exit_code": 0, "message": "", "node": None, "files": 0}])


def test_the_client_sends_exactly_the_requests_that_the_agent_handles():
    with open(agent.__file__) as source:
        sent = set(re.findall(r'\.(?:_ask|_ask_aloud|_send|tell)\("(\w+)"', source.read()))
    elsewhere = {"batch", "keep"}  # `LoginClient` sends the first, and a pod's bundle holds the second.
    assert sent | elsewhere == {name for name in vars(Agent) if not name.startswith("_")}


def test_a_loader_that_gets_no_request_writes_nothing(tmp_path):
    command = [sys.executable, bootstrap.PYTHON_FLAGS, "-c", bootstrap.program()]
    done = subprocess.run(command, input=bootstrap.greeting(str(tmp_path / "node")), capture_output=True, check=False)
    assert (done.stdout, done.stderr, list(tmp_path.iterdir())) == (b"", b"", [])


def test_a_request_goes_to_the_agent_that_was_started_ahead(tmp_path, monkeypatch):
    route = LocalRoute(str(tmp_path / "node"))
    for _ in ("without the runner", "with it"):
        with contextlib.closing(Sessions()) as sessions, monkeypatch.context() as patch:
            sessions.open_ahead(route)
            patch.delattr(LocalRoute, "open")
            assert agent.AgentClient(sessions, route).holding() == []


def test_an_agent_that_was_started_ahead_in_vain_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "_AHEAD_FOR", 0)
    route = LocalRoute(str(tmp_path))
    channels, opened = [], LocalRoute.open
    monkeypatch.setattr(
        LocalRoute, "open", lambda *given, **keys: channels.append(opened(*given, **keys)) or channels[0]
    )
    with contextlib.closing(Sessions()) as sessions:
        sessions.open_ahead(route)
        eventually(lambda: channels[0]._process.returncode is not None)
