"""Reads a log of any size a little at a time, and searches it."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

from batchctl.app.jobs.logs import LogQuery, TaskLogs
from batchctl.logs.reader import Piece

_BYTES_PER_SEARCH = 32 * 1024 * 1024
_CONTEXT = 160  # the most of a line that is given on either side of a match


@dataclass(frozen=True, slots=True)
class Window:
    piece: Piece
    size: int  # of the whole log
    has_ended: bool  # Nothing follows the piece, and nothing will.


@dataclass(frozen=True, slots=True)
class Search:
    lines: list[Piece]
    resume_at: int | None  # None if the search has reached the end


async def extent(logs: TaskLogs, query: LogQuery) -> tuple[int, int]:
    """Which attempt the query means, and the size of its log."""
    async with aclosing(logs.read(replace(query, last_lines=0))) as pieces:
        attempt, piece = await anext(pieces)
    return attempt, piece.offset


async def window(logs: TaskLogs, query: LogQuery, length: int, patience: float = 0) -> Window:
    """At most `length` bytes from the query's offset, or from that far before the end if it is negative.

    With `patience`, it waits so long for them to be written.
    """
    attempt, size = await extent(logs, query)
    offset = max(size + query.offset, 0) if query.offset < 0 else min(query.offset, size)
    query = replace(query, attempt=attempt, offset=offset, follow=patience > 0)
    with suppress(TimeoutError):
        async with asyncio.timeout(patience or None), aclosing(logs.read(query)) as pieces:
            async for _, piece in pieces:
                if piece.data or piece.dropped:
                    return Window(replace(piece, data=piece.data[:length]), max(size, piece.end), has_ended=False)
        return Window(Piece(offset, b""), size, has_ended=query.follow)
    return Window(Piece(offset, b""), size, has_ended=False)


async def search(logs: TaskLogs, query: LogQuery, text: str, limit: int) -> Search:
    """Finds the lines that hold `text`, in whatever case its ASCII letters are. It stops after a while."""
    wanted, lines = text.encode().lower(), list[Piece]()
    rest = Piece(query.offset, b"")  # the start of a line that goes on in the next piece
    async with aclosing(logs.read(query)) as pieces:
        async for _, piece in pieces:
            if piece.dropped:
                lines += _matches(rest, wanted, limit - len(lines))
            whole = piece if piece.dropped else Piece(rest.offset, rest.data + piece.data)
            cut = whole.data.rfind(b"\n") + 1
            is_long = len(whole.data) - cut > len(wanted) + 2 * _CONTEXT
            lines += _matches(whole if is_long else Piece(whole.offset, whole.data[:cut]), wanted, limit - len(lines))
            cut = len(whole.data) - len(wanted) + 1 if is_long else cut
            rest = Piece(whole.offset + cut, whole.data[cut:])
            if len(lines) >= limit:
                return Search(lines, lines[-1].end)
            if rest.offset - query.offset >= _BYTES_PER_SEARCH:
                return Search(lines, rest.offset)
    return Search(lines + _matches(rest, wanted, limit - len(lines)), None)


def _matches(piece: Piece, wanted: bytes, limit: int) -> list[Piece]:
    data, lines, end = piece.data.lower(), list[Piece](), 0
    while len(lines) < limit and (at := data.find(wanted, end)) >= 0:
        earliest, latest = max(at - _CONTEXT, end), at + len(wanted) + _CONTEXT
        start = max(earliest, data.rfind(b"\n", earliest, at) + 1, data.rfind(b"\r", earliest, at) + 1)
        end = at + len(wanted) + len((data[at + len(wanted) : latest].splitlines() or [b""])[0])
        lines.append(Piece(piece.offset + start, piece.data[start:end]))
    return lines
