"""The typed client of the requests that an agent takes on the login node of a batch system."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

from farcast.model.errors import InputError, UnreachableError
from farcast.runner.protocol import answers, batch
from farcast.transport.agent import Answer, decode, decode_statuses
from farcast.transport.channel import Route
from farcast.transport.session import Sessions

if TYPE_CHECKING:
    from farcast.runner.protocol import requests

_TIMEOUT = 300
"""Seconds. A busy controller takes minutes to answer."""


class NoAnswerError(UnreachableError):
    """The agent answered, but the batch system did not."""

    def __init__(self, target: str, reason: str) -> None:
        super().__init__(f"{target}: {reason}")
        self.reason = reason


class RejectedError(InputError):
    """The batch system has refused a script. The message is its own words."""


class LoginClient:
    """Raises what `AgentClient` does, NoAnswerError, and InputError if the batch system's commands are missing."""

    def __init__(self, sessions: Sessions, route: Route, target: str, *, may_prompt: bool = True) -> None:
        self._sessions = sessions
        self._route = route
        self._target = target
        self._may_prompt = may_prompt

    def warm_up(self) -> None:
        with self._sessions.borrow(self._route) as session:
            session.tell("batch", action="warm_up")

    def submit(self, *, is_fetching: bool, **request: Unpack[batch.Submit]) -> batch.Submitted:
        """Raises RejectedError. `is_fetching` lifts the timeout, for a login node that downloads inputs first.

        It is never repeated on another session, which would lack the files that were just sent on this one.
        """
        with self._sessions.borrow(self._route) as session:
            answer = session.ask("batch", patience=None if is_fetching else 2 * _TIMEOUT, action="submit", **request)
        return self._decode(answer, batch.Submitted)

    def status(self, **request: Unpack[batch.Survey]) -> batch.Surveyed:
        answer = self._ask("status", request, batch.Surveyed)
        return {**answer, "events": decode_statuses(answer)}

    def cancel(self, **request: Unpack[batch.Cancel]) -> None:
        self._ask("cancel", request, answers.Empty)

    def release(self, **request: Unpack[requests.Cluster]) -> None:
        """Gives back the allocations that are held for a cluster."""
        self._ask("release", request, answers.Empty)

    def enter(self, **request: Unpack[batch.Enter]) -> list[str] | None:
        """The command that runs a script on a node of the launch, or None if it has no node now."""
        return self._ask("enter", request, batch.Entrance)["command"]

    def node_kinds(self) -> list[batch.NodeKind]:
        return self._ask("node_kinds", {}, batch.NodeKinds)["kinds"]

    def load(self, **request: Unpack[batch.Examine]) -> batch.SiteLoad:
        return self._ask("load", request, batch.SiteLoad)

    def examine(self, **request: Unpack[batch.Examine]) -> batch.Examination:
        return self._ask("examine", request, batch.Examination)

    def _ask(self, action: str, request: Mapping[str, object], kind: type[Answer]) -> Answer:
        answer = self._sessions.ask(
            self._route, "batch", may_prompt=self._may_prompt, patience=_TIMEOUT, action=action, **request
        )
        return self._decode(answer, kind)

    def _decode(self, answer: Mapping[str, Any], kind: type[Answer]) -> Answer:
        failure = decode(self._route, answer, batch.Failure)
        if "failed" in failure:
            raise NoAnswerError(self._target, failure["failed"])
        if "missing" in failure:
            raise InputError(f"{self._target}: {failure['missing']}")
        if "rejected" in failure:
            raise RejectedError(failure["rejected"])
        return decode(self._route, answer, kind)
