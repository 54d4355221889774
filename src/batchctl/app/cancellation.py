"""Work that must not stop half-way when its caller hangs up, which cancels the caller's task.

- With `uninterrupted`, the caller leaves at once, and the work goes on by itself.
- With `Uncancellable`, the caller stays until the work is done, and so keeps its locks until then.
- With `wait_and_postpone_cancellation`, the caller even goes on with its next steps.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from typing import TypeVar

_Result = TypeVar("_Result")


async def uninterrupted(work: Awaitable[_Result]) -> _Result:
    """If the caller is cancelled, the work's error is dropped. `asyncio.shield` would log it in newer Pythons."""
    future = asyncio.ensure_future(work)
    if not future.done():
        future.add_done_callback(lambda _: future.cancelled() or future.exception())
        await asyncio.wait([future])
    return future.result()


class Uncancellable(asyncio.Future[_Result]):
    """A task that is cancelled while it waits for this future stops only once the future is done."""

    def cancel(self, msg: object = None) -> bool:
        return False


async def wait_and_postpone_cancellation(task: asyncio.Task[object], until: AsyncExitStack) -> None:
    """Waits until the task is done. A cancellation that comes meanwhile is raised when `until` closes."""

    def cancel() -> None:
        raise asyncio.CancelledError

    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            until.callback(cancel)
