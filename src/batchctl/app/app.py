"""`App`, which is all that a surface may use, and the function that starts and stops one."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import TYPE_CHECKING

from batchctl.app.access.principals import StreamLimit
from batchctl.app.access.tokens import Tokens
from batchctl.app.admin.nodes import Nodes
from batchctl.app.admin.user_limits import Limits
from batchctl.app.admin.users import Users
from batchctl.app.commits.committed import Committed
from batchctl.app.commits.effects import Effects
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.state_machine import StateMachine
from batchctl.app.commits.watchers import ANY_JOB, BLOBS_ADDED, EXPANDABLE, GPU_JOBS, Watchers
from batchctl.app.config.settings import Settings
from batchctl.app.dashboard.live_views import LiveViews
from batchctl.app.dashboard.summaries import Summaries
from batchctl.app.engine_listener import EngineListener
from batchctl.app.files.blobs import Blobs
from batchctl.app.files.outputs import Outputs
from batchctl.app.files.snapshots import Snapshots
from batchctl.app.files.transfers import Transfers
from batchctl.app.host import engines
from batchctl.app.host.cpu_weights import CpuWeights
from batchctl.app.jobs.artifact_blobs import COLLECTED, ArtifactBlobs
from batchctl.app.jobs.artifacts import Artifacts
from batchctl.app.jobs.exec_groups import ExecGroups
from batchctl.app.jobs.execs import Execs
from batchctl.app.jobs.expansions import Expansions
from batchctl.app.jobs.log_recorder import LogRecorder
from batchctl.app.jobs.logs import TaskLogs
from batchctl.app.jobs.operations import Jobs
from batchctl.app.jobs.tasks import Tasks
from batchctl.app.launching.launches import Launches
from batchctl.app.launching.scratch import user_files_of
from batchctl.app.maintenance.backups import Backups
from batchctl.app.maintenance.duties import Duty, run_forever
from batchctl.app.maintenance.retention import Retention
from batchctl.app.maintenance.sweeper import SWEEP_REQUESTED, Sweeper
from batchctl.app.monitoring import server_log
from batchctl.app.monitoring.sampling import Sampling
from batchctl.app.monitoring.usage_reports import UsageReports
from batchctl.app.notifications.notifiers import Notifiers
from batchctl.app.results.queries import Results
from batchctl.app.submitting.submissions import Submissions
from batchctl.app.workloads.executors import CLIENTS, Executors
from batchctl.app.workloads.pipelines import Pipelines
from batchctl.app.workloads.pools import Pools
from batchctl.app.workloads.replicas import Replicas
from batchctl.app.workloads.schedules import Schedules
from batchctl.app.workloads.services import Services
from batchctl.core.decision import Decision
from batchctl.core.principal import Principal
from batchctl.data.blob_store import BlobStore
from batchctl.data.log_store import LogStore
from batchctl.home import Home
from batchctl.runner import cgroup
from batchctl.store import schema
from batchctl.store.store import Store, StoreError

if TYPE_CHECKING:
    from batchctl.app.monitoring.metrics import Metrics


class App:
    """Has one part for each kind of thing that callers act on. Servicers and pages call the methods of those parts.

    Each `_add_…` method builds a group of parts on the groups before it, with their duties.
    """

    def __init__(self, home: Home, settings: Settings, store: Store, address: str) -> None:
        self.settings = settings
        self.store = store
        self.stopping = asyncio.Event()
        self.duties: list[Duty] = []
        self._add_commit_loop(home, address)
        self._add_files(home)
        self._add_jobs(home)
        self._add_declared_objects(home)
        self._add_users(home)
        self._add_monitoring()

    def before_commit(self, decision: Decision) -> None:
        self._sweeper.set_aside_stale_files(decision)
        self._log_recorder.before_commit(decision)
        self.notifiers.queue_notices(decision)

    def after_commit(self, decision: Decision, seconds: float) -> None:
        self._artifact_blobs.after_commit(decision)
        self._log_recorder.after_commit(decision)
        self.notifiers.wake_senders()
        self.executors.on_commit(decision, seconds)
        self.live_views.count_commit()
        if self._cpu_weights:
            self._cpu_weights.on_commit(decision, seconds)
        if self.metrics:
            self.metrics.on_commit(decision, seconds)
        if self.settings.log_level == "debug":
            server_log.note_jobs(decision, seconds)

    def after_decision(self) -> None:
        self._sampling.after_decision()
        self._expansions.after_decision()

    async def open(self, *, dispatch: bool) -> None:
        await self._engine.open(self._listener)
        self.commits.start(dispatch=dispatch)
        await self.users.open()
        self.notifiers.open()

    async def close(self) -> None:
        self.notifiers.close()
        await self.commits.close()
        await self._engine.close()

    async def stop(self, kill: bool, by: Principal) -> None:
        async def end_tasks_and_stop() -> None:
            try:
                if kill:
                    await self.jobs.cancel_running(by)
                    await asyncio.gather(self.pools.end_all_workers(), self.services.stop_all_replicas())
            finally:
                self.stopping.set()

        # A server that no longer starts tasks must stop, even if its caller does not wait.
        await asyncio.shield(end_tasks_and_stop())

    def _add_commit_loop(self, home: Home, address: str) -> None:
        settings = self.settings
        self.watchers = Watchers()
        self._committed = Committed(self.store.reader)
        self._engine = engines.engine_for(home, settings)
        self._launches = Launches(home, address, settings, self._engine, self._committed)
        self._machine = StateMachine(
            settings,
            self.store.reader,
            self._committed,
            self._engine,
            self._check_submission_limits,
        )
        effects = Effects(self._engine, self._launches, self._machine)
        self.commits = CommitLoop(self._machine, effects, self, self.store, self._committed, self.watchers)
        subtree = cgroup.delegated()
        self._cpu_weights = CpuWeights(subtree, self.commits) if subtree else None

    def _check_submission_limits(self, unfinished: int, new: int) -> None:
        self.submissions.check_submission_limits(unfinished, new)

    def _add_files(self, home: Home) -> None:
        """Logs, blobs, outputs and artifacts, and what backs them up and removes them."""
        settings, store, commits, committed = self.settings, self.store, self.commits, self._committed
        watchers, engine = self.watchers, self._engine
        self.log_store = logs = LogStore(home.logs, store.retention.place_of_log)
        self.logs = TaskLogs(logs, committed, store, watchers, engine)
        self.blobs = blobs = Blobs(BlobStore(home.blobs), store, settings, commits, watchers)
        self.outputs = Outputs(blobs, store, committed, commits, watchers)
        self.backups = Backups(home, store.restorer.home_id(), logs, blobs, settings.min_free_disk)
        self._artifact_blobs = artifact_blobs = ArtifactBlobs(blobs, logs, store, self.backups, watchers)
        self.artifacts = Artifacts(logs, artifact_blobs, committed, store)
        self._snapshots = snapshots = Snapshots(home, settings, blobs, store.reader)
        self._sweeper = sweeper = Sweeper(home, store, logs, blobs, commits, watchers, engine)
        transfers = Transfers(home, store, blobs, self.outputs, snapshots, committed, commits, self._launches, watchers)
        self._log_recorder = LogRecorder(logs, commits, watchers, settings.min_free_disk)
        self._listener = EngineListener(self._machine, commits, watchers, self._log_recorder, transfers)

        self.duties += [
            Duty("the sweep of deleted jobs", sweeper.sweep_and_shrink, SWEEP_REQUESTED),
            Duty("the removal of unused blobs", blobs.collector.collect, BLOBS_ADDED, min_interval=1.0),
            Duty("the move of artifacts into blobs", artifact_blobs.move_all, COLLECTED),
        ]
        if settings.retention:
            retention = Retention(settings, store, logs, commits, sweeper)
            self.duties.append(Duty("retention", retention.prune, ANY_JOB, min_interval=1.0))

    def _add_jobs(self, home: Home) -> None:
        settings, store, commits, committed = self.settings, self.store, self.commits, self._committed
        self.submissions = Submissions(home, settings, store, self._snapshots, committed, commits, self._launches)
        self.jobs = Jobs(store, committed, commits, self.watchers, self.submissions, self._sweeper)
        self.tasks = Tasks(committed, store, self.log_store)
        self.results = Results(committed, store)
        self.execs = Execs(commits, committed, self.watchers, self._engine, self.stopping)
        self.exec_groups = ExecGroups(commits, committed, store.exec_groups)
        self.notifiers = Notifiers(settings, store, self.log_store, commits, self.watchers)
        self._expansions = expansions = Expansions(commits, committed, self.watchers, settings)

        self.submissions.checks.append(self.notifiers.check_named)
        self.duties.append(Duty("the listing of inputs", expansions.start_due, EXPANDABLE))

    def _add_declared_objects(self, home: Home) -> None:
        store, submissions, commits, committed = self.store, self.submissions, self.commits, self._committed
        replicas = Replicas(commits, store.reader, self.watchers, self.log_store, self._engine, self._sweeper)
        self.pipelines = Pipelines(submissions, self.jobs, commits, committed)
        self.pools = Pools(submissions, commits, committed, replicas)
        self.services = Services(submissions, commits, committed, replicas)
        self.schedules = Schedules(home, submissions, commits, committed, store.reader, self._sweeper)
        self.executors = Executors(submissions, replicas, self.blobs, store, commits, committed, self.watchers)

        self.duties.append(Duty("the removal of abandoned executors", self.executors.delete_abandoned, CLIENTS))

    def _add_users(self, home: Home) -> None:
        settings, store, commits = self.settings, self.store, self.commits
        self.tokens = Tokens(commits, store.tokens, home, settings.runs_as_submitter)
        self.users = Users(settings, self.tokens, self.notifiers, store.tokens, commits, self._committed)
        self.limits = Limits(commits)
        self.streams = StreamLimit(settings.max_streams)

    def _add_monitoring(self) -> None:
        store, commits, committed = self.store, self.commits, self._committed
        self._sampling = sampling = Sampling(commits, self._engine, self.watchers)
        self.nodes = Nodes(commits, sampling)
        self.usage_reports = UsageReports(store, committed, commits, sampling)
        self.summaries = Summaries(committed, store, self.log_store)
        self.live_views = LiveViews(commits)
        self.metrics = _metrics_of(commits) if self.settings.metrics else None

        self.duties.append(Duty("the sampling of GPUs", sampling.watch_gpus, GPU_JOBS))


@asynccontextmanager
async def running_app(home: Home, settings: Settings, *, dispatch: bool, address: str = "") -> AsyncIterator[App]:
    """Takes over where the home's last server left off. Without `dispatch`, it starts no task."""
    with closing(Store(home.database)) as store:
        try:
            app = App(home, settings, store, address)
        except StoreError as error:
            raise schema.damaged(home.database, error.orig) from error
        engines.check_handover(home, settings, len(app.commits.state.attempts_on_nodes()))
        if settings.runs_as_submitter:
            user_files_of(home, settings).top()  # Its error should stop the start, and not the first job.
        await app.open(dispatch=dispatch)
        background = [asyncio.create_task(run_forever(duty, app.watchers)) for duty in app.duties]
        try:
            yield app
        finally:
            for task in background:
                task.cancel()
            await app.close()
            # A query goes on in its thread when its caller is cancelled, and closing its connection would crash.
            await asyncio.get_running_loop().shutdown_default_executor()


def _metrics_of(commits: CommitLoop) -> "Metrics":
    from batchctl.app.monitoring.metrics import Metrics  # Slow to load, and most servers do without.

    return Metrics(commits)
