"""`decide`: a table of its transitions, and its invariants when observations, cancels and crashes come in any order."""

import random
from typing import get_args

import pytest
from msgspec.structs import replace

from farcast.lifecycle.state import observations as seen
from farcast.lifecycle.state.assess import assess
from farcast.lifecycle.state.decide import Cancel, Notify, Relaunch, Release, Submit, decide, wants_retry
from farcast.model.job import Retry
from farcast.model.launch import Launch, NodeReport, RankPlacement, Target
from farcast.model.record import END_STATES, TRANSITIONS, EndCode, JobRecord, Now, PauseCode, WaitCode

NOW = Now(1000, 1000)
SSH, RETRIES = seen.Rules(), seen.Rules(retry=Retry(attempts=3))
DELAYS = seen.Rules(retry=Retry(attempts=3, delay=60))
RENTED = seen.Rules(retry=Retry(attempts=3), holds_nodes=True, keeps_files=False)


def launch(attempt=1, nodes=1, **more):
    places = tuple(RankPlacement(host=f"host{rank}") for rank in range(nodes))
    return Launch(
        job="j", attempt=attempt, target=Target("t", "ssh"), cluster="c", seats=places, priority=0, token="", **more
    )


def record(state, **more):
    more = {"launch": launch(submitted=True), **more}
    return JobRecord(id="j", project="p", created=0, target="t", state=state, **more)


def node(stage, attempt=1, time=1000):
    events = [
        {"event": "queued", "message": "waiting for a GPU"},
        {"event": "started", "attempt": attempt},
        {"event": "phase", "phase": "run"},
    ]
    return NodeReport(
        [event | {"time": time} for event in events[: ("queued", "starting", "running").index(stage) + 1]]
    )


def ended(cause, exit_code=None, *, stage="running", attempt=1, time=1000, files=0, **more):
    ending = {"event": "ended", "time": time, "cause": cause, "exit_code": exit_code, "message": cause, "node": 0}
    return NodeReport([*node(stage, attempt, time).events, ending | {"attempt": attempt, "files": files, **more}])


def says(*reports, rules=SSH):
    """The nodes of the record's own launch give these reports."""
    return lambda record: seen.Reports(record.launch, reports, rules)


SILENT, NO_FOLDER = NodeReport(unreachable="no answer"), NodeReport()
LOST = assess(launch(), [ended("lost")])
NEW = record("queued", launch=launch())
QUEUED, STARTING, RUNNING = record("queued"), record("starting"), record("running")
PAIR = record("running", launch=launch(nodes=2, submitted=True))
RETRYING = record("queued", code="retry_delay", noticed=NOW)
OVERDUE = replace(RETRYING, noticed=Now(0, 0))
DONE = record("succeeded", code="succeeded", launch=launch(submitted=True, ended=True), outputs="waiting")
DELIVERED = replace(DONE, outputs="delivered")
KEPT = replace(DONE, launch=replace(DONE.launch, kept=True))
DRIVEN, BARRED = replace(RUNNING, controller="c"), replace(RUNNING, may_relaunch=False)
SECOND = seen.Relaunched(launch(2, earlier=1), LOST, RETRIES)


def cancelled(record):
    return replace(record, cancel=True)


def blocked(code):
    return seen.RetryBlocked(1, LOST, RETRIES, code, "why")


