"""What each provider sends to its vendor, and what it makes of the answers. No machine boots here."""

import base64
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from farcast.model.clouds import Stray
from farcast.model.errors import InputError
from farcast.providers.base import CloudError, Expiring, Guarding, PartlySurveyed, Stopping, until
from farcast.providers.limits import Pace
from lab.clouds import NAMES, rights
from lab.clouds.direct import OWNER
from lab.clouds.schemas import Violation, amazon, azure, google, openapi

TPU = {"instance_type": "tpu-v6e-8", "gpu": "tpu-v6e-8", "gpus_per_node": 1}
A2 = {"instance_type": "a2-highgpu-1g", "gpu": "A100", "gpus_per_node": 1}
BLOCK = {"instanceType": "p5.48xlarge", "availabilityZoneId": "use1-az2", "state": "active"}


def refusal(rent, *arguments, **settings):
    with pytest.raises(CloudError) as caught:
        rent(*arguments, **settings)
    return caught.value


@pytest.mark.parametrize(
    ("schema", "request_", "body", "fault"),
    [
        ("lambda", "POST /api/v1/ssh-keys", {"name": "a", "key": "b"}, "'key' was unexpected"),
        (
            "runpod-v2",
            "POST /v2/pods",
            {"name": "a", "image": "b", "gpu": {"id": "c"}, "interruptible": True},
            "interr",
        ),
        ("runpod-v2", "POST /v2/pods", {"name": "a", "image": "b", "gpu": {"id": "c", "ram": 8}}, "unexpected"),
        ("runpod-v2", "GET /v1/pods", None, "has no GET"),
        (google, "POST /v2/projects/p/locations/z/nodes", {"diskSizeGb": "200"}, "'diskSizeGb' was unexpected"),
        (
            google,
            "POST /compute/v1/projects/p/zones/z/instances",
            {"scheduling": {"provisioningModel": "X"}},
            "not one",
        ),
        (azure, "PUT /subscriptions/s/resourceGroups/g", {"location": "eastus", "labels": {}}, "'labels' was unexp"),
        (azure, "PUT /subscriptions/s/resourceGroups/g", {}, "'location' is a required"),
    ],
)
def test_a_request_outside_the_vendors_schema_is_refused(schema, request_, body, fault):
    if isinstance(schema, str) and not (schema := openapi.load(schema)):
        pytest.skip("needs ../shared/vendors, without which Lambda's and RunPod's stand-ins check no schema")
    with pytest.raises(Violation, match=fault):
        schema.operation(*request_.split()).check_request({}, body)


def test_a_value_outside_ec2s_model_is_refused():
    with pytest.raises(Violation, match="cannot be block"):
        amazon.check_form("ec2", {"Action": "RunInstances", "InstanceMarketOptions.MarketType": "block"})


@pytest.mark.parametrize("name", ["aws", "azure", "gcp"])
def test_the_manuals_policy_has_no_right_that_nothing_needs(account, name):
    """The stand-ins refuse a right that it lacks, in every test."""
    direct = account(name)
    cloud, provider, offer = direct.cloud, direct.provider, direct.offer
    cloud.gpu_quota, cloud.denied, cloud.has_timer_role = 1000, set(), True
    fast = {"aws": {"instance_type": "p4d.24xlarge"}, "azure": {"instance_type": "Standard_ND96asr_v4"}, "gcp": A2}
    rentals = [direct.rent(machine={"persistent_disk": 10}), direct.rent(offer(nodes=2, **fast[name]))]
    rentals.append(direct.rent(offer(spot=True), {"image_id": "global/images/own"} if name == "gcp" else {}))
    if name == "gcp":
        rentals.append(direct.rent(offer(**TPU)))
        refusal(direct.rent, machine={"reservation": "none"})
    provider.check(), provider.diagnose(), direct.screened(offer(spot=True), reservation="cr-none")
    strays = provider.survey(OWNER)
    for rental in rentals:
        until(lambda rental=rental: provider.nodes(rental), "the list")
        if isinstance(provider, Expiring):
            provider.lift_boot_expiry(rental)
        if isinstance(provider, Guarding):
            provider.guard(rental, keep=True)
        if isinstance(provider, Stopping) and not rental.offer.spot:
            provider.stop(rental), provider.start(rental)
        provider.delete(rental)
    provider.delete_disk(next(stray for stray in strays if stray.kind == "disk"))
    assert (cloud.errors, cloud.existing(), cloud.disks) == ([], [], {})
    assert rights.granted()[name] - cloud.used_rights == set()


