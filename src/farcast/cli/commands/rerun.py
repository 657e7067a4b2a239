"""`farcast rerun`."""

from typing import Any

import click

from farcast.api.handle import JobHandle
from farcast.cli import arguments, attached
from farcast.cli.screen import connected


@click.command("rerun", cls=arguments.WithCommand)
@click.argument("job", shell_complete=arguments.job_names)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE...] [-- COMMAND...]")
@click.option("--continue", "continuing", is_flag=True, help="Start with the job's outputs where it wrote them.")
@arguments.interactive
@arguments.on
@arguments.cluster
@arguments.detach
@arguments.setup
@arguments.yes
@arguments.controller
@click.option("--failed", is_flag=True, help="Of a sweep or pipeline, only the trials or steps that did not succeed.")
def command(
    job: str,
    overrides: tuple[str, ...],
    words: list[str] | None,
    continuing: bool,
    interactive: bool,
    on: str | None,
    cluster: str | None,
    detach: bool,
    setup: bool,
    yes: bool,
    failed: bool,
    controller: str | None,
    controller_keys: tuple[str, ...],
) -> int:
    """Run a job, sweep or pipeline again, with the settings and files that it had, whatever has been edited since.

    KEY=VALUE changes a setting of a job, as in `env.STEPS=2000`, and COMMAND replaces its `run`.
    """
    with connected() as (client, screen):
        handle = client.find(job)
        options: dict[str, Any] = {"on": on, "cluster": cluster, "setup": setup, "yes": arguments.consent(yes)}
        options |= {"controller": controller, "controller_keys": controller_keys}
        if not isinstance(handle, JobHandle):
            if overrides or words is not None or continuing or interactive:
                raise click.UsageError(f"{handle.id} is a {handle.group.kind}, which runs again only as it was.")
            return attached.launch_group(screen, lambda: handle.rerun(failed=failed, **options), detach=detach)
        if failed:
            raise click.UsageError(f"`--failed` is for a sweep or pipeline, and {handle.id} is one job.")
        options |= {"command": words, "continuing": continuing, "interactive": interactive}
        return attached.launch(screen, lambda: handle.rerun(overrides, **options), detach=detach)
