"""Drives `core`: holds its `State`, applies requests and reports to it, and asks it for the next `Decision`.

A bug that one request, attempt or job runs into fails only that one. The bug may have left the state half changed, so
the state is then loaded from the store again, and the other requests that were not yet committed are applied again.
Reports need no such list, because the engine can repeat them.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from batchctl.app.cancellation import Uncancellable
from batchctl.app.config.settings import Settings
from batchctl.core import cycle
from batchctl.core.inputs import nodes
from batchctl.core.inputs.attempts import on_report
from batchctl.core.model.cluster import Cluster
from batchctl.core.model.decision import Decision, Lookups, Stop
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import Attempt, AttemptId, Failure, FailureKind, Job
from batchctl.core.model.reports import Ended, Report, Unstarted
from batchctl.core.model.transitions import TaskState
from batchctl.core.scheduler.dispatch import SchedulingError
from batchctl.core.state.state import State
from batchctl.engines.engine import Engine
from batchctl.errors import UserError
from batchctl.spec.limits import MOST_TASKS
from batchctl.spec.spec import Submission
from batchctl.store.job_cache import JobCache
from batchctl.store.reader import Reader

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")

# A timer runs on the monotonic clock, which misses a suspend or a clock step. It is then at most this late.
_LONGEST_SLEEP = 60.0
_BECAUSE_OF_A_BUG = "because of an error in the server, which its log shows"
NOT_LAUNCHED = Failure(FailureKind.COULD_NOT_START, f"could not be started {_BECAUSE_OF_A_BUG}")
_NOT_RECORDED = Failure(FailureKind.LOST, f"lost: its outcome could not be recorded {_BECAUSE_OF_A_BUG}")


class Request(Generic[_Result]):
    """A change to the state, whose caller waits for `reply`."""

    result: _Result  # what `change` returned

    def __init__(self, change: Callable[[State, float], _Result], by: Principal | None) -> None:
        self.change = change
        self.user = by.user if by else ""  # empty for the server itself
        self.reply: Uncancellable[_Result] = Uncancellable()

    def answer(self) -> None:
        self.reply.set_result(self.result)

    def fail(self, error: Exception) -> None:
        if not self.reply.done():
            self.reply.set_exception(error)


class StateMachine:
    def __init__(
        self,
        settings: Settings,
        reader: Reader,
        job_cache: JobCache,
        engine: Engine,
        check_submission_limits: Callable[[int, int], None],
    ) -> None:
        self._settings = settings
        self._reader = reader
        self._job_cache = job_cache
        self._engine = engine
        self._lookups = Lookups(self._read_submission, self._read_attempts, check_submission_limits)
        self._last_decision = Decision()  # Its commit may still be under way.
        self._timer: asyncio.TimerHandle | None = None
        self._failed_reports: Counter[AttemptId] = Counter()  # how often each attempt's reports have run into a bug

        self.state = self._load()
        self.is_stale = False  # The state cannot be trusted until it is reloaded.
        self.requests: list[Request[Any]] = []  # applied since the last decision
        self.is_due = asyncio.Event()  # An input or a deadline has come since the last decision.

    def apply_request(self, request: Request[Any]) -> None:
        try:
            if not self.is_stale:  # Otherwise `reload` applies it.
                self.state.by = request.user
                request.result = request.change(self.state, time.time())
        except UserError as refusal:  # `core` refuses before it changes anything.
            request.fail(refusal)
        except Exception as error:
            logger.exception("internal error; the request fails", extra={"user": request.user or None})
            request.fail(error)
            self.distrust_state()
        else:
            self.requests.append(request)
            self.is_due.set()
        finally:
            self.state.by = ""

    def apply_report(self, report: Report) -> None:
        if self.is_stale:
            return  # `reload` has the engine report it again.
        try:
            if self._failed_reports and report.attempt_id in self._failed_reports:
                self._fail_attempt(report)
            else:
                on_report(self.state, report, time.time())
        except Exception:
            logger.exception("internal error; the attempt fails", extra={"attempt": str(report.attempt_id)})
            self._failed_reports[report.attempt_id] += 1
            self.distrust_state()
        self.is_due.set()

    def apply_cluster(self, cluster: Cluster) -> None:
        nodes.on_cluster(self.state, cluster)
        self.is_due.set()

    def decide(self, *, may_start: bool) -> Decision:
        """Runs the timers, the controllers and the scheduler. Returns all that has changed since the last decision."""
        failed_jobs: list[int] = []  # The scheduler has run into a bug with each of these.
        while True:
            while self.is_stale:
                self.reload()
            now = time.time()
            try:
                self._fail_jobs(failed_jobs, now)
                self._last_decision = cycle.decide(self.state, now, may_start=may_start)
                break
            except SchedulingError as error:
                if error.job_id in failed_jobs:
                    raise
                logger.exception("internal error; the job fails", extra={"job_id": error.job_id})
                failed_jobs.append(error.job_id)
                self.distrust_state()
        self.is_due.clear()
        self._set_timer(now)
        return self._last_decision

    def take_requests(self) -> list[Request[Any]]:
        requests, self.requests = self.requests, []
        return requests

    def find(self, job_id: int) -> Job | None:
        """The job as it was last decided, whether or not that is committed yet."""
        if live := self.state.live.get(job_id):
            return None if live.job.is_internal else live.job
        for decision in (self.state.decision, self._last_decision):
            if job_id in decision.deleted:
                return None
            if job_id in decision.jobs:
                return decision.jobs[job_id]
        return self._job_cache.find([job_id]).get(job_id)

    def _set_timer(self, now: float) -> None:
        if self._timer:
            self._timer.cancel()
        if (deadline := cycle.next_deadline(self.state, now)) is not None:
            self._timer = asyncio.get_running_loop().call_later(min(deadline - now, _LONGEST_SLEEP), self.is_due.set)

    # Loading the state, at the start and after an error.

    def reconcile(self) -> None:
        """Has the engine report again on every attempt that the state has on a node."""
        self._engine.reconcile(self.state.attempts_on_nodes())
        self.is_due.set()

    def reload(self) -> None:
        """Goes back to the last commit, and applies the requests that have come since."""
        self._last_decision = Decision()
        self.state = self._load()
        self.is_stale = False
        self.reconcile()
        for request in self.take_requests():
            self.apply_request(request)

    def _load(self) -> State:
        return State(
            self._engine.cluster,
            self._reader.live_records(),
            reservation_timeout=self._settings.reservation_timeout,
            half_life=self._settings.fair_share_half_life,
            default_timeout=self._settings.default_timeout,
            needs_os_users=self._settings.runs_as_submitter,
            lookups=self._lookups,
        )

    def _read_submission(self, job_id: int) -> Submission:
        return self._last_decision.submissions.get(job_id) or self._job_cache.submission(job_id)

    def _read_attempts(self, job_id: int, task_index: int | None) -> list[Attempt]:
        if task_index is None:
            stored = self._reader.latest_attempts(job_id, 0, list(TaskState), MOST_TASKS)
        else:
            stored = self._reader.task_attempts(job_id, task_index)
        return stored + self._last_decision.attempts_of(job_id, task_index)

    # Containing a bug.

    def distrust_state(self) -> None:
        """No input is applied from now until `reload`."""
        self.is_stale = True
        self.is_due.set()

    def forget_failed_reports(self, acknowledged: Iterable[AttemptId]) -> None:
        if self._failed_reports:
            for attempt_id in acknowledged:
                del self._failed_reports[attempt_id]

    def _fail_attempt(self, report: Report) -> None:
        """Stops and fails an attempt whose earlier report ran into a bug. A second bug drops its reports."""
        if self._failed_reports[report.attempt_id] > 1:
            return
        if isinstance(report, Ended | Unstarted):
            on_report(self.state, Ended(report.attempt_id, time.time(), failure=_NOT_RECORDED), time.time())
        else:
            self.state.decision.orders.append(Stop(report.attempt_id))

    def _fail_jobs(self, job_ids: list[int], now: float) -> None:
        for job_id in job_ids:
            if live := self.state.live.get(job_id):
                cycle.fail_to_start(self.state, live, NOT_LAUNCHED, now)
