"""Takes over jobs that another client has sent, or that this one has forgotten, to follow, cancel and fetch them.

A node is not trusted to name anything on this machine. So an adopted job has no inputs, secrets, ports or buckets here,
and its outputs go under the folder in which it was adopted. Only the client that has sent a job ever launches it again,
which is why two clients cannot retry it twice.
"""

import os
from collections.abc import Sequence

import msgspec

from farcast.lifecycle import inventory, sealed
from farcast.lifecycle.inventory import Found
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.state import writer
from farcast.model.errors import InfrastructureError, InputError, NotYetError, UnreachableError, suggest
from farcast.model.events import Notice
from farcast.model.groups import Axis, Group
from farcast.model.job import Job
from farcast.model.submission import OUTPUTS_FOLDER, Submission, TrialWorker, Window
from farcast.runner.protocol.answers import Adopted
from farcast.runner.shared.parts import plain


def adopt(context: NodeContext, references: Sequence[str], on: str, folder: str) -> list[str]:
    """Returns the id of each job or sweep. One that this client has already stays as it is.

    An adopted job that its sender has launched again since is adopted anew.
    """
    found, origin = inventory.find(context, on), os.path.realpath(folder)
    identifiers = list(dict.fromkeys(_identifier(found, reference, on) for reference in references))
    for identifier in identifiers:
        own = [one for one in reversed(found) if identifier in (one.status.id, one.status.group)]
        if new := [one for one in own if _is_news(context, one)]:
            _record(context, new, origin)
    return identifiers


def _identifier(found: Sequence[Found], reference: str, on: str) -> str:
    """A reference is an id, the start of one, a name (its newest job) or `last`."""
    owners = [(one.status.group or one.status.id, one.status) for one in found]
    exact = [owner for owner, status in owners if reference in (owner, status.id, status.name, "last")]
    started = list(dict.fromkeys(owner for owner, _ in owners if reference and owner.startswith(reference)))
    if not exact and len(started) > 1:
        raise InputError(f"`{reference}` starts several ids: {', '.join(started[:6])}. Type more.")
    if not (exact or started):
        advice = suggest(reference, [word for owner, status in owners[:200] for word in (owner, status.name)])
        raise InputError(f"{on} has no job `{reference}`.{advice or f' `farcast jobs --on {on}` lists them.'}")
    return (exact or started)[0]


def _is_news(context: NodeContext, found: Found) -> bool:
    if not (known := context.jobs.launches(job := found.status.id)):
        return True
    return context.jobs.submission(job).adopted and known[-1].attempt < found.launch.attempt


def _record(context: NodeContext, jobs: list[Found], origin: str) -> None:
    for one in jobs:
        if missing := sorted(set(range(one.status.nodes)) - one.ranks):
            raise UnreachableError(
                f"{one.launch.node_name(missing[0])} of job {one.status.id} is none of the hosts of "
                f"{one.status.target} that answer. Adopt it with a target that has all its hosts."
            )
    try:
        answers = [context.agent(context.route(one.launch, 0)).describe(folder=one.launch.folder(0)) for one in jobs]
    except NotYetError:
        raise InputError(
            f"{jobs[0].status.name} has no node yet that could describe it. Adopt it once it has started."
        ) from None
    with context.database.transaction():
        if (sweep := jobs[0].status.group) and not context.groups.get(sweep):
            context.groups.add(_sweep(sweep, jobs, answers, origin))
        for one, answer in zip(jobs, answers, strict=True):
            if _is_news(context, one):
                if context.jobs.launches(one.status.id):
                    context.listener(
                        Notice(
                            f"Job {one.status.id} has been launched again. This is its attempt {one.launch.attempt}."
                        )
                    )
                    context.jobs.remove([one.status.id])
                    sealed.forget_listing(context, one.status.id)
                writer.create(context.jobs, one.launch, _submission(one, answer, origin), created=one.status.created)
    if any(one.status.active and answer["attempts"] > 1 for one, answer in zip(jobs, answers, strict=True)):
        context.warn(
            f"the nodes of {sweep or jobs[0].status.id} retry it by themselves. "
            "If one of them is lost, only the client that has sent it can launch it again."
        )


def _submission(found: Found, answer: Adopted, origin: str) -> Submission:
    status = found.status
    top = os.path.join(origin, OUTPUTS_FOLDER, status.group or status.id)
    outputs: dict[str, object] = {}
    for path, filters in answer["outputs"]:
        name = plain(path) or "."
        while name in outputs:  # `/ckpt` and `ckpt` are two outputs, and each has to keep its number.
            name += "/."
        outputs[name] = {"to": os.path.normpath(os.path.join(top, name)), "filters": filters}
    given = {"name": status.name, "nodes": status.nodes, "env": answer["env"], "run": answer["run"]}
    try:
        job = msgspec.convert(given | {"outputs": outputs, "notify": []}, Job)
    except msgspec.ValidationError as error:
        raise InfrastructureError(f"what the node says of job {status.id} cannot be right: {error}") from None
    worker = TrialWorker(notify=()) if status.group else None
    return Submission(
        job=job,
        project=status.project,
        origin=origin,
        adopted=True,
        interactive=answer["interactive"],
        window=Window("", (0, 0)) if answer["terminal"] else None,
        group=status.group,
        lane=worker,
    )


def _sweep(identifier: str, workers: list[Found], answers: list[Adopted], origin: str) -> Group:
    """The nodes know each trial's variables, and not the keys by which the sweep set them."""
    trials = {number: env for answer in answers for number, env in answer["trials"] if 0 <= number < 10**6}
    if not trials:
        raise InfrastructureError(f"the nodes no longer have the table of the trials of {identifier}.")
    names, first = list(dict.fromkeys(name for env in trials.values() for name in env)), workers[0].status
    shared = answers[0]["env"]
    steps = tuple(
        tuple(trials.get(number, {}).get(name, shared.get(name, "")) for name in names)
        for number in range(max(trials) + 1)
    )
    return Group(
        id=identifier,
        kind="sweep",
        name=first.name,
        project=first.project,
        target=first.target,
        created=first.created,
        size=len(trials),
        origin=origin,
        axes=(Axis(tuple(f"env.{name}" for name in names), steps),),
        only=None if len(trials) == len(steps) else tuple(sorted(trials)),
    )
