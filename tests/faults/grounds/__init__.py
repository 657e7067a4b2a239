"""The targets of the fault run, one module for each kind."""

from faults.grounds.kubernetes import Kube
from faults.grounds.pbs import PbsSite
from faults.grounds.ray import RayCluster
from faults.grounds.rented import Rented
from faults.grounds.slurm import Batch
from faults.grounds.ssh import Hosts


def prepare(target, *, extras):
    """Without `extras`, SSH hosts have no containers and buckets, which take seconds to start."""
    if target == "ssh":
        return Hosts(extras)
    kinds = {"slurm": Batch, "pbs": PbsSite, "kubernetes": Kube, "ray": RayCluster}
    return kinds[target]() if target in kinds else Rented(target)
