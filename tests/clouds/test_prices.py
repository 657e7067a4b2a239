"""The price shown is the price billed: the real catalog's traps, and what bills beside a machine."""

import json
import os

import pytest

from farcast import plugins
from farcast.model.clouds import HOURS_A_MONTH
from farcast.model.resources import Machine
from farcast.planning import extras


def plan(farcast, *settings):
    done = farcast("plan", "--json", "--on", "gcp", *(s if s[0] == "-" else f"resources.{s}" for s in settings))
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize(
    ("gpus", "lowest"), [("H100:8", 88.49), ("A100:1", 3.67), ("A100-80GB:1", 5.56), ("L4:1", 0.70), ("T4:1", 0.46)]
)
def test_a_price_of_another_kind_of_contract_is_not_the_cheapest(farcast, real_catalog, gpus, lowest):
    """The figures are the sums of the credible rows for the host, its GPUs and its local SSDs."""
    assert plan(farcast, f"gpus={gpus}")[0][0]["price_per_hour"] == pytest.approx(lowest, abs=0.01)


def test_a_region_with_such_a_price_gets_the_dearest_and_a_warning(farcast, real_catalog):
    offers, said = plan(farcast, "gpus=H100:8", "regions=[us-central1]")
    assert min(offer["price_per_hour"] for offer in offers) > 88.49
    assert "too low to be right at gcp us-central1" in said


@pytest.mark.parametrize(
    ("wanted", "remedy", "lifted_by"),
    [
        ("instance_types=[a3-highgpu-1g]", "is sold only as spot", "spot=true"),
        ("gpus=H200:8", "is not sold on demand", "reservation=ours"),
        ("gpus=B200:8", "is not sold on demand", "spot=true"),
        ("gpus=V100", "the default image's driver may not know", "image_id=own"),
    ],
)
def test_what_is_not_sold_so_is_not_offered_and_the_remedy_works(farcast, real_catalog, wanted, remedy, lifted_by):
    assert remedy in farcast("plan", "--on", "gcp", f"resources.{wanted}", status=2).stderr
    assert plan(farcast, wanted, lifted_by)[0]


def test_any_gpu_is_one_that_is_sold_and_has_a_driver(farcast, real_catalog):
    assert {offer["gpu"] for offer in plan(farcast, "gpus=1", "spot=true", "--all")[0]} & {
        "P4",
        "P100",
        "V100",
    } == set()
    assert {offer["gpus_per_node"] for offer in plan(farcast, "gpus=H100")[0]} == {8}
    (row,) = json.loads(farcast("gpus", "H100:1", "--cloud", "gcp", "--json").stdout)
    assert (row["price_per_hour"], row["spot_price_per_hour"] > 1) == (None, True)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ("--on aws resources.gpus=V100", "p3.2xlarge at aws has an accelerator that the default image has no driver"),
        ("--on azure resources.gpus=A100:8 resources.spot=true nodes=2", "takes no spot machines"),
        ("--on runpod resources.gpus=1 resources.spot=true", "runpod sells no spot machines"),
    ],
)
def test_what_could_not_launch_is_refused_with_the_reason(farcast, catalog, settings, remedy):
    assert remedy in farcast("plan", *settings.split(), status=2).stderr


@pytest.mark.parametrize(
    ("cloud", "machine", "running", "stopped"),
    [
        ("runpod", {"disk": 100}, 150 * 0.10, 100 * 0.20),
        ("runpod", {"disk": 100, "persistent_disk": 100}, 100 * 0.10 + 100 * 0.07, None),
        ("lambda", {"persistent_disk": 1000}, 200, None),
        ("aws", {"disk": 1000, "disk_tier": "high"}, 80 + 4000 * 0.005 + 315 * 0.04 + 3.65, 112.6),
        ("azure", {"disk": 200}, 256 * 0.075 + 3.65, 256 * 0.075 + 3.65),
        ("gcp", {"disk": 20}, 100 * 0.10 + 3.65, 100 * 0.10),
    ],
)
def test_disks_and_addresses_are_priced_by_the_month(cloud, machine, running, stopped):
    found = extras.of(plugins.load("farcast.providers", cloud).traits, Machine(**machine), 1, tpu=False)
    assert (found.disks + found.addresses) * HOURS_A_MONTH == pytest.approx(running, abs=0.01)
    assert stopped is None or found.stopped * HOURS_A_MONTH == pytest.approx(stopped, abs=0.01)


def test_the_table_shows_the_whole_price_and_each_clouds_age(farcast, catalog):
    os.utime(catalog / "aws/vms.csv", (0, (catalog / "aws/vms.csv").stat().st_mtime - 3 * 3600))
    done = farcast("plan", "--on", "cloud", "resources.clouds=[aws,gcp]")
    assert done.stdout.splitlines()[1].split()[-5:-3] == ["$0.14", "$0.031"]
    assert "Prices from 3h00m ago (aws); just now (gcp)." in done.stderr


def test_a_setting_that_a_cloud_cannot_honour_gets_a_warning(farcast, catalog):
    assert (
        "have no effect on a TPU" in farcast("plan", "--on", "gcp", "resources.gpus=v6e-8", "resources.disk=500").stderr
    )
    assert "not promised" in farcast("plan", "--on", "runpod", "resources.gpus=1", "resources.cpus=4").stderr
