"""The state machine of a job. It is pure: the writer stores the record that it returns, and others take the actions."""

from typing import assert_never

from msgspec import Struct
from msgspec.structs import replace

from farcast.lifecycle.state import observations as seen
from farcast.lifecycle.state.assess import Assessment, assess
from farcast.model.record import END_STATES, JobRecord, Now, PauseCode, WaitCode

WAIT_FOR_WORKERS = 30
"""Seconds that a Ray head's machines wait for its workers, which are in their network and so have to go first."""
_WAIT_FOR_NODES = 600
"""Seconds that a retry looks for nodes, unless `retry.wait_for_capacity` says otherwise."""
_WAIT_FOR_RESULTS = 120
"""Seconds that a retry waits for a silent node that it would delete, because that node may only be restarting."""
_NOTE_CONTACT_EVERY = 10
"""Seconds. Noting every look would cost a write for each waiting job."""
_SOON = 0.2
_RESEND_AGAIN = 5
_RETRY_REASONS = {
    "node_failure": "node_failure",
    "lost": "node_failure",
    "preemption": "preemption",
    "out_of_memory": "out_of_memory",  # A runner retries this itself, unless the kernel killed the runner too.
}
"""The causes that can leave no runners to retry by themselves, each with its name in `retry.when`."""
_ABANDONED: dict[PauseCode, str] = {
    "fetch_interrupted": "the command that was fetching them was stopped",
    "follower_gone": "the command that was following it has gone away",
}


class Submit(Struct, frozen=True):
    """Hand the launch over to its scheduler."""


class Cancel(Struct, frozen=True):
    """Tell the nodes to stop."""


class Resend(Struct, frozen=True):
    """Send the job's files again to these ranks, whose nodes have been purged."""

    ranks: tuple[int, ...]


class Relaunch(Struct, frozen=True):
    """Find nodes for a new launch in place of the one that `ended`, and hand it over."""

    ended: Assessment
    rules: seen.Rules


class Release(Struct, frozen=True):
    """Copy the logs, and give the nodes back. Unless `all_answer`, that needs a complete copy already."""

    all_answer: bool


class Notify(Struct, frozen=True):
    """Send the message for the job's state. With `node_will`, a first node that cannot be asked sends it itself."""

    node_will: bool = False


class CheckFetchers(Struct, frozen=True):
    """See whether the commands that were to fetch the outputs are still alive."""


Action = Submit | Cancel | Resend | Relaunch | Release | Notify | CheckFetchers


class Decision(Struct, frozen=True):
    record: JobRecord
    actions: tuple[Action, ...] = ()
    due: float | None = None
    """Seconds after which the same reports would lead to another decision."""
    changed: bool = False
    """The writer sets this if it stored `record`."""


