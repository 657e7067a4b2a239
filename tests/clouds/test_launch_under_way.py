"""A cluster is on record before its first machine is asked for, so other commands can see it, stop it and join it."""

import json
import threading

import pytest

from driver import eventually


@pytest.fixture
def held_launch(farcast, new_cloud):
    """Yields a cloud that holds back the first machine of `big`, the launch, and the event that lets it go on."""
    cloud, asked, go = new_cloud("lambda"), threading.Event(), threading.Event()
    cloud.on_machine = lambda machine: (asked.set(), go.wait())
    farcast.job_file(nodes=2, run="sleep 600")
    launch = farcast.start("run", "-d", "-y", "--on", "lambda", "-c", "big")
    eventually(asked.is_set)
    yield cloud, launch, go
    go.set()


def clusters(farcast):
    return [(row["name"], row["state"]) for row in json.loads(farcast("clusters", "--json").stdout)]


def test_down_refuses_a_cluster_that_is_being_rented_and_with_force_stops_the_launch(farcast, held_launch):
    cloud, launch, go = held_launch
    assert clusters(farcast) == [("big", "creating")]
    assert "a launch is getting machines for big" in farcast("down", "big", "-y", status=2).stderr
    down = farcast.start("down", "big", "-y", "--force")
    eventually((farcast.home / "locks/big.aborting").exists)
    go.set()
    assert "has stopped this launch" in launch.communicate()[1]
    assert (down.wait(), launch.returncode) == (0, 125)
    assert (cloud.existing(), clusters(farcast), farcast.jobs()) == ([], [], [])


def test_a_second_launch_joins_the_cluster_that_the_first_is_renting(farcast, held_launch):
    cloud, first, go = held_launch
    second = farcast.start("run", "-d", "-y", "--on", "lambda", "-c", "big")
    go.set()
    assert (first.wait(), second.wait(), len(cloud.machines)) == (0, 0, 2)
    farcast("down", "big", "-y", "--force")
    assert cloud.existing() == []


def test_a_launch_that_is_killed_while_it_rents_leaves_no_cluster(farcast, held_launch):
    cloud, launch, go = held_launch
    launch.kill()
    launch.wait()
    go.set()
    eventually(lambda: not clusters(farcast))
    farcast.jobs()  # The cloud's first list left the machine out.
    assert cloud.existing() == []
