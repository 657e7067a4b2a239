"""`farcast diff`."""

import difflib

import click

from farcast.cli import arguments
from farcast.cli.screen import connected
from farcast.cli.tables import print_json, print_table
from farcast.model.differences import Change, Difference

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


@click.command("diff")
@click.argument("before", metavar="JOB", shell_complete=arguments.job_names)
@click.argument("after", metavar="JOB", shell_complete=arguments.job_names)
@arguments.as_json
def command(before: str, after: str, as_json: bool) -> None:
    """Show the settings, package versions and submitted files that differ between two jobs."""
    with connected() as (client, screen):
        found = client.job(before).diff(client.job(after))
        if as_json:
            print_json(found)
            return
        _show(found)
        for problem in found.problems:
            screen.say(f"warning: {problem}.", "warning")
        if not (found.settings or found.packages or found.files):
            screen.say(f"Jobs {found.before} and {found.after} have the same settings, packages and files.")


def _show(found: Difference) -> None:
    scripts = [one for one in found.settings if "\n" in f"{one.before}{one.after}".strip()]
    for title, changes in (("SETTING", found.settings), ("PACKAGE", found.packages)):
        if rows := [(one.name, one.before or "-", one.after or "-") for one in changes if one not in scripts]:
            print_table((title, found.before, found.after), rows)
            click.echo()
    for one in scripts:
        _patch(found, f"`{one.name}`", _lines(one))
    for file in found.files:
        if file.patch:
            _patch(found, file.path, file.patch.splitlines())
        else:
            _print(f"{file.change.capitalize()}: {file.path}" + (f" ({file.note})" if file.note else ""))


def _lines(change: Change) -> list[str]:
    before, after = ((text or "").splitlines() for text in (change.before, change.after))
    return list(difflib.unified_diff(before, after, lineterm=""))[2:]


def _patch(found: Difference, name: str, lines: list[str]) -> None:
    for line in (f"--- {found.before}/{name}", f"+++ {found.after}/{name}", *lines):
        _print(line)


def _print(line: str) -> None:
    """A file's text cannot steer the terminal."""
    text = "".join(letter if letter.isprintable() or letter == "\t" else "?" for letter in line)
    click.secho(text, fg=_COLOURS.get(line[:1]))