def decide(record: JobRecord, observation: seen.Observation, now: Now) -> Decision:
    if record.controller:  # Only one party drives a job.
        return Decision(record)
    launch = record.launch
    match observation:
        # The nodes, and the user.
        case seen.Reports():
            return _reported(record, observation, now)
        case seen.Unreachable(why):
            record = replace(record, unreachable=why) if record.open else record
        case seen.Asked():
            record = replace(record, asked=now.wall)
        case seen.CancelRequested():
            record = replace(record, cancel=True) if record.active else record
        case seen.Withdrawn(code, reason):
            if record.active:
                record = replace(record, state=END_STATES[code], code=code, reason=reason, ended=now.wall, cancel=True)

        # Handing a launch over.
        case seen.HandedOver(handed):
            if handed.attempt == launch.attempt and not launch.submitted:
                record = replace(record, launch=handed, unreachable=None)
                if record.active and record.code in ("nodes_pending", "missing_secret"):
                    record = replace(record, code=None, reason=None)
        case seen.HandOverBlocked(attempt, wait_code, reason):
            if attempt == launch.attempt and record.active and not launch.submitted:
                record = replace(record, code=wait_code, reason=reason, unreachable=None)

        # Replacing a launch, and giving its nodes back.
        case seen.RetryBlocked():
            return _retry_blocked(record, observation, now)
        case seen.Vacating(attempt, silent):
            if attempt == launch.attempt and not launch.ended:
                record = replace(record, launch=replace(launch, silent=silent))
        case seen.Relaunched(following, ended, rules):
            if wants_retry(record, following.earlier):
                outputs = "waiting" if ended.files and _has_files(record, rules) else record.outputs
                record = replace(_waiting(record, ended, None), launch=following, target=following.target.name)
                record = replace(record, attempts=following.attempt, outputs=outputs, unreachable=None, noticed=None)
        case seen.Released(attempt):
            if attempt == launch.attempt:
                record = _closed_if_done(replace(record, launch=replace(launch, released=True)))

        # A controller.
        case seen.Kept(attempt):
            if attempt == launch.attempt:
                silent = launch.silent if record.active else ()
                record = replace(record, launch=replace(launch, kept=True, silent=silent))
        case seen.LaunchFound(found):
            if record.active and found.attempt > launch.attempt:
                record = replace(record, launch=found, attempts=found.attempt, target=found.target.name)
                record = replace(record, state="queued", code=None, reason=None, unreachable=None, noticed=None)
        case seen.NoMoreLaunches():
            record = replace(record, may_relaunch=False) if record.active else record

        # Delivering the outputs, and notifying the user.
        case seen.Attended(present):
            record = replace(record, attended=present)
        case seen.FetchBegan():
            record = replace(record, fetching=True)
        case seen.Fetched():
            return _fetched(record, observation, now)
        case seen.FetchFailed(why, link_failed):
            notify = Notify(node_will=link_failed and record.attended)
            return _paused(replace(record, fetching=False), "fetch_failed", why, notify)
        case seen.Abandoned():
            if (record.attended or record.fetching) and not record.pause_code:
                pause_code: PauseCode = "fetch_interrupted" if record.fetching else "follower_gone"
                return _paused(record, pause_code, _ABANDONED[pause_code], Notify())
        case seen.Replaced():
            record = replace(record, outputs="replaced") if record.outputs == "delivered" else record
        case seen.Notified(event):
            record = replace(record, notified=tuple(sorted({*record.notified, event})))
        case _:
            assert_never(observation)
    return Decision(record)


def wants_retry(record: JobRecord, attempt: int | None) -> bool:
    """Returns False once another command has replaced that launch, or has ended or cancelled the job."""
    return record.launch.attempt == attempt and record.active and not record.cancel


def was_abandoned(record: JobRecord) -> bool:
    """Returns whether the job is paused only because a command died."""
    return record.pause_code in _ABANDONED


def _reported(record: JobRecord, observation: seen.Reports, now: Now) -> Decision:
    launch, reports, rules = record.launch, observation.reports, observation.rules

    # 1. The reports are late: the job has moved on since its nodes were asked.
    asked = observation.launch
    if not record.open or (asked.attempt, asked.submitted) != (launch.attempt, launch.submitted):
        return Decision(record)

    # 2. The launch was never handed over in full. Its nodes may have all of it, a part of it, or nothing.
    if not launch.submitted:
        if silence := next((report.unreachable for report in reports if report.unreachable), None):
            return Decision(replace(record, unreachable=silence))
        if all(report.ending if record.cancel else report.events and launch.handle is None for report in reports):
            return decide(record, seen.HandedOver(replace(launch, submitted=True)), now)
        return Decision(record, (Cancel() if record.cancel else Submit(),))

    # 3. No node answers, which says nothing about the job. If it has ended, all that they had may be safe already.
    if (found := assess(launch, reports)) is None:
        return _releasing(replace(record, unreachable=reports[0].unreachable), rules, now, all_answer=False)

    # 4. The launch is still going.
    if found.cause is None:
        if found.lacking and not record.cancel:
            return Decision(_updated(record, found, now), (Resend(found.lacking),), due=_RESEND_AGAIN)
        # A trial worker cancels idle ones on its own host alone, and their other nodes would wait for that one.
        is_called_off = found.started is None and (ending := reports[0].ending) and ending["cause"] == "cancelled"
        return Decision(_updated(record, found, now), (Cancel(),) if record.cancel or is_called_off else ())

    # 5. The launch has ended, and the job is owed another attempt. A node that is gone cannot say how far it got.
    found = replace(found, attempt=max(found.attempt, record.attempts))
    record = replace(record, attempts=found.attempt, noticed=record.noticed or now)
    is_retried = record.active and record.may_relaunch and _is_retried(found, rules, nodes=len(launch.placements))
    if is_retried and not record.cancel:
        return _retrying(record, found, rules, now)

    # 6. The job has ended. A cancellation counts as the cause if it kept an attempt from starting.
    if record.cancel and (is_retried or found.started is None):
        found = replace(found, state="cancelled", cause="cancelled", reason=None, exit_code=None)
    return _ended(record, found, rules, now)


