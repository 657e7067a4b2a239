"""Whether a job fits the machines of a rental, and what it takes of each. Pure."""

from msgspec.structs import replace

from farcast.model import layout
from farcast.model.clouds import Rental
from farcast.model.errors import InputError
from farcast.model.job import Job
from farcast.model.resources import Gpus, Resources, choices
from farcast.planning import needs


def demands(job: Job, rental: Rental) -> Job:
    """The job as its machines see it. Their drivers do not name a GPU as the catalog does, so only counts are left."""
    offer, job = rental.offer, layout.first_rental(job)
    for machine in choices(job.resources):
        gpus = machine.gpus if machine.gpus and machine.gpus.count != 0 else None
        whole = gpus and ((gpus.total and job.nodes == 1) or needs.tpu_hosts(offer.gpu))
        nodes = offer.nodes if whole else job.nodes
        count = needs.gpus_per_node(gpus, nodes) if gpus else 0
        fits = (
            nodes <= offer.nodes - len(rental.lost)
            and (not gpus or (offer.gpu and needs.suits(offer.gpu, offer.gpus_per_node, gpus)))
            and count <= offer.gpus_per_node
            and (machine.cpus or 0) <= (offer.cpus or float("inf"))
            and (machine.memory or 0) <= (offer.memory or float("inf"))
        )
        if fits:
            leased = count and needs.facts(offer.gpu or "").vendor in ("nvidia", "amd")
            share = Gpus(count=offer.gpus_per_node if gpus and gpus.node_vram else count) if leased else None
            return replace(job, nodes=nodes, resources=Resources(gpus=share))
    from farcast.planning.advice import describe

    gone = f", of which {len(rental.lost)} are gone" if rental.lost else ""
    raise InputError(
        f"this job does not fit {rental.cluster}, which is {describe(offer)}{gone}. "
        f"Choose another name, or run `farcast down {rental.cluster}`."
    )