TABLE = {
    # Each row has the record, the observation, the fields afterwards, and the actions.
    "a new job is handed over": (NEW, says(NO_FOLDER), {"state": "queued"}, "Submit"),
    "a new job that is cancelled is not": (cancelled(NEW), says(NO_FOLDER), {"state": "queued"}, "Cancel"),
    "a hand-over waits for a silent node": (NEW, says(SILENT), {"unreachable": "no answer"}, ""),
    "a hand-over that its command did not record is found": (NEW, says(node("queued")), {"launch": QUEUED.launch}, ""),
    "pending nodes block a hand-over": (
        NEW,
        seen.HandOverBlocked(1, "nodes_pending", ""),
        {"code": "nodes_pending"},
        "",
    ),
    "so does a secret": (NEW, seen.HandOverBlocked(1, "missing_secret", ""), {"code": "missing_secret"}, ""),
    "a hand-over lifts the block": (
        replace(NEW, code="nodes_pending"),
        seen.HandedOver(QUEUED.launch),
        {"code": None, "launch": QUEUED.launch},
        "",
    ),
    "a refusal fails it": (NEW, seen.Withdrawn("not_submitted", ""), {"state": "failed", "code": "not_submitted"}, ""),
    "a forced cancel": (RUNNING, seen.Withdrawn("given_up", ""), {"state": "cancelled", "code": "given_up"}, ""),
    **{
        f"from {before.state} to {stage}": (before, says(node(stage)), {"state": stage, "code": None}, "")
        for before in (QUEUED, STARTING, RUNNING)
        for stage in ("queued", "starting", "running")
    },
    **{
        f"from {before.state} by {cause}": (
            before,
            says(ended(cause)),
            {"state": state, "code": cause, "open": False, "ended": 1000},
            "Notify",
        )
        for before in (QUEUED, STARTING, RUNNING)
        for cause, state in {
            "succeeded": "succeeded",
            "failure": "failed",
            "out_of_memory": "failed",
            "stall": "failed",
            "node_failure": "failed",
            "preemption": "failed",
            "infrastructure": "failed",
            "timeout": "timed_out",
            "cancelled": "cancelled",
            "lost": "lost",
            "skipped": "skipped",
        }.items()
    },
    "a newer runner's cause": (RUNNING, says(ended("meteor")), {"state": "failed", "code": "infrastructure"}, "Notify"),
    "a folder that is gone": (RUNNING, says(NO_FOLDER), {"state": "lost"}, "Notify"),
    "silence is no end": (RUNNING, says(SILENT), {"state": "running", "unreachable": "no answer"}, ""),
    "nor is a missing plugin": (RUNNING, seen.Unreachable("why"), {"state": "running", "unreachable": "why"}, ""),
    "one node has ended": (PAIR, says(ended("succeeded", 0), node("running")), {"state": "running"}, ""),
    "a silent node keeps it open": (PAIR, says(ended("failure", 3), SILENT), {"exit_code": 3, "open": True}, "Notify"),
    "a listing notes when it asked": (DONE, seen.Asked(), {"asked": 1000}, ""),
    "a cancel is recorded": (RUNNING, seen.CancelRequested(), {"state": "running", "cancel": True}, ""),
    "purged files are sent again": (
        STARTING,
        says(NodeReport([*node("starting").events, {"event": "notice", "lacks_files": True}])),
        {"state": "starting"},
        "Resend",
    ),
    "a first node that was cancelled before it met the others does not leave them waiting": (
        replace(PAIR, state="queued"),
        says(NodeReport(ended("cancelled").events[-1:]), NodeReport([])),
        {"state": "running"},
        "Cancel",
    ),
    "and passed on": (cancelled(RUNNING), says(node("running")), {"state": "running"}, "Cancel"),
    "a cancel that came too late": (cancelled(RUNNING), says(ended("succeeded", 0)), {"state": "succeeded"}, "Notify"),
    "a cancel after the end": (DONE, seen.CancelRequested(), {"state": "succeeded", "cancel": False}, ""),
    "an end stands": (DONE, says(NO_FOLDER), {"state": "succeeded", "outputs": "waiting"}, ""),
    "a lost node is retried": (RUNNING, says(ended("lost"), rules=RETRIES), {"state": "queued"}, "Relaunch"),
    "the node's own retries are on record before it is deleted": (
        RUNNING,
        says(ended("lost", attempt=2), rules=RENTED),
        {"attempts": 2},
        "Relaunch",
    ),
    "after the delay": (RUNNING, says(ended("lost"), rules=DELAYS), {"code": "retry_delay", "due": 60}, ""),
    "but not after a cancel": (
        cancelled(RETRYING),
        says(ended("lost"), rules=DELAYS),
        {"state": "cancelled"},
        "Notify",
    ),
    "nor after the last attempt": (RUNNING, says(ended("lost", attempt=3), rules=RETRIES), {"state": "lost"}, "Notify"),
    "a runner retries a script itself": (RUNNING, says(ended("failure", 1), rules=RETRIES), {"exit_code": 1}, "Notify"),
    "a retry waits for results": (
        PAIR,
        says(ended("lost"), SILENT, rules=RENTED),
        {"code": "silent_node", "due": 120},
        "",
    ),
    "and for a stopped node": (OVERDUE, blocked("stopped_node"), {"state": "queued", "code": "stopped_node"}, ""),
    "and for nodes": (RETRYING, blocked("no_nodes"), {"state": "queued", "code": "no_nodes"}, ""),
    "for a while": (OVERDUE, blocked("no_nodes"), {"state": "lost"}, "Notify"),
    "a retry that can never run": (RETRYING, blocked(None), {"state": "lost"}, "Notify"),
    "a retry gives a node up": (PAIR, seen.Vacating(1, (1,)), {"launch": replace(PAIR.launch, silent=(1,))}, ""),
    "a new launch": (RETRYING, SECOND, {"state": "queued", "code": None, "attempts": 2, "launch": SECOND.launch}, ""),
    "is refused after a cancel": (cancelled(RETRYING), SECOND, {"attempts": 1, "launch": RETRYING.launch}, ""),
    "late news of the old one": (
        record("running", launch=launch(2, submitted=True)),
        seen.Reports(RUNNING.launch, [NO_FOLDER], SSH),
        {"state": "running"},
        "",
    ),
    "nodes go at the end": (RUNNING, says(ended("succeeded"), rules=RENTED), {"open": True}, "Notify Release"),
    "not with outputs": (RUNNING, says(ended("succeeded", files=1), rules=RENTED), {"outputs": "waiting"}, "Notify"),
    "until those are here": (DELIVERED, says(ended("succeeded", files=1), rules=RENTED), {"open": True}, "Release"),
    "a Ray head goes last": (DELIVERED, says(SILENT, rules=replace(RENTED, has_workers=True)), {"due": 0.2}, ""),
    "a release closes the job": (DELIVERED, seen.Released(1), {"open": False}, ""),
    "a controller's copy frees the nodes": (KEPT, says(ended("succeeded", files=1), rules=RENTED), {}, "Release"),
    "once it is made": (DONE, seen.Kept(1), {"launch": KEPT.launch, "outputs": "waiting"}, ""),
    "only a controller drives its job": (DRIVEN, says(ended("lost"), rules=RETRIES), {"state": "running"}, ""),
    "a lost controller's launch is followed": (RUNNING, seen.LaunchFound(launch(2)), {"attempts": 2}, ""),
    "one that cannot be found bars others": (RUNNING, seen.NoMoreLaunches(), {"may_relaunch": False}, ""),
    "so the job ends": (BARRED, says(ended("lost"), rules=RETRIES), {"state": "lost"}, "Notify"),
    "a follower claims the outputs": (RUNNING, seen.Attended(present=True), {"attended": True}, ""),
    "and is looked for at the end": (
        replace(RUNNING, attended=True),
        says(ended("succeeded", files=1)),
        {"outputs": "waiting"},
        "Notify CheckFetchers",
    ),
    "a dead follower": (replace(DONE, attended=True), seen.Abandoned(), {"pause_code": "follower_gone"}, "Notify"),
    "a fetch begins": (DONE, seen.FetchBegan(), {"fetching": True}, ""),
    "and dies": (replace(DONE, fetching=True), seen.Abandoned(), {"pause_code": "fetch_interrupted"}, "Notify"),
    "or fails": (DONE, seen.FetchFailed("disk full."), {"pause_code": "fetch_failed", "paused": "disk full"}, "Notify"),
    "a second copy that fails pauses nothing": (DELIVERED, seen.FetchFailed("disk full"), {"pause_code": None}, ""),
    "an upload fails": (
        RUNNING,
        says(ended("succeeded", files=1, paused="no")),
        {"pause_code": "upload_failed"},
        "Notify",
    ),
    "a fetch ends the pause": (
        replace(DONE, pause_code="fetch_failed", paused="disk full"),
        seen.Fetched("delivered", began=990),
        {"outputs": "delivered", "pause_code": None, "paused": None, "fetched": (990, 1000)},
        "Notify",
    ),
    "a later job overwrites the outputs": (DELIVERED, seen.Replaced(), {"outputs": "replaced"}, ""),
    "a message is taken on": (DONE, seen.Notified("success"), {"notified": ("success",)}, ""),
}


