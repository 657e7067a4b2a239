"""`farcast top`."""

import os
import time
from collections.abc import Callable

import click

from farcast.api.client import Client
from farcast.api.handle import JobHandle
from farcast.cli import arguments
from farcast.cli.screen import connected
from farcast.cli.tables import format_table, print_json
from farcast.model.units import format_bytes
from farcast.model.usage import NodeUsage, TargetUsage

_EVERY = 2
_MOST_JOBS = 50
_OF_A_TARGET = 5
"""Seconds between two looks at a target, whose scheduler many people share."""


@click.command("top")
@click.argument("job", required=False, shell_complete=arguments.job_names)
@arguments.on
@click.option("--once", is_flag=True, help="Print the table once, as it is without a terminal.")
@arguments.as_json
def command(job: str | None, on: str | None, once: bool, as_json: bool) -> None:
    """Show the CPUs, memory and GPUs that each node of a job uses. Without JOB, of all your running jobs.

    With --on, show what the target has free, which jobs hold the rest, and which wait.
    """
    if job is not None and on is not None:
        raise click.UsageError("give JOB or `--on`, not both.")
    with connected() as (client, _):
        if as_json:
            print_json(client.usage(on) if on else _usages(client, job))
            return

        def draw() -> tuple[str, bool]:
            return _target_tables(client.usage(on)) if on else _job_table(client, job)

        if once or not os.isatty(1):
            click.echo(draw()[0])
        else:
            _live(draw, _OF_A_TARGET if on else _EVERY)


def _live(draw: Callable[[], tuple[str, bool]], seconds: float) -> None:
    """`draw` gives the text, and whether it can still change."""
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        try:
            while True:
                text, goes_on = draw()
                live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
                if not goes_on:
                    return
                time.sleep(seconds)
        except KeyboardInterrupt:
            return


def _usages(client: Client, job: str | None) -> list[NodeUsage]:
    if job is None:
        return client.node_usage()
    handle = client.find(job)
    return handle.usage() if isinstance(handle, JobHandle) else client.node_usage(handle.id)


def _job_table(client: Client, job: str | None) -> tuple[str, bool]:
    status = client.find(job).status() if job else None
    rows: list[tuple[object, ...]] = []
    for usage in _usages(client, status.id if status else None):
        sample, start = usage.sample, (usage.job, usage.node, usage.host)
        if sample is None:
            rows.append((*start, "", "", "", "", "", usage.problem or "no sample yet"))
            continue
        gpus = [(index, f"{busy:.0f}%", format_bytes(used)) for index, (busy, used) in sample.gpus.items()]
        for number, gpu in enumerate(gpus or [("", "", "")]):
            node = (*start, f"{sample.cpus:.1f}", format_bytes(sample.memory))
            rows.append((*(("",) * len(node) if number else node), *gpu, ""))
    table = format_table(("JOB", "NODE", "HOST", "CPUS", "MEMORY", "GPU", "BUSY", "GPU MEMORY", "NOTE"), rows)
    if status is None:
        return table if rows else "None of your jobs is running.", True
    title = format_table((), [[f"{status.id} ({status.name}): {status.state}", status.reason]])
    return f"{title}\n{table}" if rows and status.active else title, status.active


def _target_tables(usage: TargetUsage) -> tuple[str, bool]:
    hosts = [
        (
            host.host,
            f"{host.free_gpus} of {host.gpus} {host.gpu_name or ''}" if host.gpus else "",
            f"{host.free_cpus:g} of {host.cpus:g}" if host.cpus else "",
            f"{host.free_memory:.0f} of {host.memory:.0f} GB" if host.memory else "",
            " ".join(f"{busy:.0f}%" for busy, _ in host.gpu_use.values()),
            host.note,
        )
        for host in usage.hosts
    ]
    claims = [
        (
            claim.job,
            claim.name + (f" ({claim.user})" if claim.user else ""),
            claim.state,
            ",".join(claim.hosts),
            claim.gpus or "",
            f"{claim.cpus:g}" if claim.cpus else "",
            f"{claim.memory:.3g} GB" if claim.memory else "",
            claim.reason,
        )
        for claim in usage.claims[:_MOST_JOBS]
    ]
    first = format_table(("HOST", "FREE GPUS", "FREE CPUS", "FREE MEMORY", "GPUS BUSY", "NOTE"), hosts)
    second = format_table(("JOB", "NAME", "STATE", "HOSTS", "GPUS", "CPUS", "MEMORY", "NOTE"), claims)
    if usage.claims[_MOST_JOBS:]:
        second += f"\nAnd {len(usage.claims) - _MOST_JOBS:,} more, which `--json` lists."
    return f"{first}\n\n{second if claims else 'No job runs or waits there.'}", True
