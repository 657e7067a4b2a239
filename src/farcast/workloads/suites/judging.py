"""Whether a test has passed, and if not, whose fault that is."""

import os
from typing import Any

import msgspec
from msgspec.structs import replace

from farcast.model.groups import is_number
from farcast.model.record import JobRecord
from farcast.model.reports import TestResult, Verdict
from farcast.model.suite import SuiteEntry
from farcast.runner.shared.files import read_file
from farcast.workloads.suites.cases import RESULTS, artifact_path


def judge(entry: SuiteEntry, result: TestResult, job: JobRecord, folder: str) -> TestResult:
    """Returns the result with its verdict. `folder` has the job's outputs."""
    results, problem = _results(folder)
    paths = {name: os.path.join(folder, artifact_path(name, path)) for name, path in entry.artifacts.items()}
    verdict, reason = _verdict(entry, job, results)
    if verdict == "passed" and problem:
        verdict, reason = "failed", problem
    elif verdict == "passed" and (missing := [name for name, path in paths.items() if not os.path.exists(path)]):
        reason = f"it left no artifact {', '.join(missing)}"
    return replace(
        result,
        verdict=verdict,
        reason=reason,
        exit_code=job.exit_code,
        started=job.started,
        seconds=job.ended - job.started if job.started and job.ended else None,
        results=results,
        artifacts={name: path for name, path in paths.items() if os.path.exists(path)},
    )


def _verdict(entry: SuiteEntry, job: JobRecord, results: dict[str, Any]) -> tuple[Verdict, str | None]:
    if job.state == "cancelled":
        return "cancelled", job.reason
    if job.state == "timed_out" and job.ran and not entry.long_running:
        return "timed_out", job.reason
    if job.state == "failed" and job.ran and job.exit_code is not None:
        return "failed", job.reason
    if not (job.state == "succeeded" or (job.state == "timed_out" and job.ran)):
        return "infrastructure", job.reason
    if entry.heartbeat_timeout:
        key = entry.heartbeat_key or "last_update"
        if not is_number(results.get(key)):
            return "failed", f"its results have no time in `{key}`"
        if (age := (job.ended or 0) - results[key]) > entry.heartbeat_timeout:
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
