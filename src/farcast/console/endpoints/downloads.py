"""Sends a job's bytes so that a browser saves them and never shows them."""

from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from farcast.console.backend import Backend

DESCRIBED: dict[int | str, dict[str, Any]] = {200: {"content": {"application/octet-stream": {}}}}


async def download(backend: Backend, name: str, chunks: Iterator[bytes], size: int | None = None) -> Response:
    """Streams a file. A failure before the first byte gives an error response, and a later one cuts the connection."""

    async def next_chunk() -> bytes | None:
        return await backend.run_slow(lambda: next(chunks, None))

    async def body(chunk: bytes | None) -> AsyncIterator[bytes]:
        while chunk is not None:
            yield chunk
            chunk = await next_chunk()

    headers = {
        "content-disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}",
        "content-security-policy": "sandbox; default-src 'none'",
    } | ({} if size is None else {"content-length": str(size)})
    return StreamingResponse(body(await next_chunk()), headers=headers, media_type="application/octet-stream")
