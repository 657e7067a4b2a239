"""Makes and reads outcomes, which say how an attempt ended and why."""

from __future__ import annotations

import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Any

    from farcast.runner.protocol.events import Ended
    from farcast.runner.protocol.spec import Outcome, RetrySpec


def outcome(cause: str, message: str = "", node: int | None = None, exit_code: int | None = None) -> Outcome:
    return {"cause": cause, "exit_code": exit_code, "message": message, "node": node}


def reported_ending(result: Outcome) -> Ended:
    """The last event of a folder, as a scheduler reports it when no runner is left to write one."""
    return {
        "event": "ended",
        "cause": result["cause"],
        "exit_code": result["exit_code"],
        "message": result["message"],
        "node": result["node"],
        "files": 0,
        "bytes": 0,
    }


def last_attempt(events: Iterable[Mapping[str, Any]]) -> int:
    """The highest attempt that any of these events names."""
    return max((event.get("attempt", 1) for event in events), default=1)


def exit_status(ending: Outcome) -> int:
    """The exit status with which a process that stands for the job tells its scheduler how the job ended."""
    return 0 if ending["cause"] == "succeeded" else ending["exit_code"] or 1


def is_retried(retry: RetrySpec, result: Outcome, attempt: int) -> bool:
    is_wanted = result["cause"] in retry["when"] or (result["exit_code"] or None) in retry["exit_codes"]
    return is_wanted and attempt < retry["attempts"]


def of_script(phase: str, status: int, rank: int, *, memory_ran_out: bool) -> Outcome:
    """The outcome of a failed script.

    `status` is negative for a signal, which a shell reports as 128 plus its number.
    """
    code = status if status >= 0 else 128 - status
    if memory_ran_out and code == 128 + signal.SIGKILL:
        return outcome("out_of_memory", f"{phase} ran out of memory and was killed by the kernel", rank, code)
    name = _signal_name(code - 128)
    if status < 0:
        message = f"{phase} was killed by {name or f'signal {-status}'}"
    else:
        message = f"{phase} exited with status {code}" + (f" ({name})" if name else "")
    if memory_ran_out:
        return outcome("failure", message + ", after the kernel killed a process for running out of memory", rank, code)
    return outcome("failure", message, rank, code)


def _signal_name(number: int) -> str | None:
    try:
        return signal.Signals(number).name
    except ValueError:
        return None
