"""Opens a shell where a job runs or ran."""

import posixpath
import shlex
from collections.abc import Sequence

from farcast.lifecycle.context import Context
from farcast.model.errors import InfrastructureError


def shell_command(
    context: Context, job: str, node: int, command: Sequence[str], *, terminal: bool, host: bool = False
) -> list[str]:
    """What to execute for a shell, or one command, in the workspace that a rank of the job has or had.

    That is inside the rank's container while it has one, unless `host`.
    """
    launch = context.jobs.launches(job)[-1]
    launch.require_rank(node)
    scheduler = context.scheduler(launch.target)
    report = scheduler.observe([launch], seconds=None, may_prompt=True)[0][node]
    if report.unreachable:
        raise InfrastructureError(f"{report.unreachable}. Try `farcast doctor {launch.target.name}`.")
    workspace = next((event["workspace"] for event in report.events or () if event["event"] == "started"), None)
    enter = ""
    if workspace:
        activate = shlex.quote(posixpath.join(posixpath.dirname(workspace), "environment/bin/activate"))
        if context.jobs.submission(job).environment:
            enter = f"[ ! -f {activate} ] || . {activate}; "
        ceiling = shlex.quote(posixpath.dirname(workspace))
        enter += f'export GIT_CEILING_DIRECTORIES={ceiling}"${{GIT_CEILING_DIRECTORIES:+:$GIT_CEILING_DIRECTORIES}}"; '
        enter += f'cd {shlex.quote(workspace)} 2>/dev/null && PATH="$PWD/.venv/bin:$PATH"; '
    # As with ssh, one argument is a line for the shell.
    line = command[0] if len(command) == 1 else shlex.join(command)
    is_running = workspace and not any(event["event"] == "decided" for event in report.events or ())
    has_container = is_running and not host and context.jobs.submission(job).job.image
    if has_container and (
        container := context.agent(context.route(launch, node)).container(folder=launch.folder(node))
    ):
        inside = f"{enter}cd {shlex.quote(container['folder'])}; {line or 'exec $(command -v bash || echo sh)'}"
        words = [container["program"], "exec", "--interactive", *["--tty"] * terminal, container["name"]]
        return scheduler.shell(launch, node, f"exec {shlex.join([*words, 'sh', '-c', inside])}", terminal=terminal)
    return scheduler.shell(launch, node, enter + (line or 'exec "${SHELL:-sh}" -l'), terminal=terminal)
