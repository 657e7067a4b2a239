"""What a round runs, and what befalls it when. Pure: a seed, a target and a number always give the same plan."""

import random
from dataclasses import dataclass

MILD = ("kill client", "restart sshd", "cut link", "stall link", "fill client disk", "skew client", "skew node")
"""None of these may change how a job ends."""
_OF_THE_DISK = ("purge node", "read-only disk")
HARSH = ("kill runner", "restart node", "unplug node", "fill node disk", "preempt", *_OF_THE_DISK)
FAULTS = (*MILD, *HARSH, "kill controller")
CLOUDS = ("aws", "azure", "gcp", "lambda", "runpod")
TARGETS = ("ssh", "slurm", "pbs", "kubernetes", "ray", *CLOUDS)

_IMPOSSIBLE = {
    "ssh": {"preempt"},
    "pbs": {"restart node"},
    "kubernetes": {"restart node"},
    "ray": {"restart sshd", "restart node", "skew node", "preempt"},
    "lambda": {"preempt"},
}
_WINDOWS = {"launch": 1.5, "submit": 0.8, "run": 5.0, "end": 0.8}
"""Seconds after the first command starts, the job is recorded, the script starts, and the script is told to end."""


@dataclass(frozen=True)
class Fault:
    kind: str
    phase: str
    delay: float
    seconds: float
    """How long it lasts."""
    choice: int
    """Picks the victim and the variant."""

    @property
    def skew(self):
        """The seconds by which it sets a clock wrong."""
        return (90, -90, 3600, -3600, 30 * 86400, -30 * 86400)[self.choice // 7 % 6]


@dataclass(frozen=True)
class Plan:
    target: str
    number: int
    faults: tuple[Fault, ...] = ()
    nodes: int = 1
    attempts: int = 1
    fails_first: bool = False
    """The script fails on its first attempt."""
    trials: int = 0
    detached: bool = False
    container: bool = False
    mount: bool = False
    volume: bool = False
    """On Kubernetes, the job's folder outlives its pod."""
    controller: bool = False
    """A controller on the client's machine drives it, while the user's commands come and go."""

    @property
    def name(self):
        return f"{self.target}-{self.number}"


def draw(seed, target, number):
    dice = random.Random(f"{seed} {target} {number}")
    mild, harsh = ([kind for kind in kinds if kind not in _IMPOSSIBLE.get(target, ())] for kinds in (MILD, HARSH))
    # A round without a harsh fault is held to an exact result, so some have none.
    kinds = [
        *mild,
        "kill client",
        "cut link",
        *dice.sample([*harsh[: -len(_OF_THE_DISK)], "kill runner"], dice.choice((0, 1, 2, 2, 3))),
    ]
    # These two have dice of their own, and so come often enough to meet the others.
    kinds += [kind for kind in _OF_THE_DISK if random.Random(f"{seed} {target} {number} {kind}").random() < 0.35]
    has_controller = random.Random(f"{seed} {target} {number} controller").random() < 0.3
    kinds += ["kill controller"] * has_controller
    faults = [
        Fault(
            kind,
            phase := dice.choice(("launch", "submit", "submit", "run", "run", "run", "run", "end", "end")),
            round(dice.uniform(0, _WINDOWS[phase]), 2),
            # One in twenty outlasts the silence after which a client gives a connection up.
            round(dice.uniform(0.3, 4) if dice.random() < 0.95 else dice.uniform(13, 15), 2),
            dice.randrange(1000),
        )
        for kind in kinds
    ]
    return Plan(
        target,
        number,
        tuple(faults),
        nodes=2 if dice.random() < 0.35 and target != "runpod" else 1,
        attempts=dice.choice((1, 4, 4)),
        fails_first=dice.random() < 0.2,
        trials=3 * (dice.random() < 0.15),
        detached=dice.random() < 0.25,
        container=dice.random() < 0.2 and target == "ssh",
        mount=dice.random() < 0.2 and target == "ssh",
        volume=dice.random() < 0.6 and target == "kubernetes",
        controller=has_controller,
    )
