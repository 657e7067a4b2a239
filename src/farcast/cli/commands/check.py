"""`farcast check`."""

from typing import Any

import click

from farcast.api.files import check
from farcast.cli.arguments import is_override
from farcast.cli.tables import print_json
from farcast.model.errors import InputError
from farcast.model.reading import Reading
from farcast.model.units import counted


@click.command("check")
@click.argument("arguments", nargs=-1, metavar="FILE... [KEY=VALUE...]")
@click.option("--format", metavar="NAME", help="Read the files as this format. Default: told from their content.")
@click.option("--json", "as_json", is_flag=True, help="Print each file's jobs, errors and warnings as JSON.")
def command(arguments: tuple[str, ...], format: str | None, as_json: bool) -> None:
    """Validate job files without launching anything.

    A FILE may be a folder; the default is the current one. Overrides use the files' own keys and apply to each of them.
    The exit status is 2 if any file has errors.
    """
    overrides = [argument for argument in arguments if is_override(argument)]
    files = [argument for argument in arguments if argument not in overrides] or ["."]
    readings = [check(file, overrides, format=format) for file in files]
    if as_json:
        print_json([_as_data(reading) for reading in readings])
    else:
        for reading in readings:
            _show(reading)
    if not all(reading.ok for reading in readings):
        raise click.exceptions.Exit(InputError.exit_status)


def _as_data(reading: Reading) -> dict[str, Any]:
    shown = {"file": click.format_filename(reading.file), "format": reading.format, "ok": reading.ok}
    return shown | {"jobs": reading.jobs, "errors": reading.errors, "warnings": reading.warnings}


def _show(reading: Reading) -> None:
    file = click.format_filename(reading.file)
    for error in reading.errors:
        click.echo(error.describe(file), err=True)
    for warning in reading.warnings:
        click.echo(f"warning: {warning.describe(file)}", err=True)
    facts = [reading.format] if reading.format else []
    facts.append(
        counted(len(reading.jobs), "step" if reading.pipeline else "job")
        if reading.ok
        else counted(len(reading.errors), "error")
    )
    facts += [counted(len(reading.warnings), "warning")] if reading.warnings else []
    click.echo(f"{file}: {'ok' if reading.ok else 'failed'} ({', '.join(facts)})")
