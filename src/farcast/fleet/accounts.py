"""The user's clouds, and the mark by which what Farcast makes there is told from everything else."""

import contextlib
import os
from collections.abc import Sequence

from msgspec.structs import replace

from farcast import plugins
from farcast.fleet import CLOUD, PROVIDERS
from farcast.fleet.context import Fleet
from farcast.model.errors import FarcastError, InputError
from farcast.model.status import Finding


def names() -> list[str]:
    return plugins.names(PROVIDERS)


def meant_by(target: str, asked_for: Sequence[str] = ()) -> list[str]:
    """Returns the clouds that a target for rent stands for. A job's `resources.clouds` narrow `cloud` down."""
    named = asked_for if target == CLOUD else [target]
    return [cloud for cloud in names() if not named or cloud in named]


def is_set_up(fleet: Fleet, cloud: str) -> bool:
    return _is_allowed(cloud) and fleet.provider(cloud).is_set_up()


def remedy(fleet: Fleet, cloud: str) -> str:
    return fleet.provider(cloud).remedy if _is_allowed(cloud) else "Add it to FARCAST_CLOUDS, or unset that."


def set_up(fleet: Fleet) -> list[str]:
    return [cloud for cloud in names() if is_set_up(fleet, cloud)]


def owner(fleet: Fleet) -> str:
    """Made of the computer, the user and the path of FARCAST_HOME, so that it outlives everything in that folder."""
    import hashlib

    return hashlib.sha256(os.fsencode(who(fleet))).hexdigest()[:10]


def who(fleet: Fleet) -> str:
    computer = os.uname().nodename
    with contextlib.suppress(OSError), open("/etc/machine-id") as file:
        computer = file.read().strip() or computer
    return os.environ.get("FARCAST_OWNER") or f"{computer} {os.getuid()} {fleet.home.path}"


def diagnose(fleet: Fleet, cloud: str, *, asked_for: bool) -> list[Finding]:
    """A cloud that the user did not ask about need not be set up."""
    from farcast.providers.base import Diagnosing

    account = fleet.provider(cloud)
    if not is_set_up(fleet, cloud):
        return [
            Finding(cloud, "error" if asked_for else "ok", f"not set up. {remedy(fleet, cloud)}", unused=not asked_for)
        ]
    try:
        whose = Finding(cloud, "ok", account.check())
    except InputError as error:
        return [Finding(cloud, "error" if asked_for else "warning", str(error))]
    except FarcastError as error:
        return [Finding(cloud, "error" if asked_for else "warning", f"{str(error).rstrip('.')}. {account.remedy}")]
    try:
        found = account.diagnose() if isinstance(account, Diagnosing) else []
    except FarcastError as error:
        found = [Finding(cloud, "warning", f"its quotas could not be read: {error}")]
    if not asked_for:
        found = [replace(one, level="warning") if one.level == "error" else one for one in found]
    return [whose, *found]


def _is_allowed(cloud: str) -> bool:
    """Credentials may be there only for buckets."""
    return cloud in os.environ.get("FARCAST_CLOUDS", cloud).replace(",", " ").split()
