"""Run an ML job file on whatever compute you can reach, and bring its logs and results back."""

import sys

from farcast.moved import MovedModules

__version__ = "0.1.0"

sys.meta_path.append(MovedModules())

TYPE_CHECKING = False
if TYPE_CHECKING:
    from farcast.api.client import Client as Client
    from farcast.api.client import run as run
    from farcast.api.executor.executor import Executor as Executor
    from farcast.api.files import check as check
    from farcast.api.files import convert as convert
    from farcast.api.files import schema as schema
    from farcast.api.group import GroupHandle as GroupHandle
    from farcast.api.handle import JobHandle as JobHandle
    from farcast.model.errors import CallError as CallError
    from farcast.model.errors import Detached as Detached
    from farcast.model.errors import FarcastError as FarcastError
    from farcast.model.errors import InfrastructureError as InfrastructureError
    from farcast.model.errors import InputError as InputError
    from farcast.model.errors import UnreachableError as UnreachableError
    from farcast.model.groups import Trial as Trial
    from farcast.model.job import Job as Job
    from farcast.model.reading import FileError as FileError
    from farcast.model.reports import SuiteReport as SuiteReport
    from farcast.model.status import JobStatus as JobStatus

_EXPORTS = {
    "api.client": ("Client", "run"),
    "api.executor.executor": ("Executor",),
    "api.files": ("check", "convert", "schema"),
    "api.group": ("GroupHandle",),
    "api.handle": ("JobHandle",),
    "model.errors": ("CallError", "Detached", "FarcastError", "InfrastructureError", "InputError", "UnreachableError"),
    "model.groups": ("Trial",),
    "model.job": ("Job",),
    "model.reading": ("FileError",),
    "model.reports": ("SuiteReport",),
    "model.status": ("JobStatus",),
}
__all__ = [name for names in _EXPORTS.values() for name in names]


def __getattr__(name: str) -> object:
    # Every command imports this package first, and most need little of it.
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(__import__(f"farcast.{module}", fromlist=[name]), name)
    raise AttributeError(f"module 'farcast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
