"""Running a suite."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from farcast.controller import commands
from farcast.lifecycle.context import Context
from farcast.model.errors import InputError

if TYPE_CHECKING:
    from farcast.model.clouds import Consent
    from farcast.model.reports import SuiteReport


class Suites:
    _context: Context

    def suite(
        self,
        file: str | os.PathLike[str],
        overrides: Sequence[str] = (),
        *,
        only: Sequence[str] = (),
        failed: bool = False,
        smoke: bool = False,
        parallel: int = 1,
        on: str | None = None,
        format: str | None = None,
        yes: "Consent" = False,
        yes_later: bool = False,
        watcher: "Callable[[SuiteReport], None] | None" = None,
        junit: str | os.PathLike[str] | None = None,
        controller: str | None = None,
        controller_keys: Sequence[str] = (),
        wait: bool = True,
    ) -> "SuiteReport":
        """Runs a Ray release suite or a list of native jobs, and returns once every test has ended.

        `only` holds glob patterns for names or groups. `failed` keeps the tests that did not pass in the file's latest
        run. `watcher` is given the report so far at each change. `junit` is a path for a copy of the JUnit report.

        If this process dies, later commands carry the suite on. They rent only at prices that `yes` has agreed to,
        unless `yes` or `yes_later` is True. With a `controller`, all prices are asked about first, and without `wait`
        it returns once the controller has the suite.
        """
        from farcast.controller.groups import complete
        from farcast.formats.files import read_job_file
        from farcast.model.reading import FileError
        from farcast.model.reports import SuiteReport
        from farcast.workloads.suites import cases, freezing

        if parallel < 1:
            raise InputError(f"`parallel` is {parallel}. Give 1 or more.")
        overrides, only = ([words] if isinstance(words, str) else words for words in (overrides, only))
        reading = read_job_file(os.fspath(file), overrides, format=format, launching=True, smoke=smoke)
        if reading.errors:
            raise FileError(reading.file, reading.errors)
        for warning in reading.warnings:
            self._context.warn(warning.describe(reading.file))
        wanted = commands.controller_for(self._context, controller, controller_keys)
        if not (wait or wanted):
            raise InputError("only a controller can run a suite with no command attached. Add `--controller TARGET`.")
        among = freezing.failed_last_time(self._context, reading.file) if failed else None
        if not (found := cases.chosen(cases.cases(reading.jobs, on, smoke=smoke), only, among)):
            return SuiteReport(id="", file=reading.file, smoke=smoke, folder="", tests=())
        with freezing.begin(
            self._context,
            reading.file,
            found,
            on=on,
            smoke=smoke,
            parallel=parallel,
            secrets=reading.secret_values,
            yes=yes,
            rents_unasked=yes is True or yes_later,
            junit=None if junit is None else os.path.abspath(junit),
        ) as suite:
            if wanted:
                self._context.given_secrets[suite.id] = reading.secret_values
                try:
                    suite.settle()
                except BaseException:
                    suite.cancel()
                    complete(self._context, suite, None)
                    raise
                commands.hand_over(self._context, suite.id, wanted, yes)
            return complete(self._context, suite, watcher) if wait else suite.report()
