"""The output of one task, from its scratch directory to the publisher's answer. `runner.outputs` does the work."""

from collections.abc import Iterable

from batchctl.runner.attempt_log import AttemptLog
from batchctl.runner.context import Context
from batchctl.runner.event_loop import Callback
from batchctl.runner.outputs.staging import Action
from batchctl.runner.protocol import FailureKind
from batchctl.runner.results import ResultBuilder
from batchctl.runner.slots import Work

# What happens to the output after each kind of failure. After any other, the task has failed by itself, and its output
# is deleted.
_ACTION_AFTER: dict[FailureKind, Action] = {
    "output": "keep",
    "result": "keep_partial",
    "lost": "keep_partial",
    "timeout": "keep_partial",
    "stalled": "keep_partial",
    "memory_limit": "keep_partial",
    "container_gone": "keep_partial",
}
# Tasks that failed in one of these ways are grouped by their message, so it must not name each task's own directory.
_GROUPED_BY_MESSAGE = ("timeout", "stalled", "memory_limit", "result")


class TaskOutput:
    def __init__(self, context: Context, work: Work, result: ResultBuilder, log: AttemptLog) -> None:
        self.staging = context.publishers.staging_for(work.launch, work.assignment)
        self._context = context
        self._slot = work.assignment["slot"]
        self._result = result
        self._log = log

    def settle(self, on_done: Callback, *, may_reuse_directory: bool = True, writers: Iterable[int] = ()) -> None:
        """Has the output published, kept or deleted, as the task's result demands. A failure goes into that result.

        `writers` are the processes of a pool's worker, which may still have the output open.
        """
        action, slots = self._choose_action(), self._context.slots
        # Only prefetched tasks are short enough to gain by a reused scratch directory.
        next_id = next(iter(slots.waiting_ids(self._slot)), "")
        is_reused = action == "publish" and may_reuse_directory and next_id.partition(".")[0] == self.staging.job_id
        request = self.staging.request(action, writers, is_reused)
        within = slots.report_delay(self._slot) if is_reused else 0

        def on_answer(message: str) -> None:
            self._context.reactor.call(self._on_answer, action, message, on_done)

        self._context.publishers.send(self.staging, request, on_answer, within)

    def _choose_action(self) -> Action:
        if failure := self._result.ended["failure"]:
            return _ACTION_AFTER.get(failure["kind"], "discard")
        return "keep_partial" if self._result.ended["stopped"] else "publish"

    def _on_answer(self, action: Action, message: str, on_done: Callback) -> None:
        """`message` says why the output was not published, or where it is kept."""
        failure = self._result.ended["failure"]
        if message and action == "publish":
            self._result.fail("output", message, code=0)
        elif message and failure and failure["kind"] not in _GROUPED_BY_MESSAGE:
            failure["message"] += f". {message}"
        elif message:
            self._log.add_notice(f"the task did not finish. {message}")
        on_done()