@pytest.mark.parametrize("name", NAMES)
def test_no_quota_no_stock_and_not_allowed_are_told_apart(account, name):
    direct = account(name)
    cloud, offer, found = direct.cloud, direct.offer(), []
    region = offer.zone if name == "runpod" else offer.region
    for cloud.no_quota, cloud.full, cloud.denied in [
        ({region}, {}, set()),
        (set(), {offer.zone or region: 0}, set()),
        (set(), {}, {region}),
    ]:
        found.append(str(refusal(direct.rent)).partition(":")[0])
    # RunPod has no quotas, only a balance.
    assert found == ["not allowed" if name == "runpod" else "no quota", "no stock", "not allowed"]


@pytest.mark.parametrize("name", NAMES)
def test_machines_that_are_rented_at_once_on_a_new_account_are_each_made_once(account, name):
    direct = account(name)
    with ThreadPoolExecutor(6) as pool:
        rentals = list(pool.map(lambda _: direct.rent(), range(6)))
    until(lambda: all(map(direct.provider.nodes, rentals)), "the lists")
    assert (len(direct.cloud.machines), [len(direct.provider.nodes(one)) for one in rentals]) == (6, [1] * 6)


@pytest.mark.parametrize(("name", "right", "command"), [
    ("gcp", "serviceusage.services.enable", "`gcloud services enable compute.googleapis.com --project lab`"),
    ("azure", "Microsoft.Network/register/action", "`az provider register --namespace Microsoft.Network`"),
    ("aws", "ec2:RunInstances", "docs/cloud-rights.md"),
])  # fmt: skip
def test_set_up_that_the_account_may_not_do_is_named(account, name, right, command):
    direct = account(name)
    direct.cloud.rights.remove(right)
    error = refusal(direct.rent)
    assert (error.obstacle, command in str(error)) == ("not allowed", True), error


def test_a_rate_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("FARCAST_LAMBDA_RATE", "fast")
    with pytest.raises(InputError, match="FARCAST_LAMBDA_RATE is `fast`"):
        Pace("lambda", 1).wait()


def test_lambda_outlasts_a_rate_limit_that_names_no_wait(account, monkeypatch):
    direct, pauses = account("lambda"), []
    monkeypatch.setattr(
        "farcast.providers.rest.time", type("Clock", (), {"sleep": pauses.append, "monotonic": lambda: sum(pauses)})
    )
    direct.cloud.throttle = 23  # The pauses after that many refusals add up to 130 seconds.
    direct.rent()
    assert (len(direct.cloud.machines), sum(pauses) > 120) == (1, True)


def test_lambda_deletes_a_machine_that_it_does_not_list_yet(account):
    direct = account("lambda")
    direct.provider.delete(direct.rent())
    assert direct.cloud.existing() == []


def test_lambda_mounts_a_persistent_disk_where_it_may_and_links_to_it(account):
    sent = account("lambda").sent(machine={"persistent_disk": 10})
    assert sent["file_system_mounts"][0]["mount_point"] == "/lambda/nfs/persistent"
    assert "\nln -sfn /lambda/nfs/persistent /mnt/persistent\n" in sent["user_data"]


def test_runpod_asks_for_a_host_that_its_image_starts_on(account):
    direct = account("runpod")
    direct.cloud.cuda["US-KS-2"] = "12.4"
    assert direct.screened(direct.offer()).obstacle == "no stock"
    assert direct.screened(direct.offer(), image_id="own").obstacle is None
    assert refusal(direct.rent).obstacle == "no stock"
    assert "minCudaVersion" not in direct.sent(machine={"image_id": "own"})["gpu"]


def test_runpod_denies_one_pool_and_not_the_cloud(account):
    direct = account("runpod")
    assert refusal(direct.rent, direct.offer(region="RO", zone="EU-RO-1")).rules_out == "zone"


def test_runpod_refuses_to_replace_an_old_spot_rental(account):
    direct = account("runpod")
    assert "no spot machines any more" in str(refusal(direct.provider.quote, direct.offer(spot=True)))


