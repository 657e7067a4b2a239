"""`doctor --test`: proves on a real account that a machine launches, runs a job, ends itself and leaves nothing."""

import os
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from farcast.fleet import accounts, reaping, rental_of
from farcast.fleet.context import Fleet
from farcast.fleet.machines import Machines
from farcast.model.clouds import Consent
from farcast.model.errors import FarcastError, InputError, suggest
from farcast.model.events import Notice
from farcast.model.status import Finding
from farcast.model.units import format_dollars, format_duration
from farcast.planning.advice import describe

if TYPE_CHECKING:
    from farcast.api.client import Client

_IDLE = 30
_ENDS_WITHIN = 600


def run(client: "Client", fleet: Fleet, cloud: str, yes: Consent) -> list[Finding]:
    if cloud not in (clouds := accounts.names()):
        raise InputError(f"`{cloud}` is no cloud.{suggest(cloud, clouds)} The clouds are {', '.join(clouds)}.")
    findings = accounts.diagnose(fleet, cloud, asked_for=True)
    if any(finding.level == "error" for finding in findings):
        return findings
    cluster = f"doctor-{os.urandom(3).hex()}"
    try:
        findings.append(_run_job(client, fleet, cloud, cluster, yes))
        if findings[-1].level == "ok":
            findings.append(_await_timer(fleet, cloud, cluster))
    except InputError:
        raise
    except FarcastError as error:
        findings.append(Finding(cloud, "error", str(error)))
    finally:
        findings += _clean_up(client, fleet, cloud, cluster)
    return findings


def _run_job(client: "Client", fleet: Fleet, cloud: str, cluster: str, yes: Consent) -> Finding:
    with tempfile.TemporaryDirectory() as folder:
        job = {
            "name": "doctor",
            "workdir": None,
            "run": f'[ "$FARCAST_GPUS_PER_NODE" = 0 ] || nvidia-smi -L; mkdir -p out; echo {cluster} > out/proof',
            "outputs": {"out": folder},
            "timeout": 300,
            "idle_timeout": _IDLE,
            "resources": {"any_of": [{"cpus": 1}, {"gpus": 1}]},  # Some clouds have nothing without a GPU.
        }
        status = client.run(job, on=cloud, cluster=cluster, yes=yes).wait()
        proof = Path(folder, "proof")
        if status.state != "succeeded" or not proof.exists() or proof.read_text() != f"{cluster}\n":
            what = "its output did not come back" if status.state == "succeeded" else f"it is {status.state}"
            return Finding(cloud, "error", f"a job was sent, but {what}. See `farcast logs {status.id}`")
    offer = _machines(fleet, cluster).record.offer
    return Finding(cloud, "ok", f"a job ran on {describe(offer)}, and its output came back")


def _await_timer(fleet: Fleet, cloud: str, cluster: str) -> Finding:
    fleet.listener(Notice(f"Waiting for the machine to end itself, which it should after {_IDLE} idle seconds"))
    began, state = time.monotonic(), _machines(fleet, cluster).await_own_end(_ENDS_WITHIN)
    took = format_duration(time.monotonic() - began)
    if state is None:
        return Finding(cloud, "ok", f"the idle machine deleted itself after {took}")
    bills = "its disk" if state == "stopped" else "it"
    return Finding(cloud, "error", f"the idle machine was {state} after {took}. With no client, {bills} would bill on")


def _clean_up(client: "Client", fleet: Fleet, cloud: str, cluster: str) -> list[Finding]:
    from farcast.fleet import spending

    if not (rentals := {rental.id for rental in fleet.rentals.all() if rental.cluster == cluster}):
        return []
    try:
        if fleet.clusters.get(cluster):
            client.down(cluster, force=True)
        reaping.await_gone(fleet, cloud, rentals)
    except FarcastError as error:
        return [Finding(cloud, "error", f"{str(error).rstrip('.')}. Run `farcast gc --force`")]
    dollars = sum(spend.dollars for spend in spending.report(fleet, "cluster") if spend.name == cluster)
    return [Finding(cloud, "ok", f"nothing is left. The test cost about {format_dollars(dollars) or '$0'}")]


def _machines(fleet: Fleet, cluster: str) -> Machines:
    return Machines(fleet, rental_of(fleet.clusters.require(cluster).target) or "")
