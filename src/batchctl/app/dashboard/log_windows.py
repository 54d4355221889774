"""Reads a log of any size in small windows, forwards or backwards, and searches it.

A progress bar can be gigabytes that show as one line. A window that lies within one is widened to all of the bar, and
holds only its first and last states. The functions that take a `Log` block, so call them off the event loop.
"""

import asyncio
import re
import time
from bisect import bisect_left
from contextlib import aclosing, suppress
from itertools import accumulate, islice

from msgspec import Struct
from msgspec.structs import replace

from batchctl.app.jobs.logs import LogQuery, TaskLogs
from batchctl.data import terminal
from batchctl.data.log_store import Log

_WINDOW_BYTES = 64 * 1024
_LONGEST_SKIP = 256 * 1024 * 1024  # in one call, so that no request holds a thread for long
_SEARCH_SECONDS = 0.3
_OVERLAP = 8 * 1024  # of the windows in which a long line is searched. It fits the longest text, with colours
_CONTEXT = 160  # the most characters on either side of a match
_REDRAW = re.compile(rb"\r(?=[^\r\n])|\x1b\[[01]?G")
_REDRAW_BY_BACKSPACES = re.compile(rb"\x08(?:[\x08 ]*\x08)?")


class Window(Struct, frozen=True):
    """It stands for the bytes from `start` to `end`. `data` leaves out a gap, and the middle of a progress bar."""

    start: int
    end: int
    data: bytes = b""
    dropped: int = 0  # the size of that gap


class Match(Struct, frozen=True):
    offset: int
    text: str


class Search(Struct, frozen=True):
    matches: list[Match]
    resume_at: int  # At the end of the log, this is the start of the last line, which may still change.
    is_at_end: bool


def window_after(log: Log, start: int) -> Window:
    piece = first = log.read(start, _WINDOW_BYTES)
    if piece.dropped or not _is_all_bar(piece.data):
        return Window(start, piece.end, piece.data, piece.dropped)
    while piece.end - start < _LONGEST_SKIP:
        following = log.read(piece.end, _WINDOW_BYTES)
        if following.dropped or not _is_all_bar(following.data):
            break
        piece = following
    return Window(start, piece.end, _ends_of_bar(first.data, piece.data))


def window_before(log: Log, end: int) -> Window:
    """It starts with a line, unless that line is longer than a window."""
    window = _bytes_before(log, end)
    if not _is_all_bar(window.data.rstrip(b"\n")):
        cut = _partial_line(window.data) if len(window.data) == _WINDOW_BYTES and window.start else 0
        return replace(window, start=window.start + cut, data=window.data[cut:])
    start, first = window.start, window.data
    while end - start < _LONGEST_SKIP and (earlier := _bytes_before(log, start)).data:
        if not _is_all_bar(earlier.data):
            line = earlier.data.rpartition(b"\n")[2]
            if len(line) < _WINDOW_BYTES:
                start, first = start - len(line), line + first
            break
        start, first = earlier.start, earlier.data
    return Window(start, end, _ends_of_bar(first, window.data))


async def is_complete(logs: TaskLogs, query: LogQuery, timeout: float) -> bool:
    """Waits for output past the query's offset. Returns whether there is none, and the attempt has ended."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout), aclosing(logs.read(replace(query, follow=True))) as pieces:
            async for _, piece in pieces:
                if piece.data or piece.dropped:
                    return False
            return True
    return False


def search(log: Log, offset: int, size: int, text: str, limit: int) -> Search:
    """Finds the lines that hold `text` as they are shown, in any case. It stops early after `limit` or a while."""
    wanted, matches, deadline = text.casefold(), list[Match](), time.monotonic() + _SEARCH_SECONDS
    while True:
        window = window_after(log, offset)
        data, is_at_end = window.data, window.end >= size or window.end == offset
        start, whole_lines = window.end - len(data), data.rfind(b"\n") + 1
        if is_at_end:
            matches += _matches(data, start, wanted)
            offset = start + whole_lines
        elif window.end - window.start < _WINDOW_BYTES or len(data) <= _OVERLAP:  # A gap follows.
            matches += _matches(data, start, wanted)
            offset = window.end
        elif whole_lines:
            matches += _matches(data[:whole_lines], start, wanted)
            offset = start + whole_lines
        else:
            # A match that starts in the overlap is left to the next window. A bar counts only in its last state.
            offset = window.end - _OVERLAP
            if not _is_all_bar(data) and wanted not in terminal.text_of(data[-_OVERLAP:]).casefold():
                matches += _matches(data, start, wanted)
        if len(matches) > limit:
            return Search(matches[:limit], matches[limit].offset, is_at_end=False)
        if is_at_end or time.monotonic() > deadline:
            return Search(matches, offset, is_at_end)


def _matches(data: bytes, start: int, wanted: str) -> list[Match]:
    if wanted not in (text := terminal.text_of(data)).casefold():
        return []
    offsets = accumulate((len(line) + 1 for line in data.split(b"\n")), initial=start)
    lines = zip(offsets, text.split("\n"), strict=False)
    return [_match_in(line, offset, wanted) for offset, line in lines if wanted in line.casefold()]


def _match_in(line: str, offset: int, wanted: str) -> Match:
    # Folding can lengthen a text, as "ß" becomes "ss".
    at = bisect_left(range(len(line)), line.casefold().find(wanted), key=lambda n: len(line[:n].casefold()))
    first = max(at - _CONTEXT, 0)
    # The viewer opens at the offset, so in a line that fills many screens it must be near the match.
    skipped = len(line[:first].replace("\ufffd", "?").encode()) if len(line) > _OVERLAP else 0
    return Match(offset + skipped, line[first : at + len(wanted) + _CONTEXT])


def _bytes_before(log: Log, end: int) -> Window:
    """As many as fit a window without crossing a gap, or the gap itself if `end` is in or just after one."""
    while True:
        gap_start, gap_end = max((gap for gap in log.gaps() if gap[0] < end), default=(0, 0))
        if gap_end >= end:
            return Window(gap_start, end, dropped=end - gap_start)
        start = max(gap_end, end - _WINDOW_BYTES)
        if not (piece := log.read(start, end - start)).dropped:  # Or else the gap has grown meanwhile.
            return Window(start, end, piece.data)


def _is_all_bar(data: bytes) -> bool:
    return len(data) >= _WINDOW_BYTES // 2 and b"\n" not in data and _after_second_redraw(data) is not None


def _ends_of_bar(first: bytes, last: bytes) -> bytes:
    """Joins a bar's first window to its last at the start of a state, so that a label before the bar is kept."""
    return first[: _after_second_redraw(first)] + last[_after_second_redraw(last) :]


def _after_second_redraw(data: bytes) -> int | None:
    """A window may start inside the first redraw. A few backspaces do not make a long line a bar."""
    pattern = _REDRAW_BY_BACKSPACES if data.count(b"\b") * 8 > len(data) else _REDRAW
    return next((match.end() for match in islice(pattern.finditer(data), 1, 2)), None)


def _partial_line(data: bytes) -> int:
    """How many bytes at the start belong to an earlier line or, if all is one line, to an earlier character."""
    return data.find(b"\n", 0, -1) + 1 or next((at for at, byte in enumerate(data[:4]) if byte >> 6 != 0b10), 0)
