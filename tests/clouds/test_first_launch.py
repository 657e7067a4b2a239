"""What a new account sees: quota and stock in the plan, `doctor`, `doctor --test`, and `gc` past a closed region."""

import json
import shutil

import pytest

from driver import eventually
from lab.clouds.base import Hollow

REQUESTS = {
    "aws": "`aws service-quotas request-service-quota-increase --region us-east-1 --service-code ec2 --quota-code "
    "L-DB2E81BA --desired-value 4`",
    "azure": "portal.azure.com/#view/Microsoft_Azure_Capacity",
    "gcp": "console.cloud.google.com/iam-admin/quotas?project=lab",
}
QUOTAS = {
    "aws": "vCPUs of `G and VT on demand`: 8 in eu-west-1, us-east-1",
    "azure": "vCPUs of `Standard NCASv3_T4 Family`: 8 in eastus, westeurope, westus2",
    "gcp": "GPUs of `NVIDIA_T4_GPUS`: 8 in asia-east1, europe-west4, us-central1",
}


def plan(farcast, *words):
    done = farcast("plan", "--json", *words)
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize("name", REQUESTS)
def test_gpus_without_quota_are_marked_and_not_tried_and_doctor_shows_the_quota(farcast, new_cloud, name):
    cloud, wanted = new_cloud(name), ("--on", name, "resources.gpus=T4")
    if name != "aws":  # The others tell no quota before their first use.
        cloud.set_up().gpu_quota = 0
    assert "no quota" in farcast("plan", *wanted).stdout
    said = farcast("run", "-y", *wanted, "--", "true", status=125).stderr
    assert (REQUESTS[name] in said, cloud.asked) == (True, []), said
    assert "no quota for" in farcast("doctor", name).stdout
    cloud.gpu_quota = 8
    assert QUOTAS[name] in farcast("doctor", name).stdout
    assert {offer["obstacle"] for offer in plan(farcast, *wanted)[0]} == {None}


def test_regions_that_aws_would_refuse_are_left_out_with_the_reason(farcast, new_cloud):
    new_cloud("aws").gpu_quota = 8
    offers, said = plan(farcast, "--on", "aws", "resources.gpus=T4")
    assert [offer["region"] for offer in offers] == ["us-east-1"]
    assert "g4dn.xlarge at aws aps1-az1 (and 1 more): not allowed: " in said
    notes = {one["region"]: one["note"] for one in plan(farcast, "--all", "--on", "aws", "resources.gpus=T4")[0]}
    assert "service control policy" in notes["ap-south-1"]
    assert "`aws ec2 create-default-vpc --region eu-north-1`" in notes["eu-north-1"]


def test_lambdas_stock_and_price_are_asked_before_the_plan_is_cut(farcast, real_catalog, new_cloud):
    cloud = new_cloud("lambda")
    cloud.cents, cloud.sold_out = {"gpu_1x_h100_sxm5": 399}, {"us-east-1", "europe-central-1"}
    (offer,), said = plan(farcast, "--on", "lambda", "resources.gpus=1")
    assert (offer["instance_type"], offer["region"], offer["price_per_hour"]) == ("gpu_1x_h100_sxm5", "us-west-1", 3.99)
    assert ("gpu_1x_rtx6000 at lambda" in said, "no stock" in said, "Prices from just now" in said) == (True,) * 3


def test_a_job_that_waits_for_stock_waits_in_every_region(farcast, real_catalog, new_cloud):
    cloud = new_cloud("lambda")
    cloud.cents, cloud.sold_out, cloud.machine_type = {"gpu_1x_a100": 199}, set(cloud.places), Hollow
    assert "no stock" in farcast("run", "-y", "--on", "lambda", "resources.gpus=1", "--", "true", status=125).stderr
    cloud.on_call = lambda _, moment: cloud.sold_out.discard("us-west-1") if moment == "after" else None
    farcast.start("run", "-y", "--on", "lambda", "resources.gpus=1", "retry.wait_for_capacity=1h", "--", "true")
    assert eventually(lambda: cloud.asked) == ["us-west-1"]


