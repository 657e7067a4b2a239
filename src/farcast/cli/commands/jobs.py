"""`farcast jobs`."""

import time
from typing import TYPE_CHECKING

import click
import msgspec

from farcast.api.handle import JobHandle
from farcast.cli import arguments
from farcast.cli.screen import connected
from farcast.cli.tables import ago, print_json, print_table
from farcast.model.status import JobStatus
from farcast.model.units import format_duration

if TYPE_CHECKING:
    from farcast.api.group import GroupHandle

_LATEST = 20
_NO_JOBS = "No jobs yet. Start one with `farcast run`. `farcast jobs --on TARGET` lists those sent from elsewhere."


@click.command("jobs")
@click.argument("job", required=False, shell_complete=arguments.job_names)
@click.option(
    "-a", "--all", "everything", is_flag=True, help=f"List all, not the active ones and the latest {_LATEST}."
)
@click.option(
    "--on",
    metavar="TARGET",
    shell_complete=arguments.target_names,
    help="Ask this target's nodes, which also have other clients' jobs.",
)
@arguments.as_json
def command(job: str | None, everything: bool, on: str | None, as_json: bool) -> None:
    """List jobs, newest first, or show one. JOB is an id, the start of one, a name, or `last`.

    With --json, every job is listed.
    """
    if job is not None and on is not None:
        raise click.UsageError("give JOB or `--on`, not both.")
    with connected(remind=not as_json) as (client, screen):
        limit = None if everything or as_json else _LATEST
        if job is not None:
            _show(client.find(job), as_json=as_json)
            return
        found = client.jobs_on(on) if on else client.jobs(limit)
        found = [row for position, row in enumerate(found) if limit is None or position < limit or row.active]
        if as_json:
            print_json(found)
            return
        if found:
            print_table(("ID", "NAME", "STATE", "TARGET", "NODES", "SUBMITTED", "TOOK", "NOTE"), list(map(_row, found)))
        else:
            screen.say(f"{on} has no jobs." if on else _NO_JOBS)
        if on and found:
            screen.say(f"To follow, cancel or fetch another client's job: farcast adopt JOB --on {on}", "note")
        if limit and len(found) >= limit:
            screen.say("`--all` lists older jobs too.", "note")


def _show(handle: "JobHandle | GroupHandle", *, as_json: bool) -> None:
    status = handle.status()
    versions = handle.versions() if isinstance(handle, JobHandle) else None
    warnings = handle.warnings() if isinstance(handle, JobHandle) else []
    if as_json:
        more = {key: value for key, value in (("versions", versions), ("warnings", warnings)) if value}
        print_json([msgspec.to_builtins(status) | more])
        return
    details = _details(status) + [("warning", warning) for warning in warnings]
    print_table((), details + ([("python", versions.python)] if versions else []))
    if versions and (rows := versions.rows()):
        click.echo()
        print_table(("PACKAGE", "VERSION", "FROM"), rows)


def _row(job: JobStatus) -> tuple[object, ...]:
    return job.id, job.name, job.state, job.target, job.nodes, ago(job.created), _took(job), _note(job)


def _took(job: JobStatus) -> str:
    return format_duration((job.ended or time.time()) - job.started) if job.started else ""


def _note(job: JobStatus) -> str:
    if job.unreachable and job.active:
        return f"{job.unreachable}; last contact {ago(job.last_contact)}"
    outputs = {"waiting": "outputs not fetched", "lost": "outputs lost"}.get(job.outputs)
    return "; ".join(filter(None, [job.reason, None if job.active else outputs]))


def _details(job: JobStatus) -> list[tuple[str, object]]:
    rows = {
        "id": job.id,
        "name": job.name,
        "state": job.state,
        "trials": (job.kind != "job" and f"`farcast trials {job.id}` lists them") or None,
        "part of": job.group,
        "exit code": job.exit_code,
        "reason": job.reason,
        "unreachable": job.unreachable and f"{job.unreachable}; last contact {ago(job.last_contact)}",
        "target": job.target,
        "cluster": job.cluster,
        "nodes": job.nodes,
        "attempts": job.attempts,
        "submitted": f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(job.created))} ({ago(job.created)})",
        "took": _took(job),
        "outputs": job.outputs,
        "commit": f"{job.commit} with changes" if job.dirty else job.commit,
    }
    return [(name, value) for name, value in rows.items() if value not in (None, "")]
