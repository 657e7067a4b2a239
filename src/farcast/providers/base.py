"""The interface of a cloud, and the optional protocols that only some clouds implement."""

import abc
import importlib
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeVar, runtime_checkable

from msgspec import Struct

from farcast.model.backoff import Backoff
from farcast.model.clouds import Obstacle, Offer, Rental, Stray, Traits
from farcast.model.errors import FarcastError, InfrastructureError, UnreachableError, missing_extra
from farcast.model.mandate import Credentials

if TYPE_CHECKING:
    from farcast.model.resources import Machine
    from farcast.model.status import Finding
    from farcast.providers.boot import Boot

Scope = Literal["zone", "region", "quota", "cloud"]
State = Literal["starting", "running", "stopping", "stopped"]
Item = TypeVar("Item")
Value = TypeVar("Value")

RIGHTS = "docs/cloud-rights.md has the policy that Farcast needs"
_AT_ONCE = 64


class CloudError(InfrastructureError):
    """A cloud refused a request. `rules_out` says which other offers are not worth trying.

    `zone`: this instance type in this zone. `quota`: this type in this region. `region` and `cloud`: everything there.
    """

    is_definite = True
    """False after a server error, when the request may have been carried out all the same."""

    def __init__(
        self, message: str, rules_out: Scope = "quota", code: str = "", obstacle: Obstacle | None = None
    ) -> None:
        super().__init__(f"{obstacle}: {message}" if obstacle else message)
        self.detail = message
        self.rules_out = rules_out
        self.code = code
        self.obstacle = obstacle


class PartlySurveyed(InfrastructureError):
    """`survey` could not read some regions. `strays` has what it found in the others."""

    def __init__(self, strays: list[Stray], unread: Mapping[str, object]) -> None:
        """`unread` has each region's error, or words for it."""
        super().__init__(f"{', '.join(unread)} could not be searched")
        self.strays = strays
        self.unread = {place: str(why) for place, why in unread.items()}
        self.closed = [place for place, why in unread.items() if getattr(why, "obstacle", None) == "not allowed"]
        """Those of the regions that this login may not use at all."""


class Node(Struct, frozen=True):
    """A machine that exists. One that is deleted, or being deleted, is not listed."""

    rank: int
    state: State
    address: str | None = None
    private_address: str | None = None
    port: int = 22


class Provider(abc.ABC):
    """Registered in the entry point group `farcast.providers`. Importing its module must not import an SDK."""

    name: ClassVar[str]
    traits: ClassVar[Traits]
    login: ClassVar[str]
    """The user on its machines."""
    remedy: ClassVar[str]
    """How to get credentials."""
    honours: ClassVar[frozenset[str]] = frozenset()
    """The job keys that it acts on, beyond those that every cloud does."""

    @abc.abstractmethod
    def is_set_up(self) -> bool:
        """Whether there seem to be credentials. It uses neither the network nor an SDK."""

    @abc.abstractmethod
    def check(self) -> str:
        """Tries the credentials, and says whose they are."""

    def account(self) -> str | None:
        """Identifies the account that the credentials are for. The text is stored, so it must hold no secret."""
        return None

    def caveats(self, offer: Offer, machine: "Machine") -> list[str]:
        """What the user should know before paying for this offer, beyond `traits.caveats`. It makes no request."""
        return []

    @abc.abstractmethod
    def create(self, rental: Rental, boot: "Boot") -> None:
        """Requests the machines. Apart from a disk, nothing that costs money may exist before a machine runs `boot`."""

    @abc.abstractmethod
    def nodes(self, rental: Rental) -> list[Node]: ...

    @abc.abstractmethod
    def delete(self, rental: Rental) -> bool:
        """Deletes everything but the persistent disk, by the rental's id and place alone.

        Returns False if something is left, and it has to be called again later.
        """

    @abc.abstractmethod
    def survey(self, owner: str) -> list[Stray]:
        """Lists this owner's resources in every region. Raises PartlySurveyed if some regions could not be read."""

    @abc.abstractmethod
    def provide_disk(self, rental: Rental) -> tuple[str, bool]:
        """Finds or makes the persistent disk called `disk_name`. Returns its id, and whether it was made."""

    @abc.abstractmethod
    def delete_disk(self, disk: Stray) -> None: ...


@runtime_checkable
class Stopping(Protocol):
    def stop(self, rental: Rental) -> None: ...

    def start(self, rental: Rental) -> None: ...


@runtime_checkable
class Quoting(Protocol):
    def quote(self, offer: Offer) -> float:
        """Today's price for all nodes. Raises CloudError if none are in stock."""


@runtime_checkable
class Screening(Protocol):
    def screen(self, offers: Sequence[Offer], machines: "Sequence[Machine]") -> list[Offer]:
        """Returns the offers with the cloud's own prices, and with an obstacle where the account cannot have one.

        An offer's `choice` is its index in `machines`. An unknown quota is no obstacle. It only reads from the cloud.
        """


@runtime_checkable
class Diagnosing(Protocol):
    def diagnose(self) -> "list[Finding]":
        """Reports the account's quotas, and what it lacks for a first launch. It only reads from the cloud."""


@runtime_checkable
class Expiring(Protocol):
    """For a cloud on which `create` schedules a stop, in case the machines never start their own idle timer."""

    def lift_boot_expiry(self, rental: Rental) -> None: ...


@runtime_checkable
class Exporting(Protocol):
    """For a cloud that a controller on another machine can use."""

    def export_credentials(self) -> Credentials: ...


@runtime_checkable
class Guarding(Protocol):
    """For a cloud whose machines can only power off. The client chooses whether that stops or deletes them."""

    def guard(self, rental: Rental, *, keep: bool) -> None: ...


def sdk(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise missing_extra(extra, extra) from None


def ask_each(ask: Callable[[Item], Value], items: Iterable[Item]) -> dict[Item, Value | FarcastError]:
    """Calls `ask` for all distinct items in parallel. The threads do not keep an interrupted command alive."""
    from multiprocessing.pool import ThreadPool

    def answer(item: Item) -> Value | FarcastError:
        try:
            return ask(item)
        except FarcastError as error:
            return error

    if len(listed := list(dict.fromkeys(items))) < 2:
        return {item: answer(item) for item in listed}
    with ThreadPool(min(len(listed), _AT_ONCE)) as pool:
        return dict(zip(listed, pool.map(answer, listed, chunksize=1), strict=True))


def required(answer: Value | FarcastError) -> Value:
    if isinstance(answer, FarcastError):
        raise answer
    return answer


def rental_in(name: str, owner: str) -> str | None:
    """The id of this owner's rental that a resource is named after."""
    match = re.fullmatch(rf"(fc-{re.escape(owner)}-[0-9a-f]{{8}})(-[a-z0-9]+)?", name)
    return match[1] if match else None


def rank_in(name: str) -> int:
    return int(name.rpartition("-")[2])


def until(ask: Callable[[], Value | None], what: str, seconds: float = 900, longest_pause: float = 5) -> Value:
    """Polls `ask` until it returns something true, and returns that."""
    deadline, pauses = time.monotonic() + seconds, Backoff(0.1, longest_pause).pauses()
    while not (answer := ask()):
        if time.monotonic() > deadline:
            raise UnreachableError(f"gave up waiting for {what} after {seconds:g}s")
        time.sleep(next(pauses))
    return answer
