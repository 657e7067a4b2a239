"""`farcast suite`."""

import os
import re
import shlex
import signal
from collections import Counter

import click

from farcast.api.client import Client
from farcast.cli import arguments, board
from farcast.cli.screen import Screen, shorten
from farcast.cli.tables import print_json
from farcast.model.clouds import Plan
from farcast.model.reports import SuiteReport


@click.command("suite")
@arguments.given("FILE [KEY=VALUE...]", required=True)
@click.option("--only", multiple=True, metavar="GLOB", help="The tests with such a name or group. May be repeated.")
@click.option("--failed", is_flag=True, help="The tests that did not pass in this file's latest run.")
@click.option("--smoke", is_flag=True, help="Run each test's smoke test.")
@click.option("-j", "--parallel", type=click.IntRange(1), default=1, metavar="N", help="Tests at once. Default: 1.")
@click.option("--junit", type=click.Path(dir_okay=False, writable=True), help="Also write the JUnit XML report here.")
@arguments.on
@arguments.format
@arguments.yes
@arguments.controller
@arguments.detach
@arguments.as_json
def command(
    given: tuple[str, ...],
    only: tuple[str, ...],
    failed: bool,
    smoke: bool,
    parallel: int,
    junit: str | None,
    on: str | None,
    format: str | None,
    yes: bool,
    as_json: bool,
    controller: str | None,
    controller_keys: tuple[str, ...],
    detach: bool,
) -> int:
    """Run the tests of a Ray release suite, or a list of native jobs.

    The exit status is 0 if all passed, 1 if a test failed, and 125 if only the infrastructure did.
    """
    file, overrides = arguments.file_and_overrides(given)
    if junit:
        os.makedirs(os.path.dirname(os.path.abspath(junit)), exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    screen = Screen()

    def ask(plan: Plan) -> bool:
        with shown.paused():
            return arguments.consent(yes)(plan)

    with board.Board(screen) as shown, Client(listener=shown.show) as client:
        report = client.suite(
            file,
            overrides,
            only=only,
            failed=failed,
            smoke=smoke,
            parallel=parallel,
            on=on,
            format=format,
            yes=ask,
            yes_later=yes,
            watcher=shown.update,
            junit=junit,
            controller=controller,
            controller_keys=controller_keys,
            wait=not detach,
        )
    if detach and report.tests:
        print(report.id)
        screen.say(f"Submitted the suite. Next: farcast wait {report.id}", "note")
        return 0
    if junit and not report.tests:  # A suite that has run has written it.
        with open(junit, "w", encoding="utf-8") as written:
            written.write(report.junit())
    if as_json:
        print_json(report)
    elif report.tests:
        click.echo(board.table(report.tests))
    again = [re.sub(r"(?s)^([^=]*\bsecrets\.[^=]*=).+", r"\1...", word) for word in given]
    again += [word for flag, value in (("--on", on), ("--format", format)) if value for word in (flag, value)]
    _sum_up(screen, report, [*again, "--smoke"] if smoke else again)
    return report.exit_status


def _sum_up(screen: Screen, report: SuiteReport, words: list[str]) -> None:
    if not report.tests:
        screen.say("Nothing to run: those tests passed last time.", "good")
        return
    counts = Counter(test.verdict.replace("_", " ") for test in report.tests)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    screen.say(
        f"Suite {report.id}: {tally}. Reports: {shorten(report.folder)}", "bad" if report.exit_status else "good"
    )
    if bad := next((test for test in report.tests if test.verdict != "passed"), None):
        logs = f"farcast logs {bad.job}, or " if bad.job else ""
        screen.say(f"Next: {logs}farcast suite {shlex.join(words)} --failed", "note")
