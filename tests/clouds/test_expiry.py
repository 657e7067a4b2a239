"""What ends a machine when the client never returns, beyond the idle timer's usual course."""

import json
import shlex

import pytest

from driver import eventually
from farcast.providers.watchdog import decide, of_slice
from lab.clouds.base import Hollow
from lab.clouds.runpod import RunPod


@pytest.mark.parametrize(
    ("own", "answers", "step"),
    [
        (["log"], [["log"], ["nothing"]], "delete"),
        (["log"], [["log"], ["active"]], None),
        (["log"], [["log"], ["outputs"]], None),
        (["log"], [["log"], None], None),
        ([], [[], None], "delete"),
    ],
)
def test_a_host_of_a_slice_decides_for_all(own, answers, step):
    assert decide({"on_idle": "down", "stop": None}, of_slice(answers, own)) == step


def test_idle_hosts_of_a_tpu_leave_the_slice_to_the_one_with_outputs(farcast, new_cloud):
    cloud = new_cloud("gcp").set_up()
    script = '[ "$FARCAST_NODE_RANK" != 2 ] || echo kept > "$FARCAST_OUTPUT_DIR/result"'
    job = farcast.submit("-y", "-c", "tpu", "resources.gpus=v6e-16", "--", "sh", "-c", script)
    farcast.await_state(job, "succeeded")
    rounds, serve = [], cloud.serve

    def note(request, path, *rest):
        if not request.from_client and "/nodes/" in path:
            rounds.append((request.command, request.client_address[0]))
        return serve(request, path, *rest)

    cloud.serve = note
    assert all(host.hurry_timer() for host in cloud.existing())
    # A host that asks for its peers again has decided to do nothing.
    others = [("GET", host.address) for rank, host in enumerate(cloud.existing()) if rank != 2]
    eventually(lambda: not cloud.existing() or all(rounds.count(one) >= 3 for one in others))
    assert cloud.states() == ["running"] * 4
    farcast("wait", job)
    assert farcast.outputs(job) == {"result": "kept\n"}
    eventually(lambda: not cloud.existing())


@pytest.mark.parametrize(
    ("words", "seconds"),
    [
        ("run timeout=1000 retry=2 grace=10", 2 * 1010),
        ("run max_cost=1", 3600 / 0.152397),
        ("run timeout=1000 -c dev", None),
        ("run", None),
        ("sweep timeout=1000 env.N=1,2", None),
    ],
)
def test_only_a_job_that_cannot_go_on_for_ever_gets_the_vendors_expiry(farcast, new_cloud, words, seconds):
    cloud = new_cloud("gcp")
    cloud.machine_type = Hollow
    farcast.job_file(run="true")
    farcast.start(*words.split(), "-y", "--on", "gcp")
    expiry = eventually(cloud.existing)[0].details["scheduling"].get("maxRunDuration")
    assert (expiry and int(expiry["seconds"])) == (seconds and round(seconds + 600 + 7200))


def test_a_machine_that_cannot_run_its_timer_switches_off(farcast, new_cloud):
    cloud = new_cloud("aws")

    def take_python_away(machine):
        machine.script = machine.script.replace("command -v python3", "false", 1)
        machine.install("apt-get", "#!/bin/sh\nexit 100\n")
        launch.kill()

    cloud.on_machine = take_python_away
    with cloud.lock:
        launch = farcast.start("run", "-y", "--on", "aws", "--", "true")
    eventually(lambda: cloud.machines and not cloud.existing())


def test_a_machine_that_may_not_delete_itself_stops_and_the_plan_has_said_so(farcast, new_cloud):
    cloud = new_cloud("gcp").set_up()
    cloud.has_timer_role = False
    assert (
        "only switches off, and its disk bills on"
        in farcast("run", "-y", "--on", "gcp", "-c", "dev", "--", "true").stderr
    )
    cloud.existing()[0].hurry_timer()
    eventually(lambda: cloud.states() == ["stopped"])


def test_a_job_with_an_image_gets_an_engine_at_boot(farcast, new_cloud):
    cloud = new_cloud("lambda")

    def take_engines_away(machine):
        machine.script = machine.script.replace("command -v docker", "false").replace("command -v podman", "false")
        machine.install("apt-get", '#!/bin/sh\necho "$@" >> /tmp/apt\n')

    cloud.on_machine = take_engines_away
    farcast.start("run", "-y", "--on", "lambda", "image=python", "--", "true")
    log = eventually(lambda: list(cloud.machines.values()))[0].folder / "tmp/apt"
    eventually(lambda: log.exists() and log.read_text().endswith("install -y docker.io\n"))


class BothVersions(RunPod):
    """It also has as much of version 1 and of GraphQL as release 0.1.0 needs to rent a pod."""

    def checked(self, request, path, query, body):
        given = json.loads(body or b"{}")
        if path == "/graphql":
            lowest = {"stockStatus": "Low", "uninterruptablePrice": 1.39, "minimumBidPrice": 0.82}
            return 200, {"data": {"gpuTypes": [{"id": "NVIDIA A100 80GB PCIe", "lowestPrice": lowest}]}}
        if path != "/v1/pods":
            return super().checked(request, path, query, body)
        if given:
            details = {key: given[key] for key in ("name", "ports", "env", "dataCenterIds")}
            details |= {"image": given["imageName"], "args": "", "disk": 50, "cloud": "SECURE", "mounts": {}}
            details["gpu"] = {"id": given["gpuTypeIds"][0], "count": 1}
            self.make("old", shlex.join(given["dockerEntrypoint"] + given["dockerStartCmd"]), details, given["env"])
        running = {"desiredStatus": "RUNNING", "portMappings": {"22": 22}}
        return 200, [running | {"name": one.details["name"], "publicIp": one.address} for one in self.listed(request)]


def test_a_spot_pod_that_the_release_rented_is_found_and_ended_through_version_2(farcast, as_release, new_cloud):
    cloud = new_cloud(BothVersions)
    with as_release():
        farcast("up", "-y", "-c", "dev", "--on", "runpod", "resources.gpus=1", "resources.spot=true")
    cloud.calls.clear()
    assert farcast("run", "-c", "dev", "--", "echo", "ran").stdout == "ran\n"
    farcast("down", "dev", "-y")
    assert (cloud.existing(), {call.split("/")[1] for call in cloud.calls}) == ([], {"v2"})
