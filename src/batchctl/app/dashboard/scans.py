"""Caches the scans that pages ask for again and again, so that no number of viewers can slow the tasks.

One scan runs at a time, and all viewers share its result. A scan is repeated only if something has changed, and only
after a cooldown of many times its CPU time. A viewer who would wait long gets the previous result instead.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from msgspec import Struct

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")
_TimedScan = Callable[[], Awaitable[tuple[object, float]]]  # It also returns the CPU time that it took.
_COOLDOWN_PER_CPU_SECOND = 19
_LONGEST_COOLDOWN = 60.0
_LONGEST_WAIT = 0.3
_MOST_ENTRIES = 64


class ScanResult(Struct, Generic[_Value], frozen=True):
    value: _Value | None  # None until the first scan has finished
    is_current: bool  # If not, ask again soon.


class _Entry(Struct):
    value: Any = None
    version: object = None
    cooldown_until: float = 0.0
    scan: asyncio.Task[None] | None = None
    error: Exception | None = None  # Kept for the next caller, as the last may not have waited.


class ScanCache:
    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._lock = asyncio.Lock()

    async def get(self, key: Hashable, version: object, scan: Callable[[], _Value]) -> ScanResult[_Value]:
        """`scan` runs in a thread. `version` is anything but None that differs whenever its result would."""
        return await self._get(key, version, lambda: asyncio.to_thread(_timed, scan))

    async def get_each(
        self, key: Hashable, version: object, read: Callable[[_Item], _Value], items: Sequence[_Item]
    ) -> ScanResult[dict[_Item, _Value]]:
        """For state that only the event loop may read. It yields to other work after each item."""

        async def scan() -> tuple[object, float]:
            found = {}
            total_cpu_time = 0.0
            for item in items:
                found[item], cpu_time = _timed(partial(read, item))
                total_cpu_time += cpu_time
                await asyncio.sleep(0)
            return found, total_cpu_time

        return await self._get(key, version, scan)

    async def _get(self, key: Hashable, version: object, scan: _TimedScan) -> ScanResult[Any]:
        entry = self._entry_for(key)
        if entry.version != version:
            if entry.scan is None and entry.error is None and time.monotonic() >= entry.cooldown_until:
                entry.scan = asyncio.create_task(self._refresh(entry, version, scan))
            if entry.scan:
                await asyncio.wait([entry.scan], timeout=_LONGEST_WAIT)
        if error := entry.error:
            entry.error = None
            raise error
        return ScanResult(entry.value, entry.version == version)

    def _entry_for(self, key: Hashable) -> _Entry:
        """Finds or adds the entry. If the cache is full, it evicts the one that was least recently used."""
        entry = self._entries.setdefault(key, _Entry())
        self._entries.move_to_end(key)
        if len(self._entries) > _MOST_ENTRIES:
            _, evicted = self._entries.popitem(last=False)
            if evicted.scan:
                evicted.scan.cancel()
        return entry

    async def _refresh(self, entry: _Entry, version: object, scan: _TimedScan) -> None:
        async with self._lock:
            try:
                entry.value, cpu_time = await scan()
            except Exception as error:
                entry.error = error
            else:
                entry.version = version
                entry.cooldown_until = time.monotonic() + min(cpu_time * _COOLDOWN_PER_CPU_SECOND, _LONGEST_COOLDOWN)
            entry.scan = None


def _timed(scan: Callable[[], object]) -> tuple[object, float]:
    start = time.thread_time()
    return scan(), time.thread_time() - start
