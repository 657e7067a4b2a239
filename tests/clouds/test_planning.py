"""`plan` and `gpus`, which need no credentials, and the catalog behind them."""

import json
import urllib.parse

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farcast.model.clouds import Traits
from farcast.model.resources import Gpus, Resources
from farcast.planning import ranking
from farcast.planning.areas import is_within
from farcast.planning.shapes import Kind, indexed
from lab.clouds.catalog import FILES
from lab.web import Files, Server

pytestmark = pytest.mark.usefixtures("catalog")


def plan(farcast, *settings, **options):
    return json.loads(farcast("plan", "--json", *settings, **options).stdout)


@pytest.mark.parametrize(
    ("asked", "best"),
    [
        ("clouds=[aws,gcp]", ("aws", "m5.large", 1, 0.1)),
        ("clouds=aws arch=arm", ("aws", "m6g.large", 1, 0.07)),
        ("clouds=aws memory=0.5GB", ("aws", "m1.small", 1, 0.044)),
        ("instance_types=[t3.nano]", ("aws", "t3.nano", 1, 0.005)),
        ("clouds=aws spot=true zones=[use1-az2]", ("aws", "m5.large", 1, 0.031)),
        ("gpus=a100", ("lambda", "gpu_1x_a100", 1, 1.29)),
        ("gpus=A100-80GB", ("runpod", "1x_A100-80GB_SECURE", 1, 1.39)),
        ("gpus=A100 regions=[eu]", ("gcp", "a2-highgpu-1g", 1, 3.75)),
        ("gpus=1", ("gcp", "n1-standard-4", 1, 0.5)),
        ("gpus.compute_capability=8.0", ("lambda", "gpu_1x_a100", 1, 1.29)),
        ("gpus.vram=80GB", ("runpod", "1x_A100-80GB_SECURE", 1, 1.39)),
        ("gpus.names=[A100] gpus.total=4", ("aws", "p4d.24xlarge", 1, 32)),
        ("gpus.names=[A100] gpus.total=16", ("lambda", "gpu_1x_a100", 16, 20.64)),
        ("gpus=H100:8 spot=true", ("aws", "p5.48xlarge", 1, 20)),
        ("clouds=aws gpus=A100:8 spot=true spot_fallback=true fast_network=true", ("aws", "p4d.24xlarge", 1, 32)),
        ("gpus=v6e-16", ("gcp", "tpu-v6e-16", 4, 43.2)),
    ],
)
def test_the_cheapest_offer_that_fits_comes_first(farcast, asked, best):
    first = plan(farcast, "--on", "cloud", *(f"resources.{setting}" for setting in asked.split()))[0]
    assert tuple(first[key] for key in ("target", "instance_type", "nodes", "price_per_hour")) == best


def test_a_choice_of_gpu_keeps_the_jobs_count(farcast):
    farcast.job_file(run="true", resources={"gpus": 8, "any_of": [{"gpus": "H100"}, {"gpus": "A100"}]})
    assert {offer["gpus_per_node"] for offer in plan(farcast, "--on", "cloud")} == {8}


def test_own_targets_are_free_and_clouds_without_credentials_are_marked(farcast):
    farcast.env["FARCAST_LAMBDA_ENDPOINT"] = "http://127.0.0.1:1"
    offers = plan(farcast, env={"LAMBDA_API_KEY": "key"})
    assert (offers[0]["target"], offers[0]["price_per_hour"]) == ("local", 0)
    assert {offer["target"] for offer in offers if offer["set_up"]} == {"local", "lambda"}
    assert not plan(farcast, "--on", "lambda", env={"LAMBDA_API_KEY": "key", "FARCAST_CLOUDS": "aws"})[0]["set_up"]
    done = farcast("plan")
    assert "not set up" in done.stdout
    assert "Prices from" in done.stderr
    assert "aws configure" in farcast("run", "-y", "--on", "aws", "--", "true", status=2).stderr


def test_render_does_not_blame_the_clouds(farcast):
    assert "local has no scheduler" in farcast("render", "--", "true", status=2).stderr


def test_when_nothing_fits_it_says_what_to_relax_and_the_price(farcast):
    said = farcast("plan", "resources.gpus=A100:8", "resources.max_price=5", status=2).stderr
    assert "Without `resources.max_price`: 1 x p4d.24xlarge (A100:8) at aws euw1-az1 for $32.04 an hour" in said
    assert "Did you mean `H100`?" in farcast("plan", "resources.gpus=H1000", status=2).stderr


def test_gpus_lists_each_clouds_lowest_price(farcast):
    rows = json.loads(farcast("gpus", "a100:1", "--json").stdout)
    assert [(row["target"], row["vram"], row["price_per_hour"]) for row in rows] == [
        ("lambda", 40, 1.29),
        ("gcp", 40, 3.75),
    ]
    assert "A100-80GB" in farcast("gpus", "--region", "eu").stdout


@pytest.mark.parametrize(
    ("area", "inside", "outside"),
    [
        ("eu", "eu-west-1 europe-west4 westeurope swedencentral NL", "eastus us-east-1 eastus2euap"),
        ("us", "us-east-1 us-central1 eastus2 southcentralus US", "australiaeast austriaeast australia-east-1"),
        ("us-east-1", "us-east-1", "us-east-2"),
    ],
)
def test_an_area_covers_each_clouds_names(area, inside, outside):
    assert [region for region in f"{inside} {outside}".split() if is_within(region, [area])] == inside.split()


