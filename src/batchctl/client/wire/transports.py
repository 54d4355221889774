"""The few operations that differ between the blocking client and the asyncio one."""

import asyncio
import sys
import threading
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

import grpc

from batchctl.client.errors import BatchctlError

T = TypeVar("T")
_Options = Sequence[tuple[str, int]]


class Transport(Protocol):
    def open(self, target: str, options: _Options, credentials: grpc.ChannelCredentials | None) -> Any:
        """Returns a channel."""

    async def finish(self, result: Any) -> Any:
        """Completes what a method of a stub or of a channel has returned."""

    def replies(self, call: Any) -> AsyncGenerator[Any, None]:
        """Yields the messages of a streaming call."""

    async def offload(self, work: Callable[[], T]) -> T:
        """Runs a function that blocks. With asyncio it gets a thread."""

    async def sleep(self, seconds: float) -> None: ...

    def queue(self) -> Any:
        """A new queue. Add to it with `put_nowait`, and take from it with `await finish(queue.get())`."""

    def requests(self, messages: AsyncGenerator[Any, None]) -> Any:
        """The messages, as a stub's streaming method takes them."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        """Runs it beside the caller. Returns a function that cancels it, as far as that can be done."""


class AsyncioTransport:
    def open(self, target: str, options: _Options, credentials: grpc.ChannelCredentials | None) -> Any:
        if credentials:
            return grpc.aio.secure_channel(target, credentials, options)
        return grpc.aio.insecure_channel(target, options)

    async def finish(self, result: Any) -> Any:
        with _closing_is_an_error():
            return await result

    async def replies(self, call: Any) -> AsyncGenerator[Any, None]:
        with _closing_is_an_error():
            while (reply := await call.read()) is not grpc.aio.EOF:
                yield reply

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def queue(self) -> Any:
        return asyncio.Queue()

    def requests(self, messages: AsyncGenerator[Any, None]) -> Any:
        return messages

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        return asyncio.create_task(work).cancel


class BlockingTransport:
    """Blocks where AsyncioTransport would suspend, so that `drive` can run a coroutine in one step."""

    def open(self, target: str, options: _Options, credentials: grpc.ChannelCredentials | None) -> Any:
        if credentials:
            return grpc.secure_channel(target, credentials, options)
        return grpc.insecure_channel(target, options)

    async def finish(self, result: Any) -> Any:
        return result

    async def replies(self, call: Any) -> AsyncGenerator[Any, None]:
        for reply in call:
            yield reply

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    def queue(self) -> Any:
        return SimpleQueue()

    def requests(self, messages: AsyncGenerator[Any, None]) -> Any:
        return iterate_blocking(messages)

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        threading.Thread(target=run_blocking, args=[work], daemon=True).start()
        return lambda: None


async def offloaded(transport: Transport, items: Iterator[T]) -> AsyncGenerator[T, None]:
    """Yields the items of an iterator that blocks."""
    while (item := await transport.offload(lambda: next(items, None))) is not None:
        yield item


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that uses a BlockingTransport. It needs no event loop, and does not affect a running one."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, None)  # A loop that runs in this thread would adopt our generators, and close them.
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        sys.set_asyncgen_hooks(*hooks)
    raise AssertionError("a blocking call suspended")


def iterate_blocking(generator: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """`drive` for a generator."""

    async def advance() -> T:  # Asking for an item is what adopts a generator, so that too is done under `drive`.
        return await anext(generator)

    try:
        while True:
            try:
                item = run_blocking(advance())
            except StopAsyncIteration:
                return
            yield item
    finally:
        run_blocking(generator.aclose())


@contextmanager
def _closing_is_an_error() -> Iterator[None]:
    """grpc.aio ends the calls of a closed channel as if their tasks had been cancelled, which nobody would see."""
    try:
        yield
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) is None or task.cancelling():
            raise
        raise BatchctlError("the client was closed during this call.") from None
