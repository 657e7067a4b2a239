"""The optional protocols of a scheduler. A scheduler inherits those that it implements, and callers use `isinstance`.

Most were released as a boolean on `Scheduler`. Such a protocol sets its boolean for code that still reads it, and a
plugin that only sets the boolean counts as an instance of the protocol.
"""

import abc
from typing import TYPE_CHECKING

from farcast.model.launch import Launch

if TYPE_CHECKING:
    from farcast.model.job import Job
    from farcast.model.launch import Cluster
    from farcast.model.submission import Submission


class _Capability(abc.ABCMeta):
    def __instancecheck__(cls, instance: object) -> bool:
        flag = vars(cls).get("_released_flag")
        return bool(getattr(instance, flag, False)) if flag else super().__instancecheck__(instance)


class WithQueue(metaclass=_Capability):
    """The scheduler can hold a job back, or end it without the runners' knowledge.

    A follower therefore calls `observe` now and then, and shows the reason in `NodeReport.waiting`.
    """

    _released_flag = "has_queue"
    has_queue = True


class WithSharedWorkspace(metaclass=_Capability):
    """All nodes of a job work in one workspace, on a shared file system."""

    _released_flag = "shares_workspace"
    shares_workspace = True


class WithMixedMachines(metaclass=_Capability):
    """The nodes of one job may differ. Any other scheduler gets a job whose `resources` are enough for every rank."""

    _released_flag = "mixes_machines"
    mixes_machines = True


class WithTransientNodes(metaclass=_Capability):
    """Nodes are made for a launch, and the launch holds them until `release_launch`.

    Routes raise `NotYetError` before a node is up and `GoneError` after it is gone, and `start` may do the same. When a
    node disappears, the scheduler's reason in `observe` counts for more than that of the other nodes' runners.
    `Scheduler.keeps_files` and `Scheduler.files_outlast_nodes` say what becomes of the job folders.
    """

    _released_flag = "is_transient"
    is_transient = True

    @abc.abstractmethod
    def release_launch(self, launch: Launch) -> None:
        """Gives back the nodes of a launch that has ended and has nothing left to fetch. It may be repeated."""


class WithOrdering(metaclass=_Capability):
    """The target holds a pipeline's step back until the launches in `Submission.step.needs` have succeeded.

    It skips the step if one of them has not. A pipeline on such a target needs no client.
    """

    @abc.abstractmethod
    def can_wait_for(self, launch: Launch, job: "Job", cluster: "Cluster") -> bool:
        """Returns whether this job, in this cluster, can be held back for a launch on the same target."""

    def is_stranded(self, launch: Launch, submission: "Submission") -> bool:
        """Returns whether a step whose needs have succeeded will never hear of that."""
        return False
