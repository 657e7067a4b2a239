"""Ray on the lab's hosts."""

import json
import uuid

from lab import LAB, hosts, services

_SERVE = ("fastapi", "starlette")
_EXTRAS = (*_SERVE, "aiohttp", "grpc", "opencensus", "opentelemetry", "prometheus_client")


def lean():
    """A folder whose `ray` lacks the extras, as after a bare `pip install ray`. It starts in a third of the time."""
    folder = LAB / "lean-ray"
    with services.first_to_need("lean-ray") as is_first:
        if is_first:
            folder.mkdir(exist_ok=True)
            quiet = 'case $1 in start) set -- "$@" --include-log-monitor=false ;; esac'
            variable = f"PYTHONPATH={_hide(folder, _EXTRAS)}${{PYTHONPATH:+:$PYTHONPATH}}"
            (folder / "ray").write_text(f'#!/bin/sh\n{quiet}\n{variable} exec {LAB}/bin/ray "$@"\n')
            (folder / "ray").chmod(0o755)
    return folder


def _hide(folder, modules):
    (folder / "hidden").mkdir()
    for module in modules:
        (folder / "hidden" / f"{module}.py").write_text("raise ModuleNotFoundError(__name__)")
    return folder / "hidden"


def cluster():
    """One for the whole lab, with a token. Gives its target's settings."""
    with services.first_to_need("ray") as folder:
        if folder:
            (folder / "target.json").write_text(json.dumps(start_on(*hosts.start(2), folder)))
    return json.loads((LAB / "services/ray/target.json").read_text())


def start_on(head, worker, folder):
    """Gives the target's settings. The token is kept in `folder`."""
    (folder / "token").write_text(token := uuid.uuid4().hex)
    start = (
        f"export PATH={LAB}/bin:/usr/bin:/bin RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token RAY_AUTH_TOKEN={token}; "
    )
    start += f"PYTHONPATH={_hide(folder, _SERVE)} "
    start += "ray start --include-log-monitor=false --object-store-memory 200000000 --num-cpus 4 >ray.log 2>&1 "
    head.run(start + f"--head --node-ip-address {head.address} --dashboard-host 0.0.0.0 --no-monitor")
    worker.run(start + f"--address {head.address}:6379 --num-gpus 1 --resources '{{\"accelerator_type:A100\": 1}}'")
    return {"address": f"http://{head.address}:8265", "token_file": str(folder / "token")}
