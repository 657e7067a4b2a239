"""What the clouds' APIs cost: planning over the real catalog, asking for stock and quota, and renting many at once.

Run this with `scripts/lab run`. The first benchmark needs ../shared/vendors.
"""

import os
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

from harness import FARCAST, Report, command, in_turns, main, scratch  # First: it puts the lab on the path.

# isort: split

import farcast
from farcast.providers.base import until
from lab import CHECKOUT, clouds
from lab.clouds import catalog
from lab.clouds.direct import Direct
from lab.clouds.schemas.openapi import VENDORS

DELAY = 0.2
MACHINES = 16
FORCED = {"aws": (MACHINES - 5) / 2, "lambda": (MACHINES - 1) * 12}
"""Seconds from the first launch to the last. The other clouds' limits let 16 through at once."""


def real_catalog(report: Report) -> None:
    if not (VENDORS / "catalog").is_dir():
        sys.exit("this needs ../shared/vendors/catalog")
    with scratch() as top, zipfile.ZipFile(next(CHECKOUT.glob("tests/stored/*.whl"))) as wheel:
        wheel.extractall(top / "release")
        os.environ |= {"FARCAST_CATALOG": str(VENDORS / "catalog"), "FARCAST_CLOUDS": ""}
        for wanted in ("resources.gpus=H100:8", "resources.gpus=1", "resources.cpus=8"):
            works = [
                command("env", f"PYTHONPATH={source}", FARCAST, "plan", "--on", "cloud", wanted)
                for source in (CHECKOUT / "src", top / "release")
            ]
            ours, theirs = in_turns(41, *works)
            report.ratio(f"`plan {wanted}` over the real catalog", ours, "release 0.1.0", theirs, 1)


def stock_and_quota(report: Report) -> None:
    with scratch() as top:
        started = [clouds.start(name).set_up() for name in clouds.NAMES]
        os.environ["FARCAST_CATALOG"] = str(catalog.write(top / "catalog"))
        os.environ.pop("FARCAST_CLOUDS", None)
        for cloud in started:
            cloud.delay = DELAY
            os.environ |= cloud.variables

        def plan(on: str) -> None:
            with farcast.Client() as client:
                found = client.plan({"run": "true", "resources": {"gpus": 1}}, on=on)
            assert not any("could not be asked" in warning for warning in found.warnings), found.warnings

        together, *alone = in_turns(7, *(lambda on=on: plan(on) for on in ("cloud", *clouds.NAMES)))
        slowest = f"{clouds.NAMES[alone.index(max(alone))]} alone"
        report.ratio(
            f"Stock and quota from five clouds, at {DELAY * 1000:g} ms a call", together, slowest, max(alone), 1.5
        )
        for cloud in started:
            cloud.close()


def rent_all(name: str, speed: float) -> float:
    """Seconds until all machines are listed, at so many times the vendor's rate limit."""
    cloud = clouds.start(name).set_up()
    os.environ |= cloud.variables | {f"FARCAST_{name.upper()}_RATE": str(speed)}
    direct, cloud.speed, cloud.delay = Direct(cloud), speed, DELAY

    def rent(_: int) -> int:
        rental = direct.rent()
        return len(until(lambda: direct.provider.nodes(rental), "the machine"))

    began = time.perf_counter()
    with ThreadPoolExecutor(MACHINES) as pool:
        listed = list(pool.map(rent, range(MACHINES)))
    took = time.perf_counter() - began
    cloud.close()
    if (listed, len(cloud.machines), cloud.errors) != ([1] * MACHINES, MACHINES, []):
        sys.exit(f"{name} has lost or doubled a machine: {listed}, {len(cloud.machines)} made, {cloud.errors}")
    return took


def many_at_once(report: Report) -> None:
    for name in clouds.NAMES:
        rent_all(name, 1000)  # It loads the SDK and the schemas.
        free, limited = rent_all(name, 1000), rent_all(name, 1)
        baseline = (
            f"{FORCED[name]:g} s of waiting, and the time without a limit" if name in FORCED else "without a limit"
        )
        report.ratio(f"{MACHINES} machines at once at {name}", limited, baseline, free + FORCED.get(name, 0), 1.2)


if __name__ == "__main__":
    main({"real_catalog": real_catalog, "stock_and_quota": stock_and_quota, "many_at_once": many_at_once})