def _updated(record: JobRecord, found: Assessment, now: Now) -> JobRecord:
    """An end, once recorded, stands. A node that answers later only shows that it can be reached."""
    is_noted = not found.cause and 0 <= now.wall - (record.last_contact or 0) < _NOTE_CONTACT_EVERY
    contact = record.last_contact if found.unreachable or is_noted else now.wall
    record = replace(record, unreachable=found.unreachable, last_contact=contact)
    if not record.active:
        return record
    return replace(
        record,
        state=found.state,
        code=found.cause,
        reason=found.reason,
        exit_code=found.exit_code,
        attempts=max(found.attempt, record.attempts),
        started=record.started or found.started,
        ended=(found.ended or now.wall) if found.cause else None,
        ran=found.ran,
        blamed=found.blamed,
        noticed=record.noticed if found.cause else None,
    )


def _ended(before: JobRecord, found: Assessment, rules: seen.Rules, now: Now) -> Decision:
    launch = before.launch
    silent = tuple(rank for rank in found.silent if rank in launch.silent or not launch.ended)
    record = replace(_updated(before, found, now), launch=replace(launch, ended=True, silent=silent))

    if before.active and record.parent is None:  # A Ray worker has its head's outputs, and need not write to them.
        record = replace(record, warnings=found.warnings)

    # The nodes go on listing their files after a fetch, so those count only the first time that each node is heard.
    if found.files and (before.active or launch.silent or before.outputs == "none") and _has_files(record, rules):
        sealed = tuple(map(max, record.sealed, found.sealed)) or found.sealed
        record = replace(record, outputs="waiting", sealed=sealed)
        if found.paused and before.active:
            record = replace(record, pause_code="upload_failed", paused=found.paused)
    elif found.uploaded and before.outputs == "none":
        record = replace(record, outputs="delivered")

    if not (silent or rules.holds_nodes):
        record = replace(record, open=False)
    decision = _releasing(record, rules, now, all_answer=found.unreachable is None)
    if not before.active:
        return decision
    check = (CheckFetchers(),) if record.attended and record.outputs == "waiting" else ()
    return replace(decision, actions=(Notify(), *check, *decision.actions))


def _releasing(record: JobRecord, rules: seen.Rules, now: Now, *, all_answer: bool) -> Decision:
    """Nodes are given back as soon as all that they hold is safe elsewhere, and never before."""
    launch = record.launch
    if not (launch.ended and rules.holds_nodes) or launch.released:
        return Decision(_closed_if_done(record))
    if not (rules.keeps_files or launch.kept) and (launch.silent or record.outputs == "waiting"):
        return Decision(record)
    if rules.has_workers and _waited(record, now) < WAIT_FOR_WORKERS:
        return Decision(record, due=_SOON)
    return Decision(record, (Release(all_answer),))


def _closed_if_done(record: JobRecord) -> JobRecord:
    launch = record.launch
    is_done = launch.ended and launch.released and not launch.silent
    return replace(record, open=False, unreachable=None) if is_done else record


