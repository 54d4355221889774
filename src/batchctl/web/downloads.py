"""Sends what a task or a worker wrote, as a file that a browser saves and never shows or runs."""

from collections.abc import AsyncIterator
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse


async def of(pieces: AsyncIterator[bytes], name: str, size: int | None = None) -> Response:
    first = await anext(pieces, b"")  # A refusal must come while there can still be a status.

    async def contents() -> AsyncIterator[bytes]:
        yield first
        async for piece in pieces:
            yield piece

    headers = {"content-disposition": f"attachment; filename*=UTF-8''{quote(name, safe='', errors='replace')}"}
    if size is not None:
        headers["content-length"] = str(size)
    return StreamingResponse(contents(), media_type="application/octet-stream", headers=headers)
