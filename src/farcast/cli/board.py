"""Shows a suite while it runs: on a terminal as a table that changes, and otherwise as a line for each test."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from farcast.cli.screen import Screen
from farcast.cli.tables import format_table
from farcast.model.events import Event, Notice
from farcast.model.reports import SuiteReport, TestResult
from farcast.model.units import format_duration

if TYPE_CHECKING:
    from rich.console import Group
    from rich.live import Live

_COLOURS = {"passed": "green", "failed": "red", "timed_out": "red", "infrastructure": "yellow", "waiting": "dim"}
_SHOWN_RESULTS = 3


def table(tests: "tuple[TestResult, ...] | list[TestResult]") -> str:
    rows = [(test.name, _verdict(test), _took(test), test.job, _note(test)) for test in tests]
    return format_table(("TEST", "RESULT", "TOOK", "JOB", "NOTE"), rows)


class Board:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._tests: tuple[TestResult, ...] = ()
        self._said: set[object] = set()
        self._live: Live | None = None

    def __enter__(self) -> "Board":
        if os.isatty(2) and os.environ.get("TERM") != "dumb":
            from rich.console import Console
            from rich.live import Live

            plain = {"redirect_stdout": False, "redirect_stderr": False, "transient": True}
            self._live = Live(console=Console(stderr=True), get_renderable=self._draw, **plain)  # type: ignore[arg-type]
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a question."""
        self.__exit__()
        yield
        self.__enter__()

    def show(self, event: Event) -> None:
        """Most warnings hold for many tests."""
        if isinstance(event, Notice) and event not in self._said:
            self._said.add(event)
            if live := self._live:
                text = "".join(filter(str.isprintable, event.text))
                live.console.print(text, style="yellow" if event.warning else None, markup=False, highlight=False)
            else:
                self._screen.show(event)

    def update(self, report: SuiteReport) -> None:
        self._tests = report.tests
        for test in () if self._live else report.tests:
            if (test.job or test.verdict not in ("waiting", "running")) and (test.name, test.verdict) not in self._said:
                self._said.add((test.name, test.verdict))
                detail = f"job {test.job}" if test.verdict == "running" else _note(test)
                self._screen.say(f"{test.name}: {_verdict(test)}" + (f" ({detail})" if detail else ""), "note")

    def _draw(self) -> "Group":
        """If they do not all fit, the tests that run come first."""
        from rich.console import Group
        from rich.text import Text

        room, tests = max(3, (os.get_terminal_size(2).lines or 24) - 3), list(self._tests)
        if len(tests) > room:
            tests = sorted(tests, key=lambda test: (test.verdict != "running", test.verdict in ("passed", "waiting")))
        styles = ["bold", *(_COLOURS.get(test.verdict, "") for test in tests[:room])]
        lines = table(tests[:room]).split("\n")
        return Group(
            *(Text(line, style, no_wrap=True, overflow="ellipsis") for line, style in zip(lines, styles, strict=True))
        )


def _verdict(test: TestResult) -> str:
    is_excused = not test.stable and test.verdict in ("failed", "timed_out")
    return test.verdict.replace("_", " ") + (" (unstable)" if is_excused else "")


def _took(test: TestResult) -> str:
    seconds = time.time() - test.started if test.verdict == "running" and test.started else test.seconds
    return "" if seconds is None else format_duration(seconds)


def _note(test: TestResult) -> str:
    numbers = [f"{name}={value:.6g}" for name, value in test.results.items() if isinstance(value, int | float)]
    return test.reason or " ".join(numbers[:_SHOWN_RESULTS])
