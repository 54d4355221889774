"""Takes what the engine reports or asks, and hands it to the part of the server that deals with it."""

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.state_machine import StateMachine
from batchctl.app.commits.watchers import NODES, Watchers
from batchctl.app.files.transfers import Transfers
from batchctl.app.jobs.log_recorder import LogRecorder
from batchctl.core.model.cluster import Cluster, Demand
from batchctl.core.model.records import AttemptId
from batchctl.core.model.reports import Adopted, Printed, Report
from batchctl.core.scheduler.blocked_jobs import demand
from batchctl.engines.gateway import Answerer


class EngineListener:
    """The server's side of `engines.engine.Listener`."""

    def __init__(
        self,
        machine: StateMachine,
        commits: CommitLoop,
        watchers: Watchers,
        log_recorder: LogRecorder,
        transfers: Transfers,
    ) -> None:
        self.answer_transfer: Answerer = transfers.answer
        self._machine = machine
        self._commits = commits
        self._watchers = watchers
        self._log_recorder = log_recorder

    def on_report(self, report: Report) -> None:
        if isinstance(report, Printed):
            self._log_recorder.on_printed(report)
            return
        self._machine.apply_report(report)  # This wakes the commit loop.
        if isinstance(report, Adopted):
            self.on_log_grew(report.attempt_id)  # Log followers may have asked before the engine found the attempt.

    def on_log_grew(self, attempt_id: AttemptId) -> None:
        self._watchers.wake_task(attempt_id)

    def on_cluster(self, cluster: Cluster) -> None:
        self._machine.apply_cluster(cluster)
        self._watchers.wake([NODES])

    def demand(self) -> list[Demand]:
        if self._machine.is_stale or not self._commits.is_dispatching:
            return []
        return demand(self._machine.state)

    def os_user_of(self, job_id: int) -> str | None:
        job = self._machine.state.live_job(job_id)
        return job.os_user if job else None

    def is_prefetched(self, attempt_id: AttemptId) -> bool:
        attempt = self._machine.state.attempt_on_node(attempt_id)
        return attempt is not None and attempt.is_prefetched and attempt.started_at is None
