"""Reading, searching, streaming and downloading logs."""

import functools
from collections.abc import AsyncIterator
from typing import Annotated

import anyio
from fastapi import Header, Query
from starlette.responses import Response, StreamingResponse

from farcast.console.backend import Shared
from farcast.console.endpoints.downloads import DESCRIBED, download
from farcast.console.endpoints.routing import Api
from farcast.console.problems import Problem, as_json
from farcast.model.errors import FarcastError, InputError
from farcast.model.history import Excerpt, Matches

api = Api("Logs")

_BUSY, _QUIET, _AWAY = 0.4, 1.5, 5
"""Seconds between polls of a log that grows, of one that does not, and of one whose node is unreachable."""
_STREAMED_AT_ONCE = 2**17

Node = Annotated[int, Query(description="The rank.")]
Attempt = Annotated[int | None, Query(description="By default the latest. Attempts on the same nodes share a log.")]
OnlyTrial = Annotated[int | None, Query(description="In a sweep's job: leave out what other trials printed.")]
Cursor = Annotated[str | None, Query(description="The `start` or `end` of an excerpt, or the `cursor` of a match.")]


@api.route("GET", "/jobs/{job}/log", waits=True)
def read_log(
    backend: Shared,
    job: str,
    node: Node = 0,
    attempt: Attempt = None,
    before: Cursor = None,
    after: Cursor = None,
    trial: Annotated[int | None, Query(description="In a sweep's job: read from where this trial began.")] = None,
    size: Annotated[int, Query(ge=16, le=2**20, description="Bytes.")] = 2**14,
    only_trial: OnlyTrial = None,
) -> Excerpt:
    """The end of a node's log, or a stretch before or after a cursor. The log starts at `0-0`."""
    if [before, after, trial].count(None) < 2:
        raise InputError("give only one of `before`, `after` and `trial`.")
    log = backend.job(job).log(node, attempt, trial=only_trial)
    after = after if trial is None else log.require_trial(trial)
    return log.before(before, size) if after is None else log.after(after, size)


@api.route("GET", "/jobs/{job}/log/search", waits=True)
def search_log(
    backend: Shared,
    job: str,
    q: str,
    node: Node = 0,
    attempt: Attempt = None,
    after: Cursor = None,
    only_trial: OnlyTrial = None,
) -> Matches:
    """The lines that contain `q`. While the answer has a `next`, pass that as `after` for more."""
    return backend.job(job).log(node, attempt, trial=only_trial).search(q, after)


@api.router.get(
    "/jobs/{job}/log/stream",
    operation_id="stream_log",
    response_class=Response,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def stream_log(
    backend: Shared,
    job: str,
    node: Node = 0,
    attempt: Attempt = None,
    after: Cursor = None,
    last_event_id: Annotated[str | None, Header()] = None,
    only_trial: OnlyTrial = None,
) -> Response:
    """Server-sent events, each an excerpt, from the cursor or the start until the log has ended."""
    log = await backend.run_slow(lambda: backend.job(job).log(node, attempt, trial=only_trial))

    async def read(cursor: str | None) -> Excerpt:
        return await backend.run_slow(functools.partial(log.after, cursor, _STREAMED_AT_ONCE), log.host)

    async def events(excerpt: Excerpt) -> AsyncIterator[bytes]:
        pause, told = _BUSY, None
        while not backend.stopping.is_set():
            if excerpt.text or told != (excerpt.problem, excerpt.ended):
                told = excerpt.problem, excerpt.ended
                yield b"id: %s\ndata: %s\n\n" % (excerpt.end.encode(), as_json(excerpt))
            else:
                yield b":\n\n"  # It keeps proxies from closing the stream.
            if not excerpt.more:
                if excerpt.ended:
                    return
                pause = _BUSY if excerpt.text else min(_QUIET, pause * 1.5)
                await anyio.sleep(_AWAY if excerpt.problem else pause)
            try:
                excerpt = await read(excerpt.end)
            except FarcastError as error:
                yield b"event: problem\ndata: %s\n\n" % as_json(Problem(str(error)))
                return

    first = await read(last_event_id or after)
    return StreamingResponse(events(first), media_type="text/event-stream", headers={"x-accel-buffering": "no"})


@api.router.get("/jobs/{job}/log/download", operation_id="download_log", response_class=Response, responses=DESCRIBED)
async def download_log(
    backend: Shared, job: str, node: Node = 0, attempt: Attempt = None, only_trial: OnlyTrial = None
) -> Response:
    """A node's whole log, byte for byte."""
    handle = await backend.run_slow(lambda: backend.job(job))
    log = await backend.run_slow(lambda: handle.log(node, attempt, trial=only_trial))
    return await download(backend, f"{handle.id}-attempt-{log.attempt}-node-{node}.log", log.chunks())
