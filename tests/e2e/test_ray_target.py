"""What only a target of type `ray` does. The conformance suite has the rest."""

import hashlib
import os
from contextlib import closing
from pathlib import Path

import pytest

from driver import eventually
from farcast.model.job import Job
from farcast.model.resources import Gpus, Resources
from farcast.schedulers.ray import nodes
from farcast.transport.ray.api import Dashboard, Refused
from farcast.transport.ray.routes import RayLink, RayRoute
from lab import ray


def dashboard():
    return Dashboard(**ray.cluster())


def test_a_job_holds_its_gpu_in_ray_and_the_next_waits_there(farcast, ray_target, signals):
    farcast.job_file(resources={"gpus": "A100"}, run=f"echo $CUDA_VISIBLE_DEVICES $RAY_ADDRESS; {signals.wait()}")
    first = farcast.submit("--on", ray_target)
    farcast.await_log(first, ":6379")
    assert farcast("logs", first).stdout.startswith("0 10.77.")
    second = farcast.submit("--on", ray_target)
    farcast.await_reason(second, "waiting for Ray to find room")
    farcast("cancel", second)
    dashboard().ask("POST", f"/api/jobs/farcast-{first}-1/stop")
    assert "SIGTERM" in farcast("wait", first, status=125).stderr
    assert farcast.status(second)["state"] == "cancelled"
    eventually(lambda: dashboard().job(f"farcast-{second}-1")["status"] in ("STOPPED", "FAILED"))


def test_a_link_waits_when_the_dashboard_serves_a_missing_file_as_empty(ray_target, monkeypatch):
    route = RayRoute(dashboard(), next(iter(dashboard().nodes())), "~/.farcast")
    RayLink(route, "true").close()  # Starts the bridge.
    fetch, answers = RayLink._fetch, iter([b"", Refused("A file is not found", 500)])

    def busy(link, segment):
        if isinstance(answer := next(answers, None), Refused):
            raise answer
        return fetch(link, segment) if answer is None else answer

    monkeypatch.setattr(RayLink, "_fetch", busy)
    with closing(RayLink(route, "echo open")) as link:
        assert os.read(link.incoming, 100) == b"open\n"


@pytest.mark.thorough
def test_large_files_travel_both_ways_through_the_dashboard(farcast, ray_target):
    data = os.urandom(20 * 2**20)  # More than the bridge lets lie unread.
    farcast.write("data", data)
    farcast("run", "--on", ray_target, "--", "sh", "-c", "cp data $FARCAST_OUTPUT_DIR")
    back = farcast.project / "farcast-outputs" / farcast.status()["id"] / "data"
    assert hashlib.sha256(back.read_bytes()).digest() == hashlib.sha256(data).digest()


def test_what_cannot_work_is_said_before_anything_starts(farcast, ray_target):
    assert (
        "1 x A100, 4 CPUs" in farcast("run", "--on", ray_target, "resources.gpus=H100", "--", "true", status=2).stderr
    )
    address, wrong = ray.cluster()["address"], Path(farcast.write("token", "wrong"))
    farcast.add_target("stranger", type="ray", address=address, token_file=str(wrong))
    assert "refuses the token" in farcast("run", "--on", "stranger", "--", "true", status=2).stderr
    farcast.add_target("closed", type="ray", address="http://127.0.0.1:9")
    assert "is unreachable" in farcast("run", "--on", "closed", "--", "true", status=125).stderr
    farcast.add_target("client", type="ray", address="ray://head:10001")
    assert "http://head:8265" in farcast("run", "--on", "client", "--", "true", status=2).stderr
    assert farcast.jobs() == []


def test_a_node_with_room_is_chosen_before_a_warm_one():
    alive = {host: {"node_id": f"id-{host}", "resources_total": {"CPU": 4}} for host in "ab"}
    job, usage = Job(run="true", resources=Resources(cpus=2)), {"id-a": {"CPU": [3, 4]}}
    chosen = [nodes.choose(job, alive, usage, ["a"], (), pinned=pinned)[0].host for pinned in (False, True)]
    assert chosen == ["b", "a"]
    assert [placements[0].host for placements in nodes.spread(job, alive, usage, 3)] == ["b", "b", "a"]


@pytest.mark.parametrize(
    ("labels", "fits"), [(["A100"], True), (["A100", "A100-80G"], True), (["A100", "A100-40G"], False)]
)
def test_a_gpu_of_another_announced_size_does_not_fit(labels, fits):
    node = {"node_id": "id", "resources_total": {"GPU": 1} | {f"accelerator_type:{label}": 1 for label in labels}}
    job = Job(run="true", resources=Resources(gpus=Gpus(names=("A100-80GB",))))
    assert bool(nodes.choose(job, {"a": node}, {}, (), (), pinned=False)) is fits
