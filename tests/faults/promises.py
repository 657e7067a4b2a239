"""Holds what Farcast says and delivers against what the scripts testified. Pure."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from faults import workload
from faults.plans import HARSH, Plan

_ENDED = ("succeeded", "failed", "lost")
_LINES_IN_FLIGHT = 4
"""A script may have written these to the pipe of a runner that was killed before it read them."""


@dataclass
class Evidence:
    plan: Plan
    faults: set[str]
    """The kinds that were injected."""
    runs: list[workload.Run]
    results: dict[int, dict]
    """By trial, the row of `trials --json`; for a job, that of `jobs --json` as trial 0."""
    log: str
    """All that `farcast logs` printed afterwards."""
    followed: str
    """What the first command printed while it followed the job."""
    followed_to_the_end: bool
    outputs: list[tuple[str, bytes]]
    destroyed: set[str] = field(default_factory=set)
    """The runs whose disk a fault took away."""
    strays: list[str] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)
    """Where the secret was found."""
    crashes: list[str] = field(default_factory=list)

    @property
    def harmed(self):
        harsh = self.faults & set(HARSH)
        return bool(harsh - {"unplug node"} if self.plan.nodes == 1 and self.plan.target == "ssh" else harsh)


def broken(evidence):
    """Each violation, as the promise and what was seen."""
    checks = {"state": _state, "once": _once, "log": _log, "outputs": _outputs}
    found = [(promise, seen) for promise, check in checks.items() for seen in check(evidence)]
    listed = {"strays": evidence.strays, "secret": evidence.leaks, "errors": evidence.crashes}
    return found + [(promise, seen) for promise, all_seen in listed.items() for seen in all_seen]


def _state(evidence):
    plan = evidence.plan
    if len(evidence.results) != (plan.trials or 1):
        yield f"there are {len(evidence.results)} results"
    for trial, result in evidence.results.items():
        state, code, attempts = result["state"], result["exit_code"], result["attempts"]
        told = f"trial {trial} is {state} with {code} on attempt {attempts} ({result['reason']})"
        own = [run for run in evidence.runs if run.trial == trial]
        last = [run.status for run in own if run.attempt == attempts]
        if evidence.destroyed and state == "succeeded":
            last = [status for status in last if status == 0][: plan.nodes]
        retried = plan.fails_first and plan.attempts > 1
        due = ("failed", workload.EXIT_CODE, 1) if plan.fails_first and not retried else ("succeeded", 0, 1 + retried)
        if state == "cancelled" and _was_withdrawn(evidence):
            continue
        if state not in _ENDED:
            yield told
        elif not (last == [0] * plan.nodes if state == "succeeded" else code != workload.EXIT_CODE or code in last):
            yield f"{told}, but its scripts ended with {last}"
        elif not evidence.harmed and (state, code, attempts) != due:
            yield f"{told}, though no fault could harm it"
        elif state != "succeeded" and max(attempts, 1) < plan.attempts and not _is_no_case_for_retry(evidence, told):
            yield f"{told}, though it had attempts left"


def _was_withdrawn(evidence):
    """If one host refuses its worker, `sweep` says so and cancels the workers that other hosts have begun."""
    return evidence.plan.trials and re.search(r"(?m)^error: .*(No space left|Read-only file system)", evidence.followed)


def _is_no_case_for_retry(evidence, told):
    """A full or read-only disk is none, and nor are nodes that cannot reach each other at the start."""
    kept_apart = evidence.faults & {"unplug node", "restart node"} and "could not connect to node 0" in told
    return kept_apart or evidence.faults & {"fill node disk", "read-only disk"}


def _once(evidence):
    seen = set()
    for run in evidence.runs:
        if run.name in evidence.destroyed:
            continue  # With its disk went the only record of the attempts that no client had heard of.
        if (slot := (run.trial, run.attempt, run.rank)) in seen:
            yield f"{run.name} is a second run of the same attempt"
        seen.add(slot)
        if run.attempt > evidence.plan.attempts:
            yield f"{run.name} is beyond `retry`"
        if run.trial in evidence.results and run.attempt > evidence.results[run.trial]["attempts"]:
            yield f"{run.name} is an attempt that was not counted"
    for trial in evidence.results:
        attempts = defaultdict(list)
        for run in evidence.runs:
            attempts[run.attempt] += [run.status] * (run.trial == trial)
        done = [attempt for attempt, statuses in attempts.items() if statuses == [0] * evidence.plan.nodes]
        if len(done) > 1 and not evidence.harmed:
            yield f"trial {trial} ran to its end on attempts {done}"


def _log(evidence):
    views = {"logs": (evidence.log, True), "the attached command": (evidence.followed, evidence.followed_to_the_end)}
    for view, (text, is_whole) in views.items():
        shown = defaultdict(list)
        for name, number in re.findall(r"line ([\d-]+) (\d+) \*\*\*$", text, re.MULTILINE):
            shown[name].append(int(number))
        for run in evidence.runs:
            numbers = shown.pop(run.name, [])
            may_drop = "fill node disk" in evidence.faults
            if numbers != (sorted(set(numbers)) if may_drop else list(range(1, len(numbers) + 1))):
                yield f"{view} showed the lines {numbers} of {run.name}"
            # A follower cannot wait for a node that the job has given up on.
            excused = not is_whole or run.name in evidence.destroyed or (evidence.harmed and view != "logs")
            missing = run.lines - len(numbers)
            in_flight = _LINES_IN_FLIGHT * bool(evidence.faults & {"kill runner", "restart node", "preempt"})
            # The notice needs room too, so only a runner that lives to see room again can give it.
            if missing > in_flight and not excused and not (may_drop and (in_flight or "were dropped" in text)):
                yield f"{view} showed {len(numbers)} of the {run.lines} lines of {run.name}"
        if shown.keys() - {run.name for run in evidence.runs}:
            yield f"{view} showed lines of {sorted(shown)}, which never ran"


def _outputs(evidence):
    whole = [(name, data) for name, data in evidence.outputs if not name.endswith(".part")]
    for name, data in whole:
        if data != workload.content(name.partition(".")[0]):
            yield f"{name} has other bytes"
    for run in evidence.runs:
        for saved in run.saved:
            if f"{run.name}.{saved}" not in dict(whole) and run.name not in evidence.destroyed:
                yield f"{run.name}.{saved} was not delivered"
