"""Hands work that is on record over to a controller, which is an ordinary job."""

import os
import pathlib
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

import farcast
from farcast import plugins
from farcast.controller.remote import files, mandates
from farcast.controller.remote.mandates import Needs
from farcast.fleet import access, is_for_rent
from farcast.fleet.machines import Machines
from farcast.formats.config import Config
from farcast.lifecycle import job_inputs, packing, targets
from farcast.lifecycle.actions import submit
from farcast.lifecycle.context import Context
from farcast.lifecycle.nodes import NodeContext
from farcast.model.clouds import Consent
from farcast.model.errors import InputError
from farcast.model.job import Input, Job, is_url
from farcast.model.launch import Cluster, Snapshot
from farcast.model.submission import Submission
from farcast.runner.protocol import MANDATE
from farcast.runner.shared.files import replace_file
from farcast.store import transfer
from farcast.workloads import planned

NONE = "none"
"""As a controller's target, it turns the default of `config.yaml` off."""
HANDING = "handing"
"""The lock of the command that is submitting a controller."""

_PROJECT = "farcast-controller"


class Request(Struct, frozen=True):
    target: str
    keys: dict[str, str]
    """The private SSH keys that the user has named, by their paths."""
    is_default: bool
    """It comes from `config.yaml`, and so applies only to work that could need it."""


def request(context: NodeContext, target: str | None, keys: Sequence[str]) -> Request | None:
    """Checks what can be checked before any work is launched. Returns None if no controller is wanted."""
    default = Config(context.home.config).controller()
    if (chosen := target or (default.target if default else None)) in (None, NONE):
        if keys and target != NONE:
            raise InputError("a key for the controller needs a controller. Add `--controller TARGET`.")
        return None
    assert chosen is not None
    if default and default.target == chosen:
        keys = [*keys, *(os.path.join(context.home.path, os.path.expanduser(path)) for path in default.keys)]
    targets.Targets(context).get(chosen)
    return Request(chosen, mandates.read_keys(keys), is_default=target is None)


def hand_over(context: Context, work: str, wanted: Request, yes: Consent) -> tuple[str, list[str]] | None:
    """Returns the controller's id, and the credentials that it has. Returns None if nothing is left to do."""
    if controller := context.controllers.of(work):
        raise InputError(f"{work} has a controller already, which is job {controller}.")
    plan = planned.unfinished(context, work)
    needs = _needs(context, work, plan)
    if not needs.submissions or (wanted.is_default and not _could_need_one(context, work, needs, plan)):
        return None
    cluster = targets.destinations(context, Job(run="true"), _PROJECT, wanted.target, None)[0]
    gathered = mandates.gather(context, work, needs, cluster.target, wanted.keys)
    for rental in (Machines(context.fleet, name) for name in needs.rentals):
        if rental.record.state == "running":
            access.authorize(rental.routes(), gathered.mandate.files["key.pub"])
    identifier, sources = submit.new_id(), plan.sources if plan else ()
    with context.job_lock(identifier, HANDING), context.snapshots.lock(shared=True):
        carried = _carried(context, needs.submissions)
        _mark(context, identifier, work, needs)
        with tempfile.TemporaryDirectory(dir=context.home.folder()) as folder:
            _seed(context, folder, [work, *sources], needs)
            job = _job(work, folder, gathered.extras, is_here=gathered.mandate.client_home is not None)
            submission = packing.pack(context, job, _PROJECT, context.home.folder("controllers"), force_setup=False)
        _submit(context, identifier, replace(submission, carried=carried), cluster, gathered.mandate, yes)
    return identifier, gathered.words


def _needs(context: Context, work: str, plan: planned.Planned | None) -> Needs:
    """Has no submission if all of the work has ended."""
    needs, sources = Needs(), plan.sources if plan else ()
    for record in context.jobs.of_work(work):
        if record.open:
            if (submission := context.jobs.submission(record.id)).adopted:
                raise InputError(f"job {record.id} was adopted, and only the client that has sent it can drive it.")
            needs.add(context, submission, record.launch.target)
    known = targets.Targets(context)
    for submission, name in plan.to_come() if plan else ():
        target = known.get(name, submission.job)
        needs.add(context, submission, target if is_for_rent(target) else context.scheduler(target).pin(submission.job))
    for record in context.jobs.records(sources, sources) if plan else ():
        if record.active or not context.keeps_files(record.launch):
            raise InputError(
                f"{work} needs job {record.id}, which is still running or has no nodes left, so a controller could "
                "not get its outputs. Leave out `--controller`, or name its files as an input."
            )
        needs.targets[msgspec.json.encode(record.launch.target)] = record.launch.target
    return needs