@pytest.mark.parametrize(("most", "ceiling"), [(None, 0.15), (0.12, 0.12)])
@pytest.mark.parametrize("name", ["aws", "azure"])
def test_a_spot_machine_never_costs_more_than_the_dearest_row(account, name, most, ceiling):
    direct = account(name)
    offers = [direct.offer(spot=True, nodes=2, price_per_hour=price, disk_price_per_hour=0.06) for price in (0.2, 0.3)]
    sent = direct.sent(offers[0], {"max_price": most}, confirmed=tuple(offers))
    limit = sent.get("InstanceMarketOptions.SpotOptions.MaxPrice") or sent["properties"]["billingProfile"]["maxPrice"]
    assert float(limit) == pytest.approx(ceiling, abs=2e-5)


def test_aws_tells_todays_spot_price(account):
    direct = account("aws")
    direct.cloud.spot_prices["m5.large", "use1-az1"] = 0.07
    assert direct.screened(direct.offer(spot=True, nodes=2)).price_per_hour == 0.14


def test_aws_keeps_a_burstable_machine_from_buying_credits(account):
    direct = account("aws")
    assert direct.sent(direct.offer(instance_type="t3.large"))["CreditSpecification.CpuCredits"] == "standard"


@pytest.mark.parametrize(("kind", "market"), [("capacity-block", "capacity-block"), ("default", None)])
def test_aws_takes_a_reservations_kind_and_zone(account, kind, market):
    direct = account("aws")
    direct.cloud.reservations["cr-1"] = "us-east-1", BLOCK | {"reservationType": kind}
    wrong, right = (direct.offer(instance_type="p5.48xlarge", zone=zone) for zone in ("use1-az1", "use1-az2"))
    assert direct.screened(wrong, reservation="cr-1").note == "the reservation is for p5.48xlarge on demand in use1-az2"
    assert direct.screened(right, reservation="cr-1").obstacle is None
    assert direct.sent(right, {"reservation": "cr-1"}).get("InstanceMarketOptions.MarketType") == market


def test_aws_gives_trainium_neurons_image(account):
    direct = account("aws")
    direct.cloud.set_up()
    direct.rent(direct.offer(instance_type="trn1.2xlarge", gpu="Trainium"))
    assert direct.cloud.parameters == ["/aws/service/neuron/dlami/multi-framework/ubuntu-24.04/latest/image_id"]


def test_aws_takes_the_longest_boot_script(account):
    sent = account("aws").sent(machine={"persistent_disk": 10}, containers=True)
    script = base64.b64decode(sent["UserData"])
    assert (b"docker.io" in script, b"mkfs" in script, len(script) <= 16384) == (True, True, True)


def test_aws_without_the_right_to_read_quotas_is_still_offered(account):
    direct = account("aws")
    direct.cloud.rights.remove("servicequotas:GetServiceQuota")
    found = direct.screened(direct.offer(instance_type="g4dn.xlarge"))
    assert (found.obstacle, found.note) == (None, "aws did not tell all its quotas and prices (AccessDeniedException)")


def test_azure_sets_a_shutdown_until_the_machine_has_booted(account):
    direct = account("azure")
    due = [time.strftime("%H%M", time.gmtime(time.time() + 3600))]
    rental = direct.rent()
    due.append(time.strftime("%H%M", time.gmtime(time.time() + 3600)))
    (schedule,) = (one["properties"] for one in direct.cloud.schedules())
    assert (schedule["dailyRecurrence"]["time"] in due, schedule["targetResourceId"].endswith(rental.hosts[0])) == (
        True,
        True,
    )
    direct.provider.lift_boot_expiry(rental)
    assert direct.cloud.schedules() == []


def test_azure_launches_where_it_may_set_no_shutdown(account):
    direct = account("azure")
    direct.cloud.rights -= {"Microsoft.DevTestLab/schedules/write", "Microsoft.DevTestLab/schedules/delete"}
    direct.provider.lift_boot_expiry(direct.rent())
    assert (direct.cloud.states(), direct.cloud.schedules()) == (["running"], [])


def test_azure_without_the_right_to_assign_roles_is_not_offered(account):
    direct = account("azure")
    direct.cloud.rights.remove("Microsoft.Authorization/roleAssignments/write")
    assert direct.screened(direct.offer()).obstacle == "not allowed"
    (error,) = (one.message for one in direct.provider.diagnose() if one.level == "error")
    assert "`az role assignment create --assignee YOU --role Owner --scope /subscriptions/lab`" in error


def test_gcp_raises_a_disk_to_the_size_of_its_image(account):
    direct = account("gcp")
    assert direct.sent(machine={"disk": 20})["disks"][0]["initializeParams"]["diskSizeGb"] == "100"
    assert "there is no image" in str(refusal(direct.rent, machine={"image_id": "global/images/absent"}))


