"""Machines for rent: what is offered, what a cloud can do, and what has been rented."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

from farcast.model.errors import InputError
from farcast.model.resources import Machine

DEFAULT_DISK = 200
"""Gigabytes. An image with GPU drivers fills a good part of it."""
HOURS_A_MONTH = 730
_ASK_EVERY = 60

Obstacle = Literal["no quota", "no stock", "not allowed"]
"""Why an account cannot have a machine."""


class Restriction(Struct, frozen=True, kw_only=True):
    """Machines that a catalog lists, but that a cloud does not sell or Farcast cannot use without more ado."""

    why: str
    """It follows the instance type and its cloud in a sentence."""
    types: str = ".*"
    gpus: str = ".*"
    """Patterns for the whole name of the instance type and of the GPU."""
    unless: tuple[Literal["spot", "on demand", "reservation", "own image", "named", "one node"], ...] = ()
    """Any of these lifts it. `named` means that the job has the type in `instance_types`."""


class LabelRule(Struct, frozen=True):
    keys: str
    values: str
    """Patterns for the whole text."""
    in_words: str


class Traits(Struct, frozen=True, kw_only=True):
    """What the planner has to know of a cloud."""

    stops: bool = True
    stops_spot: bool = False
    stops_with_disk: bool = True
    containers: bool = True
    spot: bool = True
    several_nodes: bool = True
    disk_prices: dict[str, float] = {}
    """Dollars a month for a gigabyte of each tier. Without any, the disk comes with the machine."""
    fast_types: str | None = None
    """A pattern for the instance types that have a fast interconnect."""
    caveats: tuple[str, ...] = ()
    restrictions: tuple[Restriction, ...] = ()
    labels: LabelRule | None = None
    boot_timeout: float = 900
    """Seconds that a machine may take to start."""
    disk_fees: dict[str, float] = {}
    """Dollars a month for each disk of a tier, whatever its size."""
    least_disk: int = 0
    """The gigabytes of the default image."""
    disk_sizes_double: bool = False
    """A disk bills as the next power of two."""
    scratch_disk: int = 0
    """The gigabytes of a further disk, which bills only while the machine runs."""
    stopped_disk_price: float | None = None
    persistent_disk_price: float | None = None
    """Dollars a month for a gigabyte, where that is not the price of its tier."""
    address_price: float = 0
    """Dollars an hour for a public address."""
    keeps_address: bool = False
    """The address also bills while the machine is stopped."""

    def can_stop(self, offer: "Offer", persistent_disk: float | None) -> bool:
        if offer.is_tpu and (offer.spot or offer.nodes > 1):
            return False
        return (self.stops_spot if offer.spot else self.stops) and (self.stops_with_disk or not persistent_disk)


class Offer(Struct, frozen=True, kw_only=True):
    """The fields are the keys of `farcast plan --json`. Prices are dollars for all nodes."""

    target: str
    region: str | None = None
    zone: str | None = None
    instance_type: str | None = None
    nodes: int = 1
    gpu: str | None = None
    gpus_per_node: int = 0
    spot: bool = False
    price_per_hour: float = 0
    disk_price_per_hour: float = 0
    cpus: float | None = None
    memory: float | None = None
    arch: str | None = None
    set_up: bool = True
    choice: int = 0
    """Which of the job's `any_of` it meets."""
    address_price_per_hour: float = 0
    stopped_price_per_hour: float | None = None
    obstacle: Obstacle | None = None
    note: str | None = None
    """What the cloud has said of it: with an obstacle the details and the remedy, and otherwise a warning."""

    @property
    def place(self) -> str:
        return " ".join(filter(None, [self.target, self.zone or self.region]))

    @property
    def hourly(self) -> float:
        """The whole price while the machines run."""
        return self.price_per_hour + self.disk_price_per_hour + self.address_price_per_hour

    @property
    def hourly_stopped(self) -> float:
        return self.disk_price_per_hour if self.stopped_price_per_hour is None else self.stopped_price_per_hour

    @property
    def is_tpu(self) -> bool:
        return (self.gpu or "").startswith("tpu")


class Plan(Struct, frozen=True, kw_only=True):
    offers: tuple[Offer, ...]
    """Best first, each in the cheapest zone of its region."""
    warnings: tuple[str, ...] = ()
    prices_from: dict[str, float] = {}
    """When each cloud's prices were fetched."""
    restarts: str | None = None
    """The stopped cluster that would be started, in place of renting anything new."""
    times: int = 1
    """How many of it a sweep would rent at once."""

    @property
    def most_per_hour(self) -> float:
        """What agreeing to it may cost for the machines alone."""
        return max(offer.price_per_hour for offer in self.offers) * self.times

    @property
    def most_hourly(self) -> float:
        """What agreeing to it may cost with disks and addresses."""
        return max(offer.hourly for offer in self.offers) * self.times


Consent = bool | Callable[[Plan], bool]
"""Whether money may be spent, or a function that is shown the plan and says so."""


class Budget:
    """A consent that was given earlier, for one job. It has a limit in dollars an hour for each question, in order."""

    def __init__(self, limits: Sequence[float]) -> None:
        self._limits = list(limits)

    @property
    def ceiling(self) -> float:
        """The limit for the next question. Dearer offers that have appeared meanwhile are left out of it."""
        return self._limits[0] + 1e-6 if self._limits else 0

    def __call__(self, plan: Plan) -> bool:
        if plan.most_hourly > self.ceiling:
            raise InputError(
                f"its machines would cost up to ${plan.most_hourly:.2f} an hour now, and ${self.ceiling:.2f} was "
                "agreed to. `farcast rerun --failed` asks again."
            )
        self._limits = self._limits[1:] or self._limits
        return True