def _could_need_one(context: NodeContext, work: str, needs: Needs, plan: planned.Planned | None) -> bool:
    """Work on hosts or a batch system, which their own runners see through, is spared the wait for a controller."""
    is_open_ended = any(one.job.retry.attempts > 1 or one.job.ray for one in needs.submissions)
    holds_nodes = any(not context.keeps_files(record.launch) for record in context.jobs.of_work(work))
    return bool(is_open_ended or needs.clouds or holds_nodes or (plan and plan.unsubmitted()))


def _carried(context: NodeContext, submissions: Sequence[Submission]) -> tuple[Snapshot, ...]:
    """The controller needs the files of every job that it may launch, and the results that those start from."""
    found = []
    for submission in submissions:
        job_inputs.offer(context, submission)
        found += submission.snapshots
    return tuple(dict.fromkeys(found))


def _mark(context: Context, controller: str, work: str, needs: Needs) -> None:
    """From here on, no command of this client acts on the work. Those that are in the middle of an action finish it."""
    context.controllers.add(controller, work)
    for record in context.jobs.of_work(work):
        with context.job_lock(record.id):
            pass
    for name in needs.rentals:
        context.fleet.rentals.change(name, lambda rental: {} if rental.named else {"controller": controller})


def _seed(context: Context, folder: str, ids: Sequence[str], needs: Needs) -> None:
    """Writes the controller's first home, and beside it the copy of Farcast that runs there."""
    with transfer.opened(os.path.join(folder, files.SEED)) as seed:
        for record in transfer.copy_records(context, seed, ids):
            if os.path.exists(listing := os.path.join(context.home.path, "jobs", record.id, "sealed.json")):
                shutil.copy(listing, seed.home.folder("jobs", record.id))
        for rental in filter(None, map(context.fleet.rentals.get, needs.rentals)):
            transfer.copy_rental(context, seed, rental, (), None)
        replace_file(seed.home.file("identity"), context.scheduler_context.identity().encode())
    metadata = pathlib.Path(folder, files.PACKAGES, f"farcast-{farcast.__version__}.dist-info")
    metadata.mkdir(parents=True)
    (metadata / "entry_points.txt").write_text(plugins.own_table())


def _job(work: str, folder: str, extras: Collection[str], *, is_here: bool) -> Job:
    inputs = {name: Input(source=os.path.join(folder, name)) for name in (files.SEED, files.PACKAGES)}
    package = Input(source=os.path.dirname(farcast.__file__), filters=("- __pycache__/", "- /console/", "- /cli/"))
    if (catalog := os.environ.get("FARCAST_CATALOG", "").removeprefix("file://")) and not is_url(catalog):
        inputs |= {files.CATALOG: Input(source=catalog)} if os.path.isdir(os.path.expanduser(catalog)) else {}
    python = shlex.quote(sys.executable) if is_here else f"env PYTHONPATH=$PWD/{files.PACKAGES} python"
    return Job(
        name=f"controller-{work}",
        inputs=inputs | ({} if is_here else {f"{files.PACKAGES}/farcast": package}),
        python=None if is_here else ">=3.11",
        dependencies=None if is_here else _requirements(extras),
        env={"FARCAST_CATALOG": catalog} if is_url(catalog) else {},
        run=f"exec {python} -m farcast.controller.standalone",
        notify=("failed",),
    )


def _requirements(extras: Collection[str]) -> tuple[str, ...]:
    """Returns what this copy of Farcast says that it needs, with these extras."""
    from importlib.metadata import requires

    found = []
    for requirement, _, marker in (line.partition(";") for line in requires("farcast") or ()):
        extra = re.search(r"""extra == ['"](\w+)['"]""", marker)
        found += [requirement.strip()] if extra is None or extra[1] in extras else []
    return tuple(dict.fromkeys(found))


def _submit(
    context: Context, identifier: str, submission: Submission, cluster: Cluster, mandate: object, yes: Consent
) -> None:
    """If no job comes of it, the next look takes the work back."""
    if not context.home.mentions_notify():
        submission = replace(submission, job=replace(submission.job, notify=None))
    if is_for_rent(cluster.target):  # Where the cloud can, the machine stops with what it holds until that is fetched.
        submission = replace(submission, job=replace(submission.job, idle_timeout=60))
    secrets: Mapping[str, str] = {MANDATE: msgspec.json.encode(mandate).decode()}
    submit.submit_again(context, submission, [cluster], yes, identifier=identifier, given_secrets=secrets)
