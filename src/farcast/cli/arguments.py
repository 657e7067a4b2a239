"""Arguments and options that several commands share, and their completion."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

import click

from farcast.api.client import Client
from farcast.model.errors import FarcastError
from farcast.model.units import parse_duration

if TYPE_CHECKING:
    from farcast.model.clouds import Plan

Callback = TypeVar("Callback", bound=Callable[..., object])
Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def _completing(words: Callable[[Client], Iterable[str]]) -> Completer:
    def complete(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
        try:
            with Client() as client:
                return [word for word in dict.fromkeys(words(client)) if word.startswith(typed)]
        except FarcastError:
            return []

    return complete


job_names = _completing(
    lambda client: ["last", *(word for job in client.jobs(50, refresh=False) for word in (job.id, job.name))]
)
cluster_names = _completing(lambda client: (cluster.name for cluster in client.clusters(refresh=False)))
target_names = _completing(Client.targets)
secret_names = _completing(Client.secrets)

on = click.option(
    "--on",
    metavar="TARGET",
    shell_complete=target_names,
    help="`local`, `ssh://user@host`, a cloud, or a configured target.",
)
cluster = click.option(
    "-c", "--cluster", metavar="NAME", shell_complete=cluster_names, help="Make or reuse this cluster."
)
detach = click.option("-d", "--detach", is_flag=True, help="Print the job's id and return.")
interactive = click.option(
    "-i", "--interactive", is_flag=True, help="Give the script this terminal, or the pipe on standard input."
)
setup = click.option("--setup", is_flag=True, help="Run `setup` even where it has run before.")
format = click.option("--format", metavar="NAME", help="Read the file as this format. Default: told from its content.")
yes = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
least = click.option("--min", "least", metavar="METRIC", help="The best trial has the least of this.")
most = click.option("--max", "most", metavar="METRIC", help="The best trial has the most of this.")
node = click.option("--node", type=click.IntRange(0), default=0, metavar="RANK", help="Default: the first.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def controller(command: Callback) -> Callback:
    target = click.option(
        "--controller",
        metavar="TARGET",
        shell_complete=target_names,
        help="Let a job there drive the work while this computer is off. `none` turns the default off.",
    )
    keys = click.option(
        "--controller-key",
        "controller_keys",
        multiple=True,
        metavar="FILE",
        help="A private SSH key to give the controller. May be repeated.",
    )
    return target(keys(command))


def launching(command: Callback) -> Callback:
    """The options of every command that launches a job file."""
    return on(cluster(detach(setup(format(yes(command))))))


def given(metavar: str, *, required: bool = False) -> Callable[[Callback], Callback]:
    """The words that `file_and_overrides` tells apart."""
    return click.argument("given", nargs=-1, required=required, type=click.Path(readable=False), metavar=metavar)


class WithCommand(click.Command):
    """Passes what follows `--` untouched, as the parameter `words`; that is None without a `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        words = args[cut + 1 :] if cut < len(args) else None
        rest = super().parse_args(ctx, args[:cut])
        ctx.params["words"] = words
        return rest


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(f"expected {error}.") from None


def is_override(word: str) -> bool:
    """Hydra's `~key` deletes a key."""
    return bool("=" in word or re.fullmatch(r"~[\w.-]+", word)) and not os.path.exists(word)


def file_and_overrides(arguments: Sequence[str]) -> tuple[str, list[str]]:
    files = [word for word in arguments if not is_override(word)]
    if len(files) > 1:
        raise click.UsageError(
            f"expected one job file, then key=value, but got `{files[0]}` and `{files[1]}`. A command goes after `--`."
        )
    return (files[0] if files else "."), [word for word in arguments if word not in files]


def metric(least: str | None, most: str | None) -> str | None:
    if least is not None and most is not None:
        raise click.UsageError("give `--min` or `--max`, not both.")
    return least or most


def consent(yes: bool) -> "Callable[[Plan], bool]":
    """Shows what would be rented, and asks unless `yes`."""

    def ask(plan: "Plan") -> bool:
        from farcast.cli import prices

        prices.show(plan)
        confirm(prices.question(plan), yes=yes)
        return True

    return ask


def confirm(question: str, *, yes: bool) -> None:
    """Returns only if the user agrees."""
    if yes:
        return
    if not os.isatty(0):
        raise click.UsageError(f"{question} There is no terminal to ask on: add `-y`.")
    if not click.confirm(question, err=True):
        raise click.exceptions.Exit(2)
