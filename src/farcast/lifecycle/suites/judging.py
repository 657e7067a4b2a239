"""Whether a test has passed, and if not, whose fault that is."""

import os
from typing import Any

import msgspec
from msgspec.structs import replace

from farcast.lifecycle.suites.cases import RESULTS, Case, artifact_path
from farcast.model.groups import is_number
from farcast.model.reports import TestResult, Verdict
from farcast.model.status import JobStatus
from farcast.runner.shared.files import read_file


def judge(case: Case, result: TestResult, status: JobStatus, folder: str, *, ran: bool) -> TestResult:
    """`folder` has the job's outputs. `ran`: its last attempt got as far as the script."""
    results, problem = _results(folder)
    paths = {name: os.path.join(folder, artifact_path(name, path)) for name, path in case.entry.artifacts.items()}
    verdict, reason = _verdict(case, status, results, ran=ran)
    if verdict == "passed" and problem:
        verdict, reason = "failed", problem
    elif verdict == "passed" and (missing := [name for name, path in paths.items() if not os.path.exists(path)]):
        reason = f"it left no artifact {', '.join(missing)}"
    return replace(
        result,
        verdict=verdict,
        reason=reason,
        exit_code=status.exit_code,
        started=status.started,
        seconds=status.ended - status.started if status.started and status.ended else None,
        results=results,
        artifacts={name: path for name, path in paths.items() if os.path.exists(path)},
    )


def _verdict(case: Case, status: JobStatus, results: dict[str, Any], *, ran: bool) -> tuple[Verdict, str | None]:
    entry = case.entry
    if status.state == "cancelled":
        return "cancelled", status.reason
    if status.state == "timed_out" and ran and not entry.long_running:
        return "timed_out", status.reason
    if status.state == "failed" and ran and status.exit_code is not None:
        return "failed", status.reason
    if not (status.state == "succeeded" or (status.state == "timed_out" and ran)):
        return "infrastructure", status.reason
    if entry.heartbeat_timeout:
        key = entry.heartbeat_key or "last_update"
        if not is_number(results.get(key)):
            return "failed", f"its results have no time in `{key}`"
        if (age := (status.ended or 0) - results[key]) > entry.heartbeat_timeout:
            return "failed", f"its results were {age:.0f}s old at its end, and may be {entry.heartbeat_timeout:g}s"
    return "passed", None


def _results(folder: str) -> tuple[dict[str, Any], str | None]:
    import json

    try:
        if not (text := (read_file(os.path.join(folder, RESULTS)) or b"").strip()):
            return {}, None
        # Python writes NaN, which is no JSON and which a report could not hold.
        found = msgspec.json.decode(msgspec.json.encode(json.loads(text)))
    except (OSError, ValueError, RecursionError) as error:
        return {}, f"its results are not JSON: {error}"
    return (found if isinstance(found, dict) else {"results": found}), None
