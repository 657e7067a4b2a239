"""Azure's prices, from its public Retail Prices API. The API gives no hardware, so each size's is listed here."""

import json
import os
import urllib.parse
from collections.abc import Callable, Iterator

from farcast.planning.shapes import Kind, Place

_API = "https://prices.azure.com/api/retail/prices"
_SIZES = {
    f"Standard_{name}": Kind(f"Standard_{name}", gpu, count, cpus, memory, "x86")
    for name, gpu, count, cpus, memory in (
        *((f"D{cpus}as_v5", None, 0, cpus, cpus * 4) for cpus in (2, 4, 8, 16, 32, 48, 64, 96)),
        *((f"E{cpus}as_v5", None, 0, cpus, cpus * 8) for cpus in (2, 4, 8, 16, 32, 48, 64)),
        *((f"F{cpus}s_v2", None, 0, cpus, cpus * 2) for cpus in (4, 8, 16, 32, 48, 64)),
        ("NC4as_T4_v3", "T4", 1, 4, 28),
        ("NC8as_T4_v3", "T4", 1, 8, 56),
        ("NC16as_T4_v3", "T4", 1, 16, 110),
        ("NC64as_T4_v3", "T4", 4, 64, 440),
        ("NC24ads_A100_v4", "A100-80GB", 1, 24, 220),
        ("NC48ads_A100_v4", "A100-80GB", 2, 48, 440),
        ("NC96ads_A100_v4", "A100-80GB", 4, 96, 880),
        ("NC40ads_H100_v5", "H100-NVL", 1, 40, 320),
        ("NC80adis_H100_v5", "H100-NVL", 2, 80, 640),
        ("ND40rs_v2", "V100-32GB", 8, 40, 672),
        ("ND96asr_v4", "A100", 8, 96, 900),
        ("ND96amsr_A100_v4", "A100-80GB", 8, 96, 1900),
        ("ND96isr_H100_v5", "H100", 8, 96, 1900),
        ("ND96isr_H200_v5", "H200", 8, 96, 1850),
    )
}
_SIZES_PER_REQUEST = 8


def rows(fetch: Callable[[str], bytes]) -> Iterator[tuple[Kind, Place]]:
    from concurrent.futures import ThreadPoolExecutor

    names = list(_SIZES)
    batches = [names[start : start + _SIZES_PER_REQUEST] for start in range(0, len(names), _SIZES_PER_REQUEST)]
    with ThreadPoolExecutor() as pool:
        for prices in pool.map(lambda batch: _prices(fetch, batch), batches):
            for (size, region), found in prices.items():
                yield _SIZES[size], (region, None, found.get(False), found.get(True))


def _prices(fetch: Callable[[str], bytes], sizes: list[str]) -> dict[tuple[str, str], dict[bool, float]]:
    wanted = " or ".join(f"armSkuName eq '{size}'" for size in sizes)
    condition = f"serviceName eq 'Virtual Machines' and priceType eq 'Consumption' and ({wanted})"
    url = f"{os.environ.get('FARCAST_AZURE_PRICES') or _API}?$filter={urllib.parse.quote(condition)}"
    found: dict[tuple[str, str], dict[bool, float]] = {}
    while url:
        page = json.loads(fetch(url))
        for item in page["Items"]:
            label = f"{item['productName']} {item['skuName']} {item['armRegionName']}"
            other = (" Win", "Low Priority", "Cloud Services", "CloudServices", "usgov")
            if item["armSkuName"] in sizes and item["retailPrice"] > 0 and not any(word in label for word in other):
                prices = found.setdefault((item["armSkuName"], item["armRegionName"]), {})
                prices["Spot" in item["skuName"]] = float(item["retailPrice"])
        url = (page.get("NextPageLink") or "").replace(" ", "%20")
    return found
