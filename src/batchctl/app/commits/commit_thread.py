"""The one thread that writes the store. An executor would double the cost of handing a commit over and back."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from batchctl.app.cancellation import Uncancellable
from batchctl.core.model.decision import Decision
from batchctl.store.writer import Writer

_Result = TypeVar("_Result")


class CommitThread:
    """Runs blocking writes one at a time, in order, and gives each one's result to a future on the event loop."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._queue: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        self._unfinished = 0  # Only the event loop reads or changes it.
        self._thread = threading.Thread(target=self._work, name="commit", daemon=True)
        self._thread.start()

    def commit(self, decision: Decision) -> "asyncio.Future[None]":
        """The future is done when the decision is on disk."""
        # While the thread is idle, the event loop runs a small decision's statements itself, and leaves only the sync.
        # That is quicker, since the thread would have to wait for the GIL after each statement.
        if not self._unfinished:
            self._writer.stage(decision)
        return self.run(partial(self._writer.commit, decision))

    def run(self, work: Callable[[], _Result]) -> "asyncio.Future[_Result]":
        """Work that is queued cannot be taken back, so the future cannot be cancelled."""
        done: Uncancellable[_Result] = Uncancellable(loop=self._loop)
        self._unfinished += 1
        self._queue.put((work, done))
        return done

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _work(self) -> None:
        while item := self._queue.get():
            work, done = item
            try:
                result = work()
            except Exception as error:
                self._loop.call_soon_threadsafe(self._finish, done, None, error)
            else:
                self._loop.call_soon_threadsafe(self._finish, done, result, None)

    def _finish(self, done: "asyncio.Future[Any]", result: object, error: Exception | None) -> None:
        self._unfinished -= 1
        if error is None:
            done.set_result(result)
        else:
            done.set_exception(error)
