"""Chooses a batch system's module by its name, and imports only that one."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.runner.batch.system import System


def system_named(name: str) -> System:
    if name == "slurm":
        from farcast.runner.batch.slurm import Slurm

        return Slurm()
    from farcast.runner.batch.pbs import Pbs

    return Pbs()