def test_a_downloaded_catalog_is_kept_and_serves_offline(farcast):
    server = Files(address="127.0.0.1")
    server.files = {"/aws/vms.csv": FILES["aws"].encode()}
    farcast.env["FARCAST_CATALOG"] = server.url
    first = plan(farcast, "--on", "aws")
    assert (plan(farcast, "--on", "aws"), server.sent) == (first, len(FILES["aws"]))
    server.close()
    done = farcast("plan", "--json", "--on", "aws", "--refresh")
    assert (json.loads(done.stdout), "using the old prices" in done.stderr) == (first, True)
    assert "FARCAST_CATALOG" in farcast("plan", "--on", "gcp", status=125).stderr


def test_azures_prices_come_from_its_retail_api(farcast):
    class Retail(Server):
        def answer(self, request):
            def item(name, price, product="NCasT4_v3 Series"):
                place = {"armSkuName": "Standard_NC4as_T4_v3", "armRegionName": "westeurope"}
                return place | {"skuName": name, "productName": product, "retailPrice": price}

            page = {"Items": [item("NC4as T4 v3", 0.66), item("NC4as T4 v3 Spot", 0.2)], "NextPageLink": None}
            page["Items"] += [item("NC4as T4 v3", 0.9, "NCasT4_v3 Srs Win"), item("NC4as T4 v3 Spot", 0)]
            if request.path != "/next":
                items = [item("NC4as T4 v3 Low Priority", 0.1), item("NC4as T4 v3", 0.8, "Series Windows")]
                asked = "'Standard_NC4as_T4_v3'" in urllib.parse.unquote(request.path)
                page = {"Items": items, "NextPageLink": f"{self.url}/next"} if asked else {"Items": []}
            return 200, {}, json.dumps(page).encode()

    server = Retail(address="127.0.0.1")
    (row,) = json.loads(farcast("gpus", "--cloud", "azure", "--json", env={"FARCAST_AZURE_PRICES": server.url}).stdout)
    server.close()
    assert (row["gpu"], row["price_per_hour"], row["spot_price_per_hour"]) == ("T4", 0.66, 0.2)


def test_an_edited_catalog_is_read_again_and_a_mistake_names_its_line(farcast, catalog):
    first = plan(farcast, "--on", "aws")
    saved = FILES["aws"].replace(",", ";").replace("SpotPrice", "spotprice ") + "  \nTotal;;;2;8;;0.01;;;;\n"
    (catalog / "aws/vms.csv").write_text(saved, encoding="utf-8-sig")
    assert plan(farcast, "--on", "aws") == first
    (catalog / "aws/vms.csv").write_text(FILES["aws"].replace("0.11,", "cheap,"))
    assert "aws/vms.csv:4: 'cheap' is no number" in farcast("plan", "--on", "aws", status=2).stderr


_VRAM = {"T4": 16, "A100": 40, "A100-80GB": 80}
_price = st.none() | st.integers(1, 400).map(lambda quarters: quarters / 4)
_row = st.tuples(
    st.sampled_from(["one", "two"]),
    st.sampled_from([(None, 0), *((gpu, count) for gpu in _VRAM for count in (1, 4))]),
    st.sampled_from([4, 32]),
    st.sampled_from(["us-east-1", "eu-west-1"]),
    st.sampled_from("ab"),
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    rows=st.dictionaries(_row, st.tuples(_price, _price), min_size=15, max_size=60),
    gpus=st.none()
    | st.builds(
        Gpus,
        names=st.sampled_from([(), ("A100",), ("T4", "A100-80GB")]),
        vram=st.sampled_from([None, 40]),
        total=st.sampled_from([None, 2, 8]),
    ),
    cpus=st.sampled_from([None, 8]),
    area=st.sampled_from(["", "eu"]),
    spot=st.booleans(),
    most=st.none() | st.integers(20, 100),
    nodes=st.integers(1, 2),
)
def check_against_brute_force(rows, gpus, cpus, area, spot, most, nodes):
    expected, listed = [], {"one": [], "two": []}
    for (cloud, (gpu, count), size, region, zone), prices in rows.items():
        listed[cloud].append((Kind(f"{gpu}{count}-{size}", gpu, count, size, 64, "x86"), (region, zone, *prices)))
        price, needed = prices[spot], nodes
        if not price or price > (most or price) or size < (cpus or 0) or not region.startswith(area):
            continue
        if bool(gpus) != bool(gpu) or (gpus and (gpu not in (gpus.names or _VRAM) or _VRAM[gpu] < (gpus.vram or 0))):
            continue
        while nodes == 1 and gpus and needed * count < (gpus.total or 0):
            needed += 1
        if not gpus or needed * count >= (gpus.total or 0):
            expected.append((needed > nodes, price * needed))
    markets = {cloud: ranking.Market(indexed(found), Traits()) for cloud, found in listed.items()}
    wanted = Resources(gpus=gpus, cpus=cpus, regions=(area,) if area else (), spot=spot, max_price=most)
    found = [(offer.nodes > nodes, offer.price_per_hour) for offer in ranking.shortlist(markets, wanted, nodes, 3)]
    assert found[:1] == sorted(expected)[:1]
    assert found == sorted(found)
    assert set(found) <= set(expected)


def test_the_planner_agrees_with_brute_force():
    check_against_brute_force()
