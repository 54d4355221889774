"""Finds out what became of attempts after a restart of the server, or after a runner's death.

A runner is *examined* when it has said hello, or when it is dead and its journal has been read. An attempt that no
examined runner has is reported as unstarted, unless a reboot or a missing journal leaves doubt. Then it is lost.
"""

import logging
from collections.abc import Collection

from batchctl.core.model.records import AttemptId, FailureKind
from batchctl.core.model.reports import Adopted
from batchctl.engines.engine import Listener
from batchctl.engines.local import recovery
from batchctl.engines.local.recovery import NO_JOURNAL, Recovered
from batchctl.engines.local.runner_handle import RunnerHandle
from batchctl.engines.local.tracking import TrackedAttempts
from batchctl.engines.messages import report_from
from batchctl.runner import protocol

logger = logging.getLogger(__name__)


class Reconciler:
    def __init__(self, listener: Listener, attempts: TrackedAttempts, earlier: Collection[RunnerHandle]) -> None:
        """`earlier` are the runners that earlier servers left, alive or dead."""
        self._listener = listener
        self._attempts = attempts
        self._unexamined = set(earlier)
        self._missing: set[AttemptId] = set()  # The store has them on this node, and we have not found them yet.
        # By OS user, the dead runners that may have started attempts of which their journals say nothing.
        self._doubts: dict[str | None, list[Recovered]] = {}
        if not earlier:
            self._doubts[None] = [Recovered([], NO_JOURNAL)]

    @property
    def is_examining(self) -> bool:
        return bool(self._unexamined)

    def find(self, attempt_ids: Collection[AttemptId]) -> None:
        """Reports each attempt as adopted, ended or unstarted, once the runners that could have it are examined."""
        self._missing = set(attempt_ids)
        self._attempts.report_all_again()
        self._resolve_missing()

    def on_hello(self, runner: RunnerHandle, hello: protocol.Hello) -> None:
        for id_text in hello["attempts"]:
            attempt_id = AttemptId.parse(id_text)
            if attempt_id not in self._attempts and self._attempts.may_report(runner, id_text):
                self._attempts.add(attempt_id, runner)
        self._replay(runner, hello["reports"])
        self._unexamined.discard(runner)
        self._resolve_missing()

    async def on_death(self, runner: RunnerHandle, was_alive: bool) -> None:
        """Ends what the runner has left running, and reports on all its attempts."""
        self._unexamined.add(runner)
        try:
            left = await recovery.examine(runner, was_alive)
        except Exception:  # Its attempts must end all the same, or they would hold their slots for ever.
            logger.exception("cannot examine the dead runner %s", runner.directory.name)
            left = Recovered([], "lost: its runner died, and what it left cannot be read. See server.log")
        self._replay(runner, left.reports)
        for attempt_id in self._attempts.unended_in(runner):  # The journal has nothing of these.
            self._missing.discard(attempt_id)
            has_begun = self._attempts.has_reports(attempt_id)
            self._report_missing(attempt_id, left.lost_reason or (NO_JOURNAL if has_begun else None))
        if left.lost_reason:
            self._doubts.setdefault(runner.os_user, []).append(left)
        self._unexamined.discard(runner)
        self._resolve_missing()

    def _replay(self, runner: RunnerHandle, messages: list[protocol.Progress]) -> None:
        for message in messages:
            if self._attempts.may_report(runner, message["id"]):
                self._attempts.report(runner, report_from(message))
            elif message["type"] == "ended":  # An earlier server may have stored it, and ended the job.
                runner.send(protocol.Acknowledge(type="acknowledge", ids=[message["id"]]))

    def _resolve_missing(self) -> None:
        for attempt_id in sorted(self._missing):
            if attempt_id in self._attempts:
                self._missing.remove(attempt_id)
                if not self._attempts.has_ended(attempt_id):
                    self._listener.on_report(Adopted(attempt_id))
        # A runner of our own OS user could have any attempt. One of another user holds up only that user's.
        awaited_users = {runner.os_user for runner in self._unexamined}
        if None in awaited_users:
            return
        for attempt_id in sorted(self._missing):
            os_user = self._listener.os_user_of(attempt_id.job_id)
            if os_user not in awaited_users:
                self._missing.discard(attempt_id)
                self._report_missing(attempt_id, self._why_lost(attempt_id, os_user))
        self._doubts = {os_user: doubts for os_user, doubts in self._doubts.items() if os_user in awaited_users}

    def _why_lost(self, attempt_id: AttemptId, os_user: str | None) -> str | None:
        """For an attempt that no runner has. None if it surely has not started."""
        for left in self._doubts.get(None, []) + self._doubts.get(os_user, []):
            if reason := left.why_lost(str(attempt_id), self._listener.is_prefetched(attempt_id)):
                return reason
        return None

    def _report_missing(self, attempt_id: AttemptId, lost_reason: str | None) -> None:
        if lost_reason:
            self._attempts.report_failure(attempt_id, FailureKind.LOST, lost_reason)
        else:
            self._attempts.report_unstarted(attempt_id)
