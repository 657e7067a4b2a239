"""Tells the nodes what a step of a pipeline waits for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from farcast.model.launch import Launch, RankPlacement
from farcast.model.submission import StepOf, Submission
from farcast.runner.protocol.manifest import digest_of
from farcast.schedulers.base import ANSWER_TIMEOUT, Scheduler

if TYPE_CHECKING:
    from farcast.runner.protocol.spec import Order, Peers, Recipient, Spec


def order_of(step: StepOf, peers: "Peers", placement: RankPlacement) -> "Order":
    return {
        "pipeline": step.pipeline,
        "needs": [
            {
                "name": need.name,
                "folders": [name for launch in need.launches for name in launch.folders()],
                "trials": need.trials,
            }
            for need in step.needs
        ],
        "remote": [folder for folder, _, _ in _elsewhere(step, placement.host)],
        "peers": peers,
    }


def subscribe_to_needs(scheduler: Scheduler, submission: Submission, specs: "Sequence[Spec]") -> None:
    """Asks each host that runs a needed step to report its end to this step's other hosts, which are listening."""
    assert submission.step is not None
    read = {source for source, _ in submission.sources.values()}
    for host, order in {spec["hosts"][spec["rank"]]: spec["order"] for spec in specs}.items():
        assert order is not None
        for folder, source_host, need in _elsewhere(submission.step, host):
            recipient: Recipient = {
                "pipeline": order["pipeline"],
                "host": digest_of(host.encode())[:16],
                "peers": order["peers"],
                "with_outputs": need in read,
            }
            agent = scheduler.scheduler_context.agent(scheduler.route(source_host), timeout=ANSWER_TIMEOUT)
            agent.add_recipient(folder=folder, recipient=recipient)


def is_stranded(scheduler: Scheduler, launch: Launch, submission: Submission) -> bool:
    for rank, placement in enumerate(launch.placements):
        if submission.step and _elsewhere(submission.step, placement.host):
            route = scheduler.route(placement.host)
            agent = scheduler.scheduler_context.agent(route, may_prompt=False, timeout=ANSWER_TIMEOUT)
            if agent.is_stranded(folder=launch.folder(rank)):
                return True
    return False


def _elsewhere(step: StepOf, host: str) -> list[tuple[str, str, str]]:
    """Returns each needed folder that is not on this host, with its host and the id of its need."""
    return [
        (folder, other, need.id)
        for need in step.needs
        for launch in need.launches
        for folder, other in zip(launch.folders(), launch.hosts, strict=True)
        if other != host
    ]