def observed(before, observation):
    return observation(before) if callable(observation) else observation


@pytest.mark.parametrize(("before", "observation", "fields", "actions"), TABLE.values(), ids=TABLE)
def test_a_transition(before, observation, fields, actions):
    decision = decide(before, observed(before, observation), NOW)
    assert {name: getattr(decision if name == "due" else decision.record, name) for name in fields} == fields
    assert [type(action).__name__ for action in decision.actions] == actions.split()


def test_the_table_has_every_transition_code_and_observation():
    rows = [(before, observed(before, observation)) for before, observation, _, _ in TABLE.values()]
    steps = [(before, decide(before, observation, NOW).record) for before, observation in rows]
    legal = {(state, following) for state, allowed in TRANSITIONS.items() for following in allowed}
    assert {(before.state, after.state) for before, after in steps if before.active} == legal
    codes = {code for _, after in steps for code in (after.code, after.pause_code) if code}
    assert codes == {*get_args(EndCode), *get_args(WaitCode), *get_args(PauseCode)}
    assert {type(observation) for _, observation in rows} == set(get_args(seen.Observation))


class World:
    """A job, its nodes, and any number of commands. A command is a generator, and can die or stall at each `yield`."""

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        retry = Retry(attempts=chance.randint(1, 3), delay=chance.choice([0, 60]))
        holds_nodes, keeps_files = chance.choice([(False, True), (True, True), (True, False)])
        self.rules = seen.Rules(retry=retry, holds_nodes=holds_nodes, keeps_files=keeps_files)
        self.size = chance.randint(1, 2)
        self.record = record("queued", launch=launch(nodes=self.size))
        self.clock = 0
        self.folders = {}
        """What the nodes of each launch would report, by its attempt."""
        self.silent = set()
        self.unfetched = set()
        self.commands = []
        self.ends = 0

    def apply(self, observation):
        before, now = self.record, Now(self.clock, self.clock)
        decision = decide(before, observation, now)
        self.record = after = decision.record
        kinds = {type(action) for action in decision.actions}
        assert after.state == before.state or after.state in TRANSITIONS[before.state]
        assert after.active or after.state == END_STATES[after.code]
        if not before.active:
            assert (after.code, after.exit_code, after.ended) == (before.code, before.exit_code, before.ended)
        assert before.attempts <= after.attempts <= self.rules.retry.attempts
        assert (after.cancel >= before.cancel, after.open <= before.open) == (True, True)
        assert after.open or not (after.active or (self.rules.holds_nodes and not after.launch.released))
        if before.cancel or not before.active:
            assert after.launch.attempt == before.launch.attempt
            assert not kinds & {Submit, Relaunch}
        if before.cancel and before.active and before.code:
            assert after.active or after.state == "cancelled"
        if Release in kinds and not self.rules.keeps_files:
            assert after.launch.attempt not in self.unfetched
        if isinstance(observation, seen.Reports) and observation.launch.submitted:
            assert decide(after, observation, now).record.state == after.state
        self.ends += before.active and Notify in kinds
        assert self.ends <= 1
        return decision

    def look(self):
        asked = self.record.launch
        folder = NO_FOLDER if asked.released and not self.rules.keeps_files else self.folders.get(asked.attempt)
        reports = [SILENT if rank in self.silent else folder or NO_FOLDER for rank in range(self.size)]
        yield
        decision = self.apply(seen.Reports(asked, reports, self.rules))
        for action in decision.actions:
            yield
            yield from self.act(action, decision.record.launch)

    def act(self, action, current):
        attempt = current.attempt
        if isinstance(action, Submit | Cancel) and len(self.silent) < self.size:
            if isinstance(action, Submit):
                self.folders.setdefault(attempt, node("queued", attempt, self.clock))
            elif not self.folders.get(attempt, NO_FOLDER).ending:
                self.end(attempt, "cancelled")
            yield
            self.apply(seen.HandedOver(replace(current, submitted=True)))
        elif isinstance(action, Release):
            self.apply(seen.Released(attempt))
        elif isinstance(action, Relaunch) and wants_retry(self.record, attempt):
            if self.rules.holds_nodes:
                self.apply(seen.Vacating(attempt, action.ended.silent))
                self.unfetched.discard(attempt)  # The action rescues the outputs before it deletes nodes.
                yield
                self.apply(seen.Released(attempt))
            yield
            if self.random.random() < 0.3:
                code = self.random.choice(["no_nodes", "missing_secret", None])
                self.apply(seen.RetryBlocked(attempt, action.ended, self.rules, code, "why"))
            else:
                following = launch(action.ended.attempt + 1, self.size, earlier=attempt)
                self.apply(seen.Relaunched(following, action.ended, self.rules))

    def fetch(self):
        if not self.record.active and self.record.outputs == "waiting":
            self.apply(seen.FetchBegan())
            yield
            if self.silent:
                self.apply(seen.FetchFailed("no answer"))
            else:
                self.unfetched.clear()
                yield
                self.apply(seen.Fetched("delivered", self.clock))

    def end(self, attempt, cause):
        has_started = self.folders.get(attempt, NO_FOLDER).has_started
        files = self.random.randint(0, has_started)
        stage = "running" if has_started else "queued"
        self.folders[attempt] = ended(cause, stage=stage, attempt=attempt, time=self.clock, files=files)
        if files:
            self.unfetched.add(attempt)

    def advance_nodes(self):
        for attempt, folder in self.folders.items():
            if not folder.has_started and not folder.ending:
                self.folders[attempt] = node("running", attempt, self.clock)
            elif not folder.ending:
                self.end(attempt, self.random.choice(["succeeded", "failure", "lost", "lost", "preemption"]))

    def step(self):
        weights = {"look": 20, "go on": 60, "crash": 4, "nodes": 10, "link": 4, "fetch": 5, "wait": 5, "dead": 2}
        weights |= {"cancel": 1, "force": 0.3}
        match self.random.choices(list(weights), list(weights.values()))[0]:
            case "look":
                self.commands.append(self.look())
            case "fetch":
                self.commands.append(self.fetch())
            case "go on" if self.commands:
                if next(command := self.random.choice(self.commands), "over") == "over":
                    self.commands.remove(command)
            case "crash" if self.commands:
                self.commands.remove(self.random.choice(self.commands))
            case "nodes":
                self.advance_nodes()
            case "link":
                self.silent = set() if self.silent else {self.random.randrange(self.size)}
            case "wait":
                self.clock += self.random.choice([1, 70, 700])
            case "dead":
                self.apply(seen.Abandoned())
            case "cancel":
                self.apply(seen.CancelRequested())
            case "force":
                self.apply(seen.Withdrawn("given_up", "the machine is gone"))

    def recover(self):
        """The faults stop, and one command after another runs to its end."""
        self.silent.clear()
        for _ in range(40):
            self.clock += 70
            self.advance_nodes()
            list(self.look())
            list(self.fetch())


@pytest.mark.parametrize("seeds", [range(first, first + 500) for first in (0, 500)], ids=str)
def test_any_order_of_observations_cancels_and_crashes_keeps_the_promises_and_ends_the_job(seeds):
    endings = set()
    for seed in seeds:
        try:
            world = World(seed)
            for _ in range(world.random.randint(20, 400)):
                world.step()
            world.recover()
            final = world.record
            assert (final.active, final.open, final.pause_code) == (False, False, None)
            assert final.launch.attempt not in world.unfetched
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        endings.add((final.state, final.attempts))
    assert endings >= {(state, n) for state in ("succeeded", "failed", "lost", "cancelled") for n in (1, 2, 3)}
