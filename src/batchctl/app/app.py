"""Builds the parts of a server and connects them. Servicers and pages use `App`, and nothing behind it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import TYPE_CHECKING

from batchctl.app.access.tokens import Tokens
from batchctl.app.admin.nodes import Nodes
from batchctl.app.admin.user_limits import Limits
from batchctl.app.admin.users import Users
from batchctl.app.cancellation import uninterrupted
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
from batchctl.app.jobs.events import Events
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
from batchctl.app.principals import StreamLimit
from batchctl.app.results.queries import Results
from batchctl.app.submitting.admission import Admission, SubmissionLimits
from batchctl.app.submitting.request_ids import RequestIds
from batchctl.app.submitting.retries import Retries
from batchctl.app.submitting.singletons import Singletons
from batchctl.app.submitting.submissions import Submissions
from batchctl.app.submitting.two_step import TwoStepJobs
from batchctl.app.workloads.executors import CLIENTS, Executors
from batchctl.app.workloads.pipelines import Pipelines
from batchctl.app.workloads.pools import Pools
from batchctl.app.workloads.replicas import Replicas
from batchctl.app.workloads.schedules import Schedules
from batchctl.app.workloads.services import Services
from batchctl.core.model.decision import Decision
from batchctl.core.model.principal import Principal
from batchctl.data.blob_store import BlobStore
from batchctl.data.log_store import LogStore
from batchctl.home import Home
from batchctl.runner.processes import cgroup
from batchctl.store import schema
from batchctl.store.job_cache import JobCache
from batchctl.store.store import Store, StoreError

if TYPE_CHECKING:
    from batchctl.app.monitoring.metrics import Metrics


class App:
    """Has one part for each kind of thing that callers act on, such as `submissions`, `jobs`, `logs` and `pools`."""

    def __init__(self, home: Home, settings: Settings, store: Store, address: str) -> None:
        """Builds each part from the parts above it. Nothing runs until `open`."""
        self.settings = settings
        self.store = store
        self.stopping = asyncio.Event()

        # The commit loop, through which every change goes.
        self.watchers = watchers = Watchers()
        self._engine = engine = engines.engine_for(home, settings)
        job_cache = JobCache(store.reader)
        launches = Launches(home, address, settings, engine, job_cache)
        submission_limits = SubmissionLimits(home, settings)
        machine = StateMachine(settings, store.reader, job_cache, engine, submission_limits.check)
        self.commits = commits = CommitLoop(
            machine, Effects(engine, launches, machine), self, store, job_cache, watchers
        )

        # Logs, blobs, outputs and artifacts.
        self.log_store = log_store = LogStore(home.logs, store.retention.place_of_log)
        self._log_recorder = LogRecorder(log_store, commits, watchers, settings.min_free_disk)
        self.logs = TaskLogs(log_store, job_cache, store, watchers, engine)
        self.blobs = blobs = Blobs(BlobStore(home.blobs), store, settings, commits, watchers)
        self.outputs = Outputs(blobs, store, job_cache, commits, watchers)
        self.backups = Backups(home, store.restorer.home_id(), log_store, blobs, settings.min_free_disk)
        self._artifact_blobs = ArtifactBlobs(blobs, log_store, store, self.backups, watchers)
        self.artifacts = Artifacts(log_store, self._artifact_blobs, job_cache, store)
        self._sweeper = sweeper = Sweeper(home, store, log_store, blobs, commits, watchers, engine)
        self._retention = Retention(settings, store, log_store, commits, sweeper)
        snapshots = Snapshots(home, settings, blobs, store.reader)
        transfers = Transfers(home, store, blobs, self.outputs, snapshots, job_cache, commits, launches, watchers)
        self._listener = EngineListener(machine, commits, watchers, self._log_recorder, transfers)

        # Users, and what they may do.
        self.tokens = Tokens(commits, store.tokens, home, settings.runs_as_submitter)
        self.notifiers = Notifiers(settings, store, log_store, self.tokens, commits, watchers)
        self.users = Users(settings, self.tokens, self.notifiers, store.tokens, commits, job_cache)
        self.limits = Limits(commits)
        self.streams = StreamLimit(settings.max_streams)

        # New jobs.
        self.admission = Admission(home, settings, submission_limits, self.notifiers, engine)
        request_ids = RequestIds(job_cache, store.reader)
        singletons = Singletons(settings, commits, store.reader)
        self.submissions = submissions = Submissions(self.admission, request_ids, singletons, snapshots, commits)
        self.retries = Retries(submissions, commits, job_cache, store.reader)
        self.two_step_jobs = TwoStepJobs(submissions, snapshots, settings, commits, job_cache)
        self._expansions = Expansions(commits, job_cache, watchers, settings)

        # Jobs that exist.
        self.jobs = Jobs(store, job_cache, commits, watchers, sweeper)
        self.tasks = Tasks(job_cache, store, log_store)
        self.events = Events(store.events, commits, job_cache, watchers)
        self.results = Results(job_cache, store)
        self.execs = Execs(commits, job_cache, watchers, engine, self.stopping)
        self.exec_groups = ExecGroups(commits, job_cache, store.exec_groups)

        # The kinds of work that consist of jobs.
        replicas = Replicas(commits, store.reader, watchers, log_store, engine, sweeper)
        self.pipelines = Pipelines(submissions, self.retries, self.jobs, commits, job_cache)
        self.pools = Pools(submissions, commits, job_cache, replicas)
        self.services = Services(submissions, commits, job_cache, replicas)
        self.schedules = Schedules(home, submissions, commits, job_cache, store.reader, sweeper, self.tokens)
        self.executors = Executors(submissions, replicas, blobs, store, commits, job_cache, watchers)

        # Nodes and monitoring.
        self._sampling = Sampling(commits, engine, watchers)
        self.nodes = Nodes(commits, self._sampling)
        self.usage_reports = UsageReports(store, job_cache, commits, self._sampling)
        self.summaries = Summaries(job_cache, store, log_store)
        self.live_views = LiveViews(commits)
        self.metrics = _load_metrics(commits) if settings.metrics else None
        subtree = cgroup.delegated()
        self._cpu_weights = CpuWeights(subtree, commits) if subtree else None

    def duties(self) -> list[Duty]:
        """All of the server's background work, each with the topic that wakes it."""
        duties = [
            Duty("the sweep of deleted jobs", self._sweeper.sweep_and_shrink, SWEEP_REQUESTED),
            Duty("the removal of unused blobs", self.blobs.collector.collect, BLOBS_ADDED, min_interval=1.0),
            Duty("the move of artifacts into blobs", self._artifact_blobs.move_all, COLLECTED),
            Duty("the listing of inputs", self._expansions.start_due, EXPANDABLE),
            Duty("the removal of abandoned executors", self.executors.delete_abandoned, CLIENTS),
            Duty("the sampling of GPUs", self._sampling.watch_gpus, GPU_JOBS),
        ]
        if self.settings.retention:
            duties.append(Duty("retention", self._retention.prune, ANY_JOB, min_interval=1.0))
        return duties

    def before_commit(self, decision: Decision) -> None:
        """The commit loop calls this and the next two methods. Here, parts may add to what is about to be stored."""
        self._sweeper.set_aside_stale_files(decision)
        self._log_recorder.before_commit(decision)
        self.notifiers.queue_notices(decision)

    def after_commit(self, decision: Decision, seconds: float) -> None:
        self._artifact_blobs.after_commit(decision)
        self._log_recorder.after_commit(decision)
        self.notifiers.wake_senders()
        self.executors.after_commit(decision)
        self.live_views.count_commit()
        if self._cpu_weights:
            self._cpu_weights.after_commit(decision)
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
        """Asks the server to shut down. With `kill`, it first ends every running task, worker and replica."""

        async def end_tasks_and_stop() -> None:
            try:
                if kill:
                    await self.jobs.cancel_running(by)
                    await asyncio.gather(self.pools.end_all_workers(), self.services.stop_all_replicas())
            finally:
                self.stopping.set()

        # A server that no longer starts tasks must stop, even if its caller does not wait.
        await uninterrupted(end_tasks_and_stop())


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
            user_files_of(home, settings).top()  # Create it now, so that an error stops the start and not a job.
        await app.open(dispatch=dispatch)
        background = [asyncio.create_task(run_forever(duty, app.watchers)) for duty in app.duties()]
        try:
            yield app
        finally:
            for task in background:
                task.cancel()
            await app.close()
            # A query goes on in its thread when its caller is cancelled, and closing its connection would crash.
            await asyncio.get_running_loop().shutdown_default_executor()


def _load_metrics(commits: CommitLoop) -> "Metrics":
    from batchctl.app.monitoring.metrics import Metrics  # Slow to load, and most servers do without.

    return Metrics(commits)
