"""Reads the requests of a call, and limits how much of the server's memory and time one caller can take.

gRPC's flow control keeps a message at its sender until the server reads it. So only a few calls of one caller may read
at a time, and what a call keeps in memory afterwards counts against the setting `max_upload_size`.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Self

import grpc
from google.protobuf.message import DecodeError, Message

from batchctl import units
from batchctl.api.statuses import Context
from batchctl.app.config.settings import Settings
from batchctl.errors import Exhausted, Invalid
from batchctl.spec import limits

SMALL_MESSAGE = 64 * 1024
_READS_AT_ONCE = 16
# Large messages are converted in threads. More of those at once would not be quicker, and would keep the GIL from the
# event loop, which answers everybody else.
_LARGE_MESSAGES_AT_ONCE = 2
# After this many seconds a read no longer counts as one of `_READS_AT_ONCE`, so that slow senders cannot block the
# other calls of their user.
_SLOW_READ = 0.5


class CallerQuota:
    """What all the calls of one caller use together."""

    def __init__(self) -> None:
        self.calls = 0
        self.memory = 0
        self.reads = asyncio.Semaphore(_READS_AT_ONCE)
        self.large_messages = asyncio.Semaphore(_LARGE_MESSAGES_AT_ONCE)
        self._read_deadlines: dict[RequestReader, float] = {}  # the earliest first
        self._timer: asyncio.TimerHandle | None = None

    def begin_read(self, reader: "RequestReader") -> None:
        self._read_deadlines[reader] = time.monotonic() + _SLOW_READ
        if not self._timer and self.reads.locked():  # Until then, a slow sender makes nobody wait.
            self._release_slow_reads()

    def end_read(self, reader: "RequestReader") -> None:
        self._read_deadlines.pop(reader, None)
        if self._timer and not self._read_deadlines:
            self._timer.cancel()
            self._timer = None

    def _release_slow_reads(self) -> None:
        self._timer = None
        for reader, deadline in list(self._read_deadlines.items()):
            if (left := deadline - time.monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(left, self._release_slow_reads)
                return
            del self._read_deadlines[reader]
            reader.release_semaphores()


class RequestReader:
    """Reads for one call. The call counts against its caller's quota for as long as the `with` block lasts."""

    def __init__(
        self,
        context: Context,
        request_type: type[Message],
        quota: CallerQuota,
        settings: Settings,
        *,
        is_throttled: bool = True,
    ) -> None:
        """A reader that is not throttled neither waits for the caller's other reads nor makes them wait."""
        self._context = context
        self._request_type = request_type
        self._quota = quota
        self._settings = settings
        self._is_throttled = is_throttled
        self._acquired: list[asyncio.Semaphore] = []
        self._memory = 0

    def __enter__(self) -> Self:
        if self._quota.calls >= limits.CALLS_PER_CALLER:
            raise Exhausted(f"you have {self._quota.calls:,} calls under way, the limit. Wait for some to end.")
        self._quota.calls += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.release_semaphores()
        self._quota.memory -= self._memory
        self._memory = 0
        self._quota.calls -= 1

    async def read_message(self) -> Message:
        """The request of a method that takes only one."""
        message = await self._read(counts_memory=True)
        if message is None:
            raise Invalid("request", "is missing. Send one message.")
        return message

    async def read_stream(self) -> AsyncIterator[Message]:
        """Yields each request. A method that keeps any of them in memory must call `count_memory`."""
        while (message := await self._read(counts_memory=False)) is not None:
            yield message

    def count_memory(self, size: int) -> None:
        """Records how many bytes the call now keeps in all. Raises Exhausted."""
        self._quota.memory += size - self._memory
        self._memory = size
        limit = self._settings.max_upload_size
        if size and self._quota.memory > limit:
            raise Exhausted(
                f"your requests under way take more than {units.size(limit)} in the server, the limit. Send fewer at a "
                "time, or split the job. The server's setting max_upload_size raises the limit.",
                setting="max_upload_size",
            )

    def release_semaphores(self) -> None:
        while self._acquired:
            self._acquired.pop().release()

    async def _read(self, *, counts_memory: bool) -> Message | None:
        self.release_semaphores()
        await self._acquire(self._quota.reads)
        self._quota.begin_read(self)
        try:
            data = await self._context.read()
        finally:
            self._quota.end_read(self)
        if data is grpc.aio.EOF:
            return None
        limit = self._settings.max_request_size
        if len(data) > limit:
            raise Exhausted(
                f"the request has {len(data):,} bytes, and the limit is {units.size(limit)}. Put long data in a file, "
                "or send inputs with CreateLargeJob. The server's setting max_request_size raises the limit.",
                setting="max_request_size",
            )
        if len(data) <= SMALL_MESSAGE:
            self.release_semaphores()
        else:  # A large message keeps both semaphores until the next read, or the end of the call.
            if counts_memory:
                self.count_memory(len(data))
            await self._acquire(self._quota.large_messages)
        try:
            return self._request_type.FromString(data)
        except DecodeError:
            raise Invalid("request", f"is no valid {self._request_type.DESCRIPTOR.full_name} message.") from None

    async def _acquire(self, semaphore: asyncio.Semaphore) -> None:
        if self._is_throttled:
            await semaphore.acquire()
            self._acquired.append(semaphore)
