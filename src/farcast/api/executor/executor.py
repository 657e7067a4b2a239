"""A `concurrent.futures.Executor` whose workers are jobs. The calls that come together run as one sweep."""

import collections
import concurrent.futures
import contextlib
import math
import os
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from farcast.api import launchers
from farcast.api.executor.batches import Batch, Future
from farcast.api.executor.pickles import Pickles
from farcast.formats.sweeps import MOST_TRIALS
from farcast.model.errors import InputError
from farcast.model.events import Listener
from farcast.model.job import Input, Job
from farcast.model.submission import OUTPUTS_FOLDER

if TYPE_CHECKING:
    from farcast.model.clouds import Consent

Result = TypeVar("Result")

_PLACE = ".farcast-calls"
"""In the workspace."""
_QUIET, _LONGEST_HELD = 0.02, 2.0
"""Calls are sent once no more have come for the first of these times, or the oldest has waited for the second."""
_MOST_SWEEPS = 4
"""Without `max_workers`, calls wait here while so many sweeps are at work, and then go together."""


class Executor(concurrent.futures.Executor):
    def __init__(
        self,
        max_workers: int | None = None,
        *,
        on: str | None = None,
        yes: "Consent" = False,
        home: str | os.PathLike[str] | None = None,
        listener: Listener | None = None,
        **keys: Any,
    ) -> None:
        """`keys` are those of a job file, without `run`. The workdir is the current folder unless they name another.

        Without `max_workers`, each sweep gets as many workers as the target fits.
        """
        if max_workers is not None and max_workers < 1:
            raise ValueError("max_workers must be greater than 0")
        if "run" in keys:
            raise InputError("an executor takes no `run`: its jobs run the functions that are submitted. Remove it.")
        self._client = launchers.LauncherClient(home, listener=listener)
        job = self._client.read_data({"notify": [], **keys})
        is_open = bool(job.target or job.cluster) or job.resources != Job(run="true").resources
        self._on = on or (None if is_open else "local")
        self._job, self._request = _runnable(job, is_local=(self._on or job.target) == "local")
        self._origin, self._yes, self._most = os.getcwd(), yes, max_workers
        self._pickles = Pickles()
        self._changed = threading.Condition()
        self._waiting: collections.deque[Future] = collections.deque()
        self._sending: list[Future] = []
        self._batches: dict[str, Batch] = {}
        self._unfinished: dict[Future, None] = {}
        self._threads = self._arrivals = 0
        self._is_dispatching = self._is_shut_down = False
        self._last_call = 0.0

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> "concurrent.futures.Future[Result]":
        """The call is pickled now, so later changes to its arguments do not reach it."""
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        future = Future([], getattr(fn, "__name__", type(fn).__name__), self._withdraw)
        with self._arriving():
            try:
                future.call = self._pickles.call(fn, args, kwargs)
            except Exception as error:  # Pickling may raise anything.
                future.set_exception(error)
                return future
            self._unfinished[future] = None
            future.add_done_callback(lambda _: self._unfinished.pop(future, None))
            self._enqueue([future])
        return future

    def map(self, fn: Callable[..., Result], *iterables: Iterable[Any], **options: Any) -> Iterator[Result]:
        with self._pickles.remembering():
            return super().map(fn, *iterables, **options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._changed:
            self._is_shut_down = True
        for future in reversed(list(self._unfinished)) if cancel_futures else ():
            future.cancel()
        with self._changed:
            self._close_if_done()
            self._changed.wait_for(lambda: not (wait and self._threads))

    @contextlib.contextmanager
    def _arriving(self) -> Iterator[None]:
        """The time that a call takes to pickle is no pause, so the calls before it wait for it."""
        with self._changed:
            self._arrivals += 1
        try:
            yield
        finally:
            with self._changed:
                self._arrivals -= 1

    def _enqueue(self, futures: Iterable[Future]) -> None:
        with self._changed:
            self._waiting += futures
            self._last_call = time.monotonic()
            if self._waiting and not self._is_dispatching:
                self._is_dispatching = True
                self._start(self._dispatch)

    def _start(self, work: Callable[[], None]) -> None:
        """The threads are no daemons, so the program waits for its calls before it exits."""

        def run() -> None:
            try:
                work()
            finally:
                with self._changed:
                    self._threads -= 1
                    self._close_if_done()
                    self._changed.notify_all()

        self._threads += 1
        threading.Thread(target=run).start()

    def _close_if_done(self) -> None:
        if self._is_shut_down and not self._threads:
            self._client.close()
            self._pickles.close()
            launchers.remove_if_unused(os.path.join(self._origin, OUTPUTS_FOLDER))

    def _dispatch(self) -> None:
        while futures := self._next_calls():
            try:
                self._send(futures)
            except BaseException as error:
                _fail(futures, error)
            finally:
                with self._changed:
                    self._sending = []
                    self._changed.notify_all()

    def _next_calls(self) -> list[Future]:
        """Waits for free workers, and takes their share of the calls. Returns none once no call waits."""
        with self._changed:
            deadline = time.monotonic() + _LONGEST_HELD
            while not self._is_shut_down and (now := time.monotonic()) < deadline:
                if (left := _QUIET if self._arrivals else self._last_call + _QUIET - now) <= 0:
                    break
                self._changed.wait(left)
            self._changed.wait_for(lambda: self._free_workers() != 0 or not self._waiting)
            share = (self._free_workers() or 1) / (self._most or 1)
            count = min(MOST_TRIALS, math.ceil(len(self._waiting) * share))
            self._sending = [self._waiting.popleft() for _ in range(count)]
            self._is_dispatching = bool(self._sending)
            return self._sending

    def _free_workers(self) -> int | None:
        """Returns None for any number."""
        busy = [batch.workers for batch in self._batches.values() if batch.workers]
        if self._most is None:
            return None if len(busy) < _MOST_SWEEPS else 0
        return max(0, self._most - sum(busy))

    def _send(self, futures: list[Future]) -> None:
        with self._changed:
            parallel = self._free_workers()
        with self._pickles.bundle([future.call for future in futures], self._request) as bundle:
            job = replace(self._job, inputs={**self._job.inputs, _PLACE: Input(source=bundle)})
            parameters = [{"function": future.name} for future in futures]
            handle = self._client.run_trials(
                job, self._origin, parameters, parallel=parallel, on=self._on, yes=self._yes
            )
        with self._changed:
            batch = self._batches[handle.id] = Batch(self._client, handle, futures)
            self._start(lambda: self._follow(handle.id, batch, futures))

    def _follow(self, sweep: str, batch: Batch, futures: list[Future]) -> None:
        again: list[Future] = []
        try:
            again = batch.follow(self._notify)
        except BaseException as error:
            _fail(futures, error)
        with self._changed:
            del self._batches[sweep]
            for future in again:
                future.sweep = future.trial = None
            self._enqueue(again)

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _withdraw(self, future: Future) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: future.sweep or future not in self._sending)
            if future.sweep is None:
                is_waiting = future in self._waiting
                if is_waiting:
                    self._waiting.remove(future)
                    self._changed.notify_all()
                return is_waiting
            batch = self._batches.get(future.sweep)
        return batch is not None and batch.withdraw(future)


def _runnable(job: Job, *, is_local: bool) -> tuple[Job, dict[str, object]]:
    """Returns the job that runs the worker, and what that needs in order to import what this program can."""
    version = ".".join(map(str, sys.version_info[:2]))
    if job.python and job.python.split(".")[:2] != version.split("."):
        raise InputError(f"`python` is {job.python}, and functions pickled by Python {version} need that. Remove it.")
    is_own_python = is_local and not (job.has_environment or job.image or job.setup)
    python = shlex.quote(sys.executable) if is_own_python else "python"
    job = replace(job, run=f"exec {python} {_PLACE}/worker.py", python=None if is_own_python else job.python or version)
    cwd, path = launchers.import_places(job.workdir, sys.path)
    installed = [os.path.abspath(one) for one in sys.path] if is_own_python else []
    return job, {"cwd": cwd, "path": [*path, *installed]}


def _fail(futures: Iterable[Future], error: BaseException) -> None:
    for future in futures:
        if not future.done():
            future.set_exception(error)
