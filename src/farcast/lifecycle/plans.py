"""Where a job could run: on the user's own targets, and at what price on the clouds."""

from collections.abc import Sequence

from farcast.fleet import accounts, is_for_rent
from farcast.fleet.context import Fleet
from farcast.fleet.offers import ranked
from farcast.lifecycle import validation
from farcast.lifecycle.nodes import NodeContext
from farcast.lifecycle.targets import Targets
from farcast.model import layout
from farcast.model.clouds import Offer, Plan
from farcast.model.errors import FarcastError, InputError
from farcast.model.job import Job
from farcast.model.launch import Cluster, Target
from farcast.transport.parallel import try_each

_TIMEOUT = 10


def plan(context: NodeContext, fleet: Fleet, job: Job, on: str | None, *, most: int | None, refresh: bool) -> Plan:
    """Lists the user's own targets that fit, then the clouds, whether or not they are set up."""
    targets, chosen, job = Targets(context), on or job.target, validation.completed(job, on)
    found = [targets.get(chosen, job)] if chosen else targets.candidates(job)
    own: list[Offer] = []
    refusals: list[str] = []
    if owned := [target for target in found if not is_for_rent(target)]:
        own, refusals = _fitting_targets(context, job, owned)
    if len(owned) == len(found) and not own:
        raise InputError("\n".join(refusals))
    if len(owned) == len(found):
        return Plan(offers=tuple(own))
    try:
        rented = ranked(fleet, layout.first_rental(job), chosen, accounts.names(), most=most, refresh=refresh)
    except FarcastError as error:
        if not own:
            raise
        return Plan(offers=tuple(own), warnings=(str(error),))
    further = sum(layout.rented_singly(job)) if job.ray else 0
    notes = [f"the prices leave out up to {further} of Ray's workers, which `run` shows apart."] if further else []
    return Plan(offers=(*own, *rented.offers), warnings=(*rented.warnings, *notes), prices_from=rented.prices_from)


def _fitting_targets(context: NodeContext, job: Job, targets: Sequence[Target]) -> tuple[list[Offer], list[str]]:
    """Returns the targets that would take the job, and why the others would not."""
    by_name = {target.name: target for target in targets}

    def offer(name: str) -> Offer:
        cluster = Cluster(name="plan", target=context.scheduler(by_name[name]).pin(job), implicit=True)
        scheduler = context.scheduler(cluster.target)
        placements = scheduler.place(scheduler.fitted(job), cluster, (), ())
        names = job.resources.gpus.names if job.resources.gpus else ()
        return Offer(target=name, nodes=len(placements), gpu="/".join(names) or None, gpus_per_node=placements[0].gpus)

    answers = try_each(offer, by_name, _TIMEOUT).values()
    problems = [answer for answer in answers if isinstance(answer, FarcastError)]
    for problem in problems:
        if not isinstance(problem, InputError):
            context.warn(str(problem))
    return [answer for answer in answers if isinstance(answer, Offer)], list(map(str, problems))
