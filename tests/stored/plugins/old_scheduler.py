"""A scheduler written for release 0.1.0. Never update it: it stands for the plugins that users have.

A node is a box: a folder that `place` makes and that `let_go` or `forgo` deletes. Each call is noted in a ledger.
"""

import os
import shutil
import sys
import time
from collections.abc import Collection, Sequence

import msgspec
from msgspec.structs import replace

from farcast.model.errors import GoneError
from farcast.model.job import Job
from farcast.model.launch import Cluster, Launch, NodeReport, Seat, Target
from farcast.model.status import Finding
from farcast.model.submission import Submission
from farcast.runner.protocol.files import private_folder
from farcast.schedulers import provisions
from farcast.schedulers.base import ANSWER_PATIENCE, LaneWish, Scheduler, Surroundings
from farcast.schedulers.checkup import findings
from farcast.schedulers.handover import probe, submit_to_agents
from farcast.schedulers.settings import HostSettings
from farcast.schedulers.specs import spec_of
from farcast.transport.bootstrap import PYTHON_FLAGS
from farcast.transport.channel import Channel, Link, Route


class BoxSettings(HostSettings, frozen=True, kw_only=True):
    shelf: str


class BoxRoute(msgspec.Struct, frozen=True):
    """Farcast cannot tell that it leads to this machine."""

    root: str
    name: str

    def open(self, program: str, *, may_prompt: bool) -> Link:
        if not os.path.isdir(self.root):
            raise GoneError(f"{self.name} is gone")
        return Channel([sys.executable, PYTHON_FLAGS, "-c", program])

    def shell(self, script: str, *, terminal: bool) -> list[str]:
        return ["sh", "-c", script]

    def hang_up(self) -> None:
        """Channels to a box share nothing."""


class Boxes(Scheduler):
    Settings = BoxSettings
    has_queue = True
    is_transient = True
    keeps_files = False

    def __init__(self, target: Target, surroundings: Surroundings) -> None:
        super().__init__(target, surroundings=surroundings)
        self.settings = msgspec.convert(target.settings, BoxSettings)
        self.context = "a name of the plugin's own"
        self._made: list[str] = []

    def place(self, job: Job, cluster: Cluster, snapshots: Sequence[str], avoid: Collection[str]) -> tuple[Seat, ...]:
        box = f"box-{os.urandom(4).hex()}"
        self._made.append(private_folder(self.route(box).root))
        self._note("place")
        while os.path.exists(os.path.join(self.settings.shelf, "sold-out")):
            time.sleep(0.05)
        assert probe(self.surroundings, self.route(box), snapshots)["facts"]["cpus"] > 0
        provisions.require_abilities(surroundings=self.surroundings, route=self.route(box), job=job, engine="auto")
        return (Seat(host=box),)

    def place_lanes(self, job: Job, cluster: Cluster, wish: LaneWish) -> list[tuple[Seat, ...]]:
        self._note("place_lanes")
        return [wish.seats]

    def start(self, launch: Launch, submission: Submission, secrets: dict[str, str]) -> Launch:
        launch = replace(launch, seats=tuple(replace(seat, addresses=("127.0.0.1",)) for seat in launch.seats))
        peers = self.settings.peers(launch.token, launch.seats[0].addresses)
        spec = spec_of(launch, submission, 0, peers, leasing=True, engine="auto")
        submit_to_agents(self, launch, submission, [spec], secrets, {})
        with self.surroundings.sessions.borrow(self.route(launch.seats[0].host)) as session:
            session.tell("confirm", folder=launch.folder(0))
            session.ask("ping", patience=ANSWER_PATIENCE)
        self._made.clear()
        return replace(launch, submitted=True, handle="lane" if submission.lane else "job")

    def route(self, host: str) -> Route:
        return BoxRoute(os.path.join(self.settings.shelf, host), host)

    def observe(self, launches: Sequence[Launch], *, seconds: float | None, may_prompt: bool) -> list[list[NodeReport]]:
        def report(launch: Launch) -> NodeReport:
            route, folder = self.route(launch.seats[0].host), launch.folder(0)
            if not os.path.isdir(route.root):
                gone = {"cause": "lost", "message": "its box is gone", "exit_code": None, "node": 0}
                return NodeReport([{"event": "ended", "files": 0, **gone}])
            answer = self.surroundings.sessions.ask(route, "status", patience=ANSWER_PATIENCE, folders=[folder])
            return NodeReport(answer["events"][folder])

        return [[report(launch)] for launch in launches]

    def cancel(self, launch: Launch, *, may_prompt: bool = True) -> None:
        if os.path.isdir(self.route(launch.seats[0].host).root):
            super().cancel(launch, may_prompt=may_prompt)

    def diagnose(self) -> list[Finding]:
        return findings(self.target.name, self.surroundings.sessions.ask(self.route("."), "examine"))

    def forgo(self) -> None:
        self._note("forgo")
        while self._made:
            shutil.rmtree(self._made.pop())

    def let_go(self, launch: Launch) -> None:
        self._note("let_go")
        shutil.rmtree(self.route(launch.seats[0].host).root, ignore_errors=True)
        super().let_go(launch)

    def release(self, cluster: Cluster) -> None:
        self._note(f"release {cluster.name}")

    def _note(self, call: str) -> None:
        with open(os.path.join(self.settings.shelf, "ledger"), "a") as ledger:
            ledger.write(call + "\n")