def _is_retried(ended: Assessment, rules: seen.Rules, *, nodes: int) -> bool:
    retry = rules.retry
    if ended.attempt >= retry.attempts:
        return False
    if ended.cause in ("failure", "timeout", "stall"):
        # Runners retry a script's own failure, so this one reached the client because they lost a node meanwhile.
        is_wanted = ended.cause in retry.when or ended.exit_code in retry.exit_codes
        return is_wanted and nodes > 1 and not rules.is_trial_worker
    return _RETRY_REASONS.get(ended.cause or "") in retry.when


def _retrying(record: JobRecord, ended: Assessment, rules: seen.Rules, now: Now) -> Decision:
    waited = _waited(record, now)
    if loses_results(record, ended, rules) and waited < _WAIT_FOR_RESULTS:
        why = f"waiting for the results on {record.launch.node_name(ended.silent[0])}"
        return Decision(_waiting(record, ended, "silent_node", why), due=_WAIT_FOR_RESULTS - waited)
    if (delay := rules.retry.delay - max(waited, now.wall - (ended.ended or now.wall))) > 0:
        return Decision(_waiting(record, ended, "retry_delay"), due=delay)
    if rules.has_workers and waited < WAIT_FOR_WORKERS:
        return Decision(_waiting(record, ended, "retry_delay"), due=_SOON)
    # A record that says what blocked the last try goes on saying so.
    return Decision(record if record.code else _waiting(record, ended, "retry_delay"), (Relaunch(ended, rules),))


def loses_results(record: JobRecord, ended: Assessment, rules: seen.Rules) -> bool:
    """Returns whether a retry would delete silent nodes, with whatever results they have."""
    return bool(ended.silent) and not rules.keeps_files and not record.launch.released


def _retry_blocked(record: JobRecord, blocked: seen.RetryBlocked, now: Now) -> Decision:
    if not wants_retry(record, blocked.attempt):
        return Decision(record)
    ended, retry = blocked.ended, blocked.rules.retry
    is_too_late = _waited(record, now) >= retry.delay + (retry.wait_for_capacity or _WAIT_FOR_NODES)
    if blocked.code is None or (blocked.code == "no_nodes" and is_too_late):
        ended = replace(ended, reason=f"{ended.reason}. No retry, because {blocked.why}")
        return _ended(record, ended, blocked.rules, now)
    return Decision(_waiting(record, ended, blocked.code, blocked.why))


def _waiting(record: JobRecord, ended: Assessment, code: WaitCode | None, why: str | None = None) -> JobRecord:
    reason = f"retrying after: {ended.reason}" + (f"; {why}" if why else "")
    return replace(record, state="queued", code=code, reason=reason)


def _fetched(record: JobRecord, fetched: seen.Fetched, now: Now) -> Decision:
    if fetched.loss:
        record = replace(record, warnings=tuple(dict.fromkeys([*record.warnings, fetched.loss])))
    record = replace(record, outputs=fetched.outputs)
    if fetched.outputs != "waiting" and not record.active:  # Every node has answered.
        record = replace(record, launch=replace(record.launch, silent=()))
    if fetched.began is None:
        return Decision(record)
    done = replace(record, attended=False, fetching=False, fetched=record.fetched or (fetched.began, now.wall))
    return Decision(replace(done, pause_code=None, paused=None), (Notify(),) if record.pause_code else ())


def _paused(record: JobRecord, code: PauseCode, why: str, notify: Notify) -> Decision:
    """A job pauses only if it has ended, and its nodes hold something that is not safe elsewhere."""
    if record.active or record.outputs != "waiting":
        return Decision(record)
    return Decision(replace(record, pause_code=code, paused=why.rstrip(".")), (notify,))


def _has_files(record: JobRecord, rules: seen.Rules) -> bool:
    return rules.keeps_files or record.launch.kept or not record.launch.released


def _waited(record: JobRecord, now: Now) -> float:
    return now.since(record.noticed) if record.noticed else 0
