"""`farcast logs`."""

import click

from farcast.api.handle import JobHandle
from farcast.cli import arguments
from farcast.cli.attached import sum_up
from farcast.cli.screen import connected


@click.command("logs")
@click.argument("job", default="last", shell_complete=arguments.job_names)
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends. Ctrl-C leaves it running.")
@click.option("--node", type=click.IntRange(0), metavar="RANK", help="Only this node, and without a prefix.")
@click.option(
    "-n", "--tail", type=click.IntRange(0), metavar="LINES", help="Start this many lines from each node's end."
)
@click.option("--trial", type=click.IntRange(0), metavar="NUMBER", help="Of a sweep, suite or pipeline, only this one.")
def command(job: str, follow: bool, node: int | None, tail: int | None, trial: int | None) -> None:
    """Print a job's output: its stdout on stdout, and its stderr on stderr."""
    with connected() as (client, screen):
        handle, screen.steps = client.find(job), follow
        if not isinstance(handle, JobHandle):
            if node is not None or tail is not None:
                raise click.UsageError(
                    f"`--node` and `--tail` are for one job. `farcast trials {job}` names each trial's."
                )
            screen.prefixed, events = trial is None, handle.events(follow=follow, trial=trial)
        elif trial is not None:
            raise click.UsageError(f"`--trial` is for a sweep or suite, and {handle.id} is one job.")
        else:
            screen.prefixed = node is None and handle.status(refresh=False).nodes > 1
            events = handle.events(follow=follow, node=node, tail=tail)
        for event in events:
            screen.show(event)
        screen.flush()
        if follow:
            status = handle.status(refresh=False)
            sum_up(screen, status)
            if status.outputs == "waiting":
                screen.say(f"Its outputs wait on the nodes. Next: farcast pull {status.id}", "note")
