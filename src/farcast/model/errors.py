"""Errors that are shown to the user as a message, each with the exit status that it stands for."""

from collections.abc import Callable, Iterable


class FarcastError(Exception):
    """Base of every error that Farcast raises on purpose."""

    exit_status = 125


class InputError(FarcastError):
    """The request is wrong or can never be met. Nothing was launched."""

    exit_status = 2


class InfrastructureError(FarcastError):
    """A machine, a link or a disk failed."""


class StoreError(InfrastructureError):
    """The client's own database cannot be used, so no waiting can bring a job further."""


class UnreachableError(InfrastructureError):
    """A node did not answer. That says nothing about the jobs on it."""


class NotYetError(UnreachableError):
    """The node has yet to be provided. `pause` sleeps for at most so many seconds, and less if there is news."""

    def __init__(self, reason: str | None, pause: Callable[[float], None]) -> None:
        super().__init__(reason or "it has not started yet")
        self.reason = reason
        self.pause = pause


class NoCapacityError(UnreachableError):
    """No machine is to be had now, and the job's `retry.wait_for_capacity` lets the caller ask again later."""


class GoneError(UnreachableError):
    """The node is gone for good, with its files."""


def suggest(word: str, known: Iterable[str]) -> str:
    """` Did you mean ...?` for the known word nearest to `word`, or nothing if none is near."""
    import difflib

    by_folded = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_folded, n=1, cutoff=0.65)
    return f" Did you mean `{by_folded[near[0]]}`?" if near else ""


def missing_extra(what: str, extra: str) -> InputError:
    from farcast.installation import command_for_extra

    command = command_for_extra(extra)
    advice = f"Run: {command}" if command else f"In Farcast's checkout, run: pip install '.[{extra}]'"
    return InputError(f"{what} needs the extra `{extra}`. {advice}")


class OutputsLostError(InfrastructureError):
    """Some of a job's outputs can no longer be had. All the others have been delivered."""


class Detached(BaseException):
    """The user has left a job that this process was attached to, or another client has attached. The job goes on."""


class CallError(FarcastError):
    """An executor's call has no result or exception of its own to give, as after a crash."""