def test_gcp_stops_a_machine_at_the_end_of_its_lifetime_and_never_deletes_it(account):
    direct = account("gcp")
    direct.cloud.set_up()
    assert direct.sent(direct.offer(instance_type="a3-highgpu-8g", gpu="H100"), lifetime=9000.4)["scheduling"] == {
        "onHostMaintenance": "TERMINATE",
        "maxRunDuration": {"seconds": "9000"},
        "instanceTerminationAction": "STOP",
        "onInstanceStopAction": {"discardLocalSsd": True},
    }
    assert "maxRunDuration" not in direct.sent(direct.offer(spot=True), lifetime=9000)["scheduling"]


@pytest.mark.parametrize(("kind", "model"), [({"deploymentType": "DENSE"}, "RESERVATION_BOUND"), ({}, None)])
def test_gcp_takes_a_reservations_model_and_zone(account, kind, model):
    direct = account("gcp")
    specific = {"instanceProperties": {"machineType": "a2-highgpu-1g"}}
    direct.cloud.set_up().gpu_quota = 0
    direct.cloud.reservations = [{"name": "ours", "zone": "us-central1-b", "specificReservation": specific, **kind}]
    wrong, right = (direct.offer(zone=zone, **A2) for zone in ("us-central1-a", "us-central1-b"))
    assert direct.screened(wrong, reservation="ours").note == "the reservation is for a2-highgpu-1g in us-central1-b"
    assert direct.screened(right, reservation="ours").obstacle is None
    assert direct.sent(right, {"reservation": "ours"})["scheduling"].get("provisioningModel") == model


def test_gcp_counts_spot_against_the_usual_quota_until_it_has_its_own(account):
    direct = account("gcp")
    direct.cloud.set_up().gpu_quota = 2
    offers = [direct.offer(gpu="T4", gpus_per_node=count, spot=True) for count in (2, 4)]
    assert [direct.screened(offer).obstacle for offer in offers] == [None, "no quota"]


def test_a_tpu_draws_on_its_reservation(account):
    direct = account("gcp")
    direct.cloud.set_up()
    assert direct.sent(direct.offer(**TPU), {"reservation": "ours"})["schedulingConfig"]["reserved"] is True


def test_a_tpu_that_could_not_end_itself_is_not_rented(account):
    direct = account("gcp")
    direct.cloud.gpu_quota = 8
    assert "cannot tell" not in (error := str(refusal(direct.rent, direct.offer(**TPU))))
    assert "--member serviceAccount:1-compute@developer.gserviceaccount.com --role roles/tpu.admin`" in error
    assert (direct.screened(direct.offer(**TPU)).obstacle, direct.cloud.machines) == ("not allowed", {})
    assert "its disk bills on" in direct.screened(direct.offer()).note


@pytest.mark.parametrize(
    ("setting", "value", "expected"),
    [
        ("denied", {"us-central1-a"}, ("not allowed", "zone")),
        ("full", {"us-central1-a": 0}, ("no stock", "zone")),
        ("gpu_quota", 0, ("no quota", "quota")),
    ],
)
def test_a_refused_tpu_does_not_rule_out_the_cloud(account, setting, value, expected):
    direct = account("gcp")
    setattr(direct.cloud.set_up(), setting, value)
    error = refusal(direct.rent, direct.offer(**TPU))
    assert (error.obstacle, error.rules_out) == expected


def test_gcp_names_the_zones_that_a_search_could_not_read(account):
    direct = account("gcp")
    assert direct.provider.survey(OWNER) == []  # No API is enabled yet.
    rental, direct.cloud.unreachable = direct.rent(), ["europe-west4-a"]
    direct.provider.nodes(rental)
    with pytest.raises(PartlySurveyed) as caught:
        direct.provider.survey(OWNER)
    found = Stray(cloud="gcp", id=rental.id, region="us-central1", zone="us-central1-a")
    assert (caught.value.strays, list(caught.value.unread)) == ([found], ["europe-west4-a"])


def test_after_a_first_launch_gcp_can_tell_that_a_machine_may_delete_itself(account):
    direct = account("gcp")
    direct.cloud.has_timer_role = True
    assert "The first launch enables it" in direct.screened(direct.offer()).note
    direct.rent()
    assert direct.screened(direct.offer()).note is None
