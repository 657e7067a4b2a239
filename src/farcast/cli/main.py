"""The `farcast` command. A subcommand's module is imported only when it is run."""

import gc
import os
import sys

import click

from farcast import __version__

COMMANDS = {
    "Job files": {
        "init": "Write a commented farcast.yaml that fits this folder.",
        "check": "Validate job files without launching anything.",
        "convert": "Print a job file of any format as a native one.",
        "render": "Print what a scheduler would be given for a job.",
        "schema": "Print the JSON Schema of the native job file.",
    },
    "Jobs": {
        "run": "Run a job or a pipeline, follow it, and bring its outputs back.",
        "jobs": "List jobs, or show one.",
        "logs": "Print a job's output.",
        "wait": "Wait for jobs to end, and fetch their outputs.",
        "cancel": "Stop jobs.",
        "pull": "Fetch a job's outputs.",
        "resume": "Deliver the outputs of a paused job.",
        "rerun": "Run a job again, as it was or with changes.",
        "adopt": "Take over jobs that another client has sent.",
        "sweep": "Run a job once for each combination of values.",
        "suite": "Run a suite of tests, and report on them.",
        "trials": "List a sweep's trials, a suite's tests or a pipeline's steps.",
    },
    "Inside a job": {
        "attach": "Stay with a running job again, with its terminal and ports.",
        "forward": "Make a job's ports reachable on this machine.",
        "top": "Show the CPUs, memory and GPUs that jobs use, or that are free.",
        "cp": "Copy a file or folder from a job.",
        "diff": "Show what differs between two jobs.",
    },
    "Machines": {
        "clusters": "List clusters.",
        "up": "Make a cluster ready for a job, without running it.",
        "stop": "Stop a cluster's rented machines, and keep their disks.",
        "start": "Start a stopped cluster.",
        "down": "Run a cluster's teardown, and delete it.",
        "ssh": "Open a shell in a cluster's or job's workspace.",
    },
    "Prices": {
        "plan": "Rank the places where a job could run.",
        "gpus": "List the GPUs that the clouds rent.",
        "cost": "Estimate what rented machines have cost.",
    },
    "Upkeep": {
        "console": "Open the web console, which also looks after jobs.",
        "secrets": "Keep values that jobs get as variables.",
        "doctor": "Check this machine and the targets.",
        "gc": "Delete old jobs, here and on their nodes.",
        "completion": "Print the script that completes commands in a shell.",
    },
}
_SUMMARIES = {name: summary for section in COMMANDS.values() for name, summary in section.items()}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUMMARIES:
            if ctx.resilient_parsing:
                return None
            from farcast.model.errors import suggest

            advice = f" To run it, say `farcast run {cmd_name}`." if os.path.exists(cmd_name) else ""
            ctx.fail(f"No such command {cmd_name!r}.{advice or suggest(cmd_name, _SUMMARIES)}")
        command: click.Command = __import__(f"farcast.cli.commands.{cmd_name}", fromlist=["command"]).command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(10), summary) for name, summary in section.items()])


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, message="farcast %(version)s")
def farcast() -> None:
    """Run an ML job file on whatever compute you can reach, and bring its logs and results back."""


def main() -> None:
    # Start-up makes many objects and no garbage, so the collector's default pace only costs time.
    gc.set_threshold(200_000)
    status = _run()
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (OSError, AttributeError):
            continue
    os._exit(status)  # Taking the interpreter apart is a tenth of a warm launch, and nothing depends on it.


def _run() -> int:
    try:
        result = farcast.main(prog_name="farcast", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return 130
    except Exception as error:
        from farcast.model.errors import FarcastError
        from farcast.model.reading import FileError

        if not isinstance(error, FarcastError | OSError):
            raise
        click.echo(error if isinstance(error, FileError) else f"error: {error}", err=True)
        return getattr(error, "exit_status", FarcastError.exit_status)
    return result if isinstance(result, int) else 0
