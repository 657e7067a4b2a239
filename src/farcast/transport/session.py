"""A conversation with the runner's agent on one node.

Farcast itself sends requests through `farcast.transport.agent`. The untyped `ask` and `tell` below it are part of the
released interface for scheduler plugins, including the name `patience` for their timeout.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from farcast.model.errors import InfrastructureError, InputError, UnreachableError
from farcast.runner.protocol.wire import CHUNK, Wire, widen_pipe
from farcast.transport import bootstrap
from farcast.transport.channel import Route, is_connected

_LONGEST_BANNER = 2**20
_GREETING_TIMEOUT = 60
_AHEAD_FOR = 5
"""Seconds after which an agent that was started ahead in vain is ended."""


class Session:
    """A session serves one thread at a time.

    It raises UnreachableError when the link fails, and is useless after that.
    """

    def __init__(self, route: Route, *, may_prompt: bool, greeted: threading.Event | None = None) -> None:
        self._greeted = greeted or threading.Event()
        self.route = route
        self.last_used = time.monotonic()
        self._channel = route.open(bootstrap.program(), may_prompt=may_prompt)
        self._wire = Wire(self._channel.incoming, self._channel.outgoing)
        self._has_loader = self._ready = False

    @property
    def was_asked(self) -> bool:
        return self._ready

    def send_loader(self) -> None:
        """Lets the agent start up before there is a request for it."""
        if not self._has_loader:
            self._has_loader = True
            with contextlib.suppress(EOFError):  # Reading will tell why.
                self._wire.write(bootstrap.greeting(self.route.root))

    def tell(self, do: str, **arguments: object) -> None:
        """Sends a request without waiting for anything."""
        self.send({"do": do, **arguments})

    def ask(self, do: str, *, patience: float | None = None, **arguments: object) -> dict[str, Any]:
        """`patience` is how many seconds of silence mean that the link is dead."""
        self.tell(do, **arguments)
        return self.receive(patience)[0]

    def send(self, message: dict[str, Any], payload: bytes | bytearray = b"") -> None:
        with self._translating():
            if not self._ready:
                self._greet(message)
                return
            if len(payload) >= CHUNK:
                widen_pipe(self._channel.outgoing)
            try:
                self._wire.send(message, payload)
            except EOFError:
                while True:  # An agent that gave up has said why.
                    self.receive(5)

    def write(self, message: Mapping[str, object], payload: bytes | bytearray) -> None:
        """As `send`, while another thread receives. It raises EOFError, and leaves it to that thread to say why."""
        if len(payload) > CHUNK // 2:
            widen_pipe(self._channel.outgoing)
        self._wire.send(message, payload)

    def receive(self, patience: float | None = None) -> tuple[dict[str, Any], bytearray]:
        with self._translating():
            self._wire.timeout = patience
            message, payload = self._wire.receive()
        if "error" in message:
            raise InfrastructureError(f"{self.route.name}: {message['error']}")
        if len(payload) > CHUNK // 2:
            widen_pipe(self._channel.incoming)
        return message, payload

    def interrupt(self) -> None:
        """Ends the link. Any thread may call this."""
        self._channel.interrupt()

    def close(self) -> None:
        self._channel.close()

    def _greet(self, request: dict[str, Any]) -> None:
        self.send_loader()
        with contextlib.suppress(EOFError):
            self._wire.write(bootstrap.block(json.dumps(request).encode()))
        self._greeted.set()
        self._wire.timeout = _GREETING_TIMEOUT
        while (word := self._next_word()) != "ready":
            if word == "install":
                self._wire.write(bootstrap.bundle())
            elif word == "no-python":
                raise bootstrap.no_python(self.route.name)
            elif word.startswith("no-module "):
                raise InputError(
                    f"{self.route.name}: its Python lacks the standard module `{word.partition(' ')[2]}`. Install the "
                    "whole of `python3` there, or give the path of another as the target's `python`."
                )
            else:
                problem = word.removeprefix("no-root ")
                raise InputError(
                    f"{self.route.name}: cannot use {problem}. Set the target's `root` to a folder of yours."
                )
        self._ready = True

    def _next_word(self) -> str:
        """Skips whatever the login shell prints."""
        line = bytearray()
        for _ in range(_LONGEST_BANNER):
            line += self._wire.read(1)
            if line.endswith(b"\n"):
                if line.startswith(bootstrap.MARK):
                    return line[len(bootstrap.MARK) :].decode(errors="replace").strip()
                line.clear()
        raise EOFError

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, json.JSONDecodeError):
            raise UnreachableError(f"{self.route.name} is unreachable ({self._channel.last_words()})") from None
        except TimeoutError:
            self.route.hang_up()
            raise UnreachableError(
                f"{self.route.name} is unreachable (no answer for {self._wire.timeout:g}s)"
            ) from None


class Sessions:
    """Keeps sessions between uses, so that submitting, following and fetching share one agent."""

    def __init__(self) -> None:
        self.greeted = threading.Event()
        """It is set once a first request has gone out. Until then, other work in this process delays that request."""
        self._lock = threading.Lock()
        self._idle: dict[Route, list[Session]] = {}
        self._busy: set[Session] = set()

    @contextlib.contextmanager
    def borrow(self, route: Route, *, may_prompt: bool = True) -> Iterator[Session]:
        """Provides a session. One that raised may be in the middle of a message, so it is not used again."""
        with self._lock:
            idle = self._idle.get(route)
            session = idle.pop() if idle else None
        session = session or Session(route, may_prompt=may_prompt, greeted=self.greeted)
        with self._lock:
            self._busy.add(session)
        reusable = False
        try:
            yield session
            reusable = True
        finally:
            with self._lock:
                reusable = reusable and session in self._busy
                self._busy.discard(session)
                if reusable:
                    session.last_used = time.monotonic()
                    self._idle.setdefault(route, []).append(session)
            if not reusable:
                session.close()

    def open_ahead(self, route: Route) -> None:
        """Starts an agent for the next borrower, if that takes no login. It does not wait, and writes nothing there."""
        if is_connected(route) and not self._idle.get(route):
            with self.borrow(route, may_prompt=False) as session:
                session.send_loader()
            expiry = threading.Timer(_AHEAD_FOR, self._close_idle, [lambda one: one is session and not one.was_asked])
            expiry.daemon = True
            expiry.start()

    def ask(self, route: Route, do: str, *, may_prompt: bool = True, **arguments: Any) -> dict[str, Any]:
        """Sends one request, which must be safe to repeat. It is repeated if a kept session turns out to have died."""
        with self._lock:
            kept = bool(self._idle.get(route))
        try:
            with self.borrow(route, may_prompt=may_prompt) as session:
                return session.ask(do, **arguments)
        except UnreachableError:
            if not kept:
                raise
        return self.ask(route, do, may_prompt=may_prompt, **arguments)

    def interrupt(self, session: Session) -> None:
        """Makes its borrower's current or next call fail, unless it has been given back."""
        with self._lock:
            if session in self._busy:
                self._busy.remove(session)
                session.interrupt()

    def close_idle(self, seconds: float) -> None:
        moment = time.monotonic() - seconds
        self._close_idle(lambda session: session.last_used < moment)

    def _close_idle(self, is_stale: Callable[[Session], bool]) -> None:
        with self._lock:
            stale = [session for sessions in self._idle.values() for session in sessions if is_stale(session)]
            for session in stale:
                self._idle[session.route].remove(session)
        for session in stale:
            session.close()

    def close(self) -> None:
        with self._lock:
            idle = [session for sessions in self._idle.values() for session in sessions]
            self._idle.clear()
            for session in [*idle, *self._busy]:
                session.interrupt()
            self._busy.clear()
        for session in idle:
            session.close()
