"""Opens a shell where a job runs or ran, by the target's own means."""

import os
import posixpath
import shlex
from collections.abc import Sequence

from farcast.lifecycle.nodes import NodeContext
from farcast.model.errors import InfrastructureError, InputError
from farcast.model.launch import NodeReport
from farcast.runner.shared.files import replace_file

_SSH_CONFIG = """\
# Written by `farcast ssh --config`. The server is the proxy command itself, so its key proves nothing.
Host {hosts}
  ProxyCommand {command}
  StrictHostKeyChecking no
  UserKnownHostsFile /dev/null
  LogLevel ERROR
  ControlMaster no
  ControlPath none
  Compression no
"""


def job_at(context: NodeContext, place: str) -> str:
    """Returns a cluster's latest job, or else the job that `place` names."""
    latest = context.jobs.of_cluster(place) if context.clusters.get(place) else []
    try:
        return (latest[0] if latest else context.jobs.find(place)).id
    except InputError:
        raise InputError(f"`{place}` is no job, and no cluster that has had one. See `farcast clusters`.") from None


def as_line(command: Sequence[str]) -> str:
    """As with ssh, one argument is a line for the shell."""
    return command[0] if len(command) == 1 else shlex.join(command)


def shell_command(
    context: NodeContext, job: str, node: int, command: Sequence[str], *, terminal: bool, host: bool = False
) -> list[str]:
    """What to execute for a shell, or one command, in the workspace that a rank of the job has or had.

    That is inside the rank's container while it has one, unless `host`.
    """
    launch, report = context.jobs.latest_launch(job), _report(context, job, node)
    scheduler, enter, line = context.scheduler(launch.target), _way_in(context, job, report), as_line(command)
    is_running = report.has_started and not any(event["event"] == "decided" for event in report.events or ())
    has_container = is_running and not host and context.jobs.submission(job).job.image
    if has_container and (
        container := context.agent(context.route(launch, node)).container(folder=launch.folder(node))
    ):
        inside = f"{enter}cd {shlex.quote(container['folder'])}; {line or 'exec $(command -v bash || echo sh)'}"
        words = [container["program"], "exec", "--interactive", *(["--tty"] if terminal else []), container["name"]]
        return scheduler.shell(launch, node, f"exec {shlex.join([*words, 'sh', '-c', inside])}", terminal=terminal)
    return scheduler.shell(launch, node, enter + (line or 'exec "${SHELL:-sh}" -l'), terminal=terminal)


def way_in(context: NodeContext, job: str, node: int) -> str:
    """Returns the shell text that enters a rank's workspace and its Python environment."""
    if not context.has_files(launch := context.jobs.latest_launch(job)) and not launch.named:
        raise InputError(f"the nodes of {job} are gone. With `-c NAME`, a job's nodes stay after it.")
    return _way_in(context, job, _report(context, job, node))


def write_ssh_config(context: NodeContext, hosts: str, command: str) -> str:
    path = os.path.join(context.home.folder(), "ssh_config")
    replace_file(path, os.fsencode(_SSH_CONFIG.format(hosts=hosts, command=command)))
    return path


def _report(context: NodeContext, job: str, node: int) -> NodeReport:
    launch = context.jobs.latest_launch(job)
    launch.require_rank(node)
    report = context.observe(launch, may_prompt=True)[node]
    if report.unreachable:
        raise InfrastructureError(f"{report.unreachable}. Try `farcast doctor {launch.target.name}`.")
    return report


def _way_in(context: NodeContext, job: str, report: NodeReport) -> str:
    workspace = next((event["workspace"] for event in report.events or () if event["event"] == "started"), None)
    if workspace is None:
        return ""
    activate = shlex.quote(posixpath.join(posixpath.dirname(workspace), "environment/bin/activate"))
    enter = f"[ ! -f {activate} ] || . {activate}; " if context.jobs.submission(job).environment else ""
    ceiling = shlex.quote(posixpath.dirname(workspace))
    enter += f'export GIT_CEILING_DIRECTORIES={ceiling}"${{GIT_CEILING_DIRECTORIES:+:$GIT_CEILING_DIRECTORIES}}"; '
    return enter + f'cd {shlex.quote(workspace)} 2>/dev/null && PATH="$PWD/.venv/bin:$PATH"; '
