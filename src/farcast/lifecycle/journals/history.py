"""Gathers the events and samples of a job's nodes, and keeps a copy for when those are gone."""

import contextlib
import json
import os
import time

import msgspec

from farcast.fleet import rental_of
from farcast.lifecycle.journals import timeline
from farcast.lifecycle.nodes import NodeContext
from farcast.model.environments import Versions
from farcast.model.errors import FarcastError, NotYetError
from farcast.model.history import History, Sample, Stage
from farcast.model.launch import Launch
from farcast.runner.protocol.answers import History as Record
from farcast.runner.shared.files import read_file, replace_file
from farcast.schedulers.capabilities import WithTransientNodes
from farcast.store.rentals import Rentals
from farcast.transport.events import decode_events
from farcast.transport.parallel import try_each

FORMAT = 1
_TIMEOUT = 5


def history(context: NodeContext, job: str, *, refresh: bool) -> History:
    status, launches = context.jobs.get(job), context.jobs.launches(job)
    stages: list[Stage] = []
    attempts, problems = [], []
    usage: dict[int, list[Sample]] = {}
    versions = None
    for launch in launches:
        if refresh and not _is_fresh(context, launch):
            problems += keep(context, launch)
        records = [_kept(context, launch, rank) for rank in range(len(launch.placements))]
        for rank, record in enumerate(records):
            usage.setdefault(rank, []).extend(msgspec.convert(record["samples"], list[Sample]))
        versions = msgspec.convert(records[0]["versions"], Versions | None) or versions
        rental = Rentals(context.home).get(name) if (name := rental_of(launch.target)) else None
        uploads_late = not rental_of(launch.target) and context.has_capability(launch.target, WithTransientNodes)
        line = timeline.Timeline(status, launch, is_last=launch is launches[-1], uploads_late=uploads_late)
        stages += line.stages(records[0], rental, after=stages[-1].end if stages else None)
        attempts += line.attempts(records[0]["events"])
    if fetched := context.jobs.record(job).fetched:
        stages.append(Stage("outputs", *fetched, status.attempts))
    return History(
        stages=stages, attempts=attempts, usage=usage, versions=versions, problems=list(dict.fromkeys(problems))
    )


def keep(context: NodeContext, launch: Launch) -> list[str]:
    """Brings the copy up to date, and says what stood in the way."""
    if not (launch.submitted and context.has_files(launch)):
        return []

    def fetch(rank: int) -> None:
        agent = context.agent(context.route(launch, rank), may_prompt=False, timeout=30)
        record = agent.history(folder=launch.folder(rank))
        if record["arrived"]:
            with contextlib.suppress(OSError):
                replace_file(_path(context, launch, rank), json.dumps({"format": FORMAT, **record}).encode())

    due = [
        rank
        for rank in range(len(launch.placements))
        if rank not in launch.silent
        and not any(event["event"] == "ended" for event in _kept(context, launch, rank)["events"])
    ]
    if not due:
        return []
    # Ranks behind one login node take turns, so that a large job does not open a session for each.
    groups = [tuple(rank for rank in ranks if rank in due) for ranks in context.ranks_by_route(launch).values()]
    answers = try_each(
        lambda ranks: list(map(fetch, ranks)), filter(None, groups), _TIMEOUT, lambda ranks: launch.node_name(ranks[0])
    )
    return [str(one) for one in answers.values() if isinstance(one, FarcastError) and not isinstance(one, NotYetError)]


def _is_fresh(context: NodeContext, launch: Launch) -> bool:
    """The more nodes a running job has, the more rarely they are all asked."""
    with contextlib.suppress(OSError):
        age = time.time() - os.stat(_path(context, launch, 0)).st_mtime
        return 0 <= age < (len(launch.placements) - 1) / 4 and context.jobs.get(launch.job).active
    return False


def _path(context: NodeContext, launch: Launch, rank: int) -> str:
    return context.job_file(launch.job, f"{launch.folder(rank)}.history")


def _kept(context: NodeContext, launch: Launch, rank: int) -> Record:
    data = read_file(_path(context, launch, rank))
    with contextlib.suppress(ValueError):
        if data and (record := json.loads(data))["format"] == FORMAT:
            events, versions = decode_events(record["events"]), record.get("versions")
            return Record(arrived=record["arrived"], events=events, samples=record["samples"], versions=versions)
    return {"arrived": None, "events": [], "samples": [], "versions": None}