class CapacityWait(Struct, frozen=True):
    """A job's wait for machines. It is stored, and its times are Unix times."""

    until: float
    due: float
    """When to ask the clouds again."""


def wait_after_refusal(earlier: CapacityWait | None, longest: float | None, now: float) -> CapacityWait | None:
    """Returns None once the job has waited for `longest` seconds since it was first refused."""
    until = earlier.until if earlier else now + (longest or 0)
    return CapacityWait(until, min(until, now + _ASK_EVERY)) if now < until else None


class Rental(Struct, frozen=True, kw_only=True):
    """Machines that are made and deleted together. It is stored, so a new field needs a default."""

    id: str
    """Every resource has it in its name or tags, and it contains the `owner`."""
    owner: str
    offer: Offer
    account: str | None = None
    """The one at its cloud that it was made with."""
    cluster: str = ""
    project: str = ""
    named: bool = False
    machine: Machine = Machine()
    labels: dict[str, str] = {}
    idle_timeout: float = 0
    on_idle: str = "down"
    confirmed: tuple[Offer, ...] = ()
    """What may be rented in its place after a preemption."""
    joinable: bool = False
    """Other rentals may be put in its private network."""
    joins: str | None = None
    """The rental whose private network it is in."""
    disk_name: str | None = None
    disk: str | None = None
    """The cloud's id of the persistent disk."""
    disk_is_new: bool = False
    state: Literal["creating", "running", "stopped", "deleting", "ended"] = "creating"
    used: bool = False
    """A job has been recorded for it. Until then it belongs to the command that is making it."""
    launches: tuple[str, ...] = ()
    """Those that still need it, by their first folder."""
    uses: dict[str, tuple[float, float | None]] = {}
    """When each job had it."""
    lost: tuple[int, ...] = ()
    """Ranks whose machine is gone."""
    addresses: tuple[str, ...] = ()
    """Where each node is for the others."""
    controller: str | None = None
    """The job of the controller that looks after it, in place of this client."""
    torn_down: bool = False
    created: float = 0
    ended: float | None = None
    idle_since: float | None = None
    periods: tuple[tuple[float, float | None], ...] = ()
    """When it was running."""
    containers: bool = False
    """Its machines need a container engine."""
    lifetime: float | None = None
    """Seconds of running that its job cannot outlast. After them, a cloud that has an expiry stops it."""
    unlisted: bool = False
    """Machines have been asked for that the cloud has neither refused nor listed yet."""
    format: int = 1

    @property
    def exists(self) -> bool:
        """Its machines have been made, and are not being deleted."""
        return self.state in ("running", "stopped")

    @property
    def tags(self) -> dict[str, str]:
        return self.labels | {"farcast-owner": self.owner, "farcast-rental": self.id}

    @property
    def network(self) -> str | None:
        """The id of the rental that its private network is named after, if it needs one."""
        return self.joins or (self.id if self.joinable or self.offer.nodes > 1 else None)

    @property
    def disk_size(self) -> int:
        return math.ceil(self.machine.disk or DEFAULT_DISK)

    @property
    def persistent_size(self) -> int:
        return math.ceil(self.machine.persistent_disk or 0)

    @property
    def tier(self) -> str:
        return self.machine.disk_tier or "medium"

    @property
    def image(self) -> str | None:
        return self.machine.image_ids.get(self.offer.region or "") or self.machine.image_id

    @property
    def most_per_node(self) -> float:
        """The highest price of one machine that the user has agreed to."""
        offer = self.offer
        agreed = max(one.hourly for one in (offer, *self.confirmed)) - (offer.hourly - offer.price_per_hour)
        return min(agreed / offer.nodes, self.machine.max_price or agreed)

    @property
    def hosts(self) -> list[str]:
        """The nodes' names, at the cloud and for SSH."""
        return [f"{self.id}-{rank}" for rank in range(self.offer.nodes)]


class Stray(Struct, frozen=True, kw_only=True):
    """Something of this user's at a cloud, found by its tags."""

    cloud: str
    id: str
    """Of the rental, or of the disk."""
    region: str | None = None
    zone: str | None = None
    kind: Literal["machines", "tpu", "disk"] = "machines"

    def __str__(self) -> str:
        return " ".join(filter(None, [self.kind, self.id, "at", self.cloud, self.zone or self.region]))


class CloudSearch(Struct, frozen=True, kw_only=True):
    """What the clouds have of this user's that no cluster accounts for."""

    doomed: tuple[Stray, ...] = ()
    """What may be deleted."""
    kept: dict[str, str] = {}
    """The rest, each with the reason to keep it."""
    unread: dict[str, str] = {}
    """The clouds and regions that could not be searched, each with its error."""
    closed: tuple[str, ...] = ()
    """Those of the unread regions that the user may not use at all, as under an organization's policy."""


class Spend(Struct, frozen=True, kw_only=True):
    """One line of `farcast cost`."""

    name: str
    hours: float
    dollars: float
    price_per_hour: float = 0
    """What it costs now."""


class DailySpend(Struct, frozen=True, kw_only=True):
    day: str
    """As `2026-01-31`."""
    project: str
    cloud: str
    dollars: float


class GpuPrice(Struct, frozen=True, kw_only=True):
    """One line of `farcast gpus`: the cheapest machine of one cloud with so many of one accelerator."""

    gpu: str
    gpus_per_node: int
    vram: float | None
    compute_capability: float | None
    target: str
    instance_type: str | None
    region: str | None
    price_per_hour: float | None
    spot_price_per_hour: float | None
    set_up: bool