def test_a_live_price_above_max_price_is_not_offered(farcast, new_cloud):
    new_cloud("runpod").price = 2.5
    assert plan(farcast, "--on", "runpod", "resources.gpus=1")[0][0]["price_per_hour"] == 2.5
    assert (
        "max_price" in farcast("plan", "--on", "runpod", "resources.gpus=1", "resources.max_price=2", status=2).stderr
    )


def test_a_cloud_that_does_not_answer_keeps_the_catalogs_offers(farcast, new_cloud):
    new_cloud("lambda").authorised = False
    offers, said = plan(farcast, "--on", "lambda")
    assert (len(offers), "lambda could not be asked for its stock and quota" in said) == (3, True)


@pytest.mark.parametrize(
    ("name", "label"), [("lambda", "cost_center=a"), ("gcp", "team=Vision"), ("azure", "a/b=c"), ("aws", "aws:a=b")]
)
def test_a_label_that_a_cloud_would_refuse_rules_it_out_before_anything_is_asked(farcast, new_cloud, name, label):
    cloud, (key, value) = new_cloud(name), label.split("=")
    farcast.job_file(run="true", labels={key: value})
    said = farcast("run", "-y", "--on", name, status=2).stderr
    assert (f"it would refuse the label `{key}: {value}`" in said, cloud.calls) == (True, []), said


def test_a_pod_that_cannot_start_is_deleted_at_once(farcast, new_cloud):
    cloud = new_cloud("runpod")
    cloud.cuda["US-KS-2"] = "12.4"
    done = farcast("run", "-y", "--on", "runpod", "resources.gpus=1", "resources.image_id=own", "--", "true")
    assert "a machine failed to start" in done.stderr
    assert "it can bill until your next `farcast jobs`" in done.stderr
    assert (cloud.asked, cloud.existing()) == (["US-KS-2", "US-TX-3"], [])


def test_gc_goes_on_past_a_denied_region_and_a_closed_cloud_and_fails(farcast, new_cloud):
    aws, other = new_cloud("aws"), new_cloud("lambda")
    farcast("up", "-c", "dev", "-y", "--on", "aws")
    shutil.rmtree(farcast.home)
    other.authorised = False
    said = farcast("gc", "-y", "--force", status=125).stderr
    assert ("aws ap-south-1: not allowed" in said, "lambda: global/invalid-api-key" in said) == (True, True), said
    assert aws.existing() == []


@pytest.mark.timeout(300)
def test_doctor_test_rents_runs_and_sees_the_machine_end_itself(farcast, cloud):
    cloud.set_up()
    assert "add `-y`" in farcast("doctor", "--test", "--on", cloud.name, status=2).stderr
    assert not cloud.machines
    doctor = farcast.start("doctor", "--test", "--on", cloud.name, "-y", "--json")
    assert any(line.startswith("Waiting for the machine to end itself") for line in doctor.stderr)
    (machine,) = cloud.existing()
    machine.hurry_timer()
    ran, ended, left = (one["message"] for one in json.loads(doctor.stdout.read())[-3:])
    assert ("its output came back" in ran, "deleted itself" in ended, "nothing is left" in left) == (True,) * 3
    assert (doctor.wait(), cloud.existing(), cloud.leftovers(), farcast("clusters", "--json").stdout) == (
        0,
        [],
        [],
        "[]\n",
    )


@pytest.mark.thorough
@pytest.mark.timeout(300)
def test_doctor_test_fails_for_a_machine_that_can_only_stop(farcast, new_cloud):
    cloud = new_cloud("gcp")
    said = farcast("doctor", "--test", "--on", "gcp", "-y", status=125).stdout
    assert ("the idle machine was stopped" in said, "nothing is left" in said, cloud.existing()) == (True, True, [])


@pytest.mark.parametrize("words", ["--test", "--on aws", "--test --on aws gcp", "--test --on aws nodes=2"])
def test_doctor_test_needs_one_target(farcast, words):
    assert "--test --on TARGET" in farcast("doctor", *words.split(), status=2).stderr
