"""`App`, which is all that a surface may use, and the function that puts one together and takes it apart again."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from batchctl.app import engines
from batchctl.app.accounts import Accounts
from batchctl.app.blobs import BLOBS_ADDED, Blobs
from batchctl.app.commits.committed import Committed
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import ANY_JOB, EXPANDABLE, GPU_JOBS, Watchers
from batchctl.app.config.settings import Settings
from batchctl.app.cpu_weights import CpuWeights
from batchctl.app.dashboard.live_views import LiveViews
from batchctl.app.dashboard.summaries import Summaries
from batchctl.app.executors import CLIENTS, Executors
from batchctl.app.jobs.artifact_blobs import COLLECTED, ArtifactBlobs
from batchctl.app.jobs.artifacts import Artifacts
from batchctl.app.jobs.exec_groups import ExecGroups
from batchctl.app.jobs.execs import Execs
from batchctl.app.jobs.expansions import Expansions
from batchctl.app.jobs.jobs import Jobs
from batchctl.app.jobs.log_recorder import LogRecorder
from batchctl.app.jobs.logs import TaskLogs
from batchctl.app.jobs.outputs import Outputs
from batchctl.app.jobs.pipelines import Pipelines
from batchctl.app.jobs.snapshots import Snapshots
from batchctl.app.jobs.submissions import Submissions
from batchctl.app.jobs.tasks import Tasks
from batchctl.app.jobs.transfers import Transfers
from batchctl.app.launching.launches import Launches
from batchctl.app.launching.scratch import user_files_of
from batchctl.app.limits import Limits
from batchctl.app.maintenance import duties
from batchctl.app.maintenance.backups import Backups
from batchctl.app.maintenance.retention import Retention
from batchctl.app.maintenance.sweeper import SWEEP_REQUESTED, Sweeper
from batchctl.app.monitoring import server_log
from batchctl.app.monitoring.sampling import Sampling
from batchctl.app.nodes import Nodes
from batchctl.app.notices.notifiers import Notifiers
from batchctl.app.pools import Pools
from batchctl.app.principals import StreamLimit
from batchctl.app.replicas import Replicas
from batchctl.app.results.results import Results
from batchctl.app.schedules import Schedules
from batchctl.app.services import Services
from batchctl.app.tokens import Tokens
from batchctl.app.users import Users
from batchctl.core.principal import Principal
from batchctl.core.state import State
from batchctl.data.blob_store import BlobStore
from batchctl.data.log_store import LogStore
from batchctl.home import Home
from batchctl.runner import cgroup
from batchctl.store import schema
from batchctl.store.store import Store, StoreError

if TYPE_CHECKING:
    from batchctl.app.monitoring.metrics import Metrics


@dataclass(frozen=True)
class App:
    # What callers act on, one part for each kind of thing. Servicers and pages call their methods.
    jobs: Jobs
    tasks: Tasks
    results: Results
    logs: TaskLogs
    execs: Execs
    exec_groups: ExecGroups
    artifacts: Artifacts
    blobs: Blobs
    outputs: Outputs
    pipelines: Pipelines
    pools: Pools
    executors: Executors
    schedules: Schedules
    services: Services
    nodes: Nodes
    accounts: Accounts
    limits: Limits
    notifiers: Notifiers
    tokens: Tokens
    users: Users
    backups: Backups

    # The dashboard's statistics, from the store and from memory.
    summaries: Summaries
    live_views: LiveViews

    # What the parts above are built on. `compat` uses these too.
    settings: Settings
    store: Store
    log_store: LogStore
    commits: CommitLoop
    watchers: Watchers
    submissions: Submissions
    streams: StreamLimit
    metrics: "Metrics | None"
    stopping: asyncio.Event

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


@asynccontextmanager
async def running_app(home: Home, settings: Settings, *, dispatch: bool, address: str = "") -> AsyncIterator[App]:
    """Takes over where the home's last server left off. Without `dispatch`, it starts no task."""
    with closing(Store(home.database)) as store:
        try:
            app, all_duties = _assemble(home, settings, store, address)
        except StoreError as error:
            raise schema.damaged(home.database, error.orig) from error
        engines.check_handover(home, settings, len(app.commits.state.attempts_on_nodes()))
        app.commits.is_dispatching = dispatch
        if settings.runs_as_submitter:
            user_files_of(home, settings).top()  # Its error should stop the start, and not the first job.
        await app.commits.open()
        await app.users.open()
        app.notifiers.open()
        background = [asyncio.create_task(duties.run_forever(duty, app.watchers)) for duty in all_duties]
        try:
            yield app
        finally:
            for task in background:
                task.cancel()
            app.notifiers.close()
            await app.commits.close()
            # A query goes on in its thread when its caller is cancelled, and closing its connection would crash.
            await asyncio.get_running_loop().shutdown_default_executor()


def _assemble(home: Home, settings: Settings, store: Store, address: str) -> tuple[App, list[duties.Duty]]:
    logs = LogStore(home.logs, store.retention.place_of_log)
    committed, watchers = Committed(store.reader), Watchers()
    engine = engines.engine_for(home, settings)
    launches = Launches(home, address, settings, engine, committed)
    new_state = partial(
        State,
        reservation_timeout=settings.reservation_timeout,
        half_life=settings.fair_share_half_life,
        default_timeout=settings.default_timeout,
        needs_os_users=settings.runs_as_submitter,
    )
    commits = CommitLoop(store, engine, committed, watchers, launches, new_state)
    blobs = Blobs(BlobStore(home.blobs), store, settings, commits, watchers)
    snapshots = Snapshots(home, settings, blobs, store.reader)
    outputs = Outputs(blobs, store, committed, commits, watchers)
    transfers = Transfers(home, store, blobs, outputs, snapshots, committed, commits, launches, watchers)
    commits.answer_transfer = transfers.answer
    backups = Backups(home, store.restorer.home_id(), logs, blobs, settings.min_free_disk)
    artifact_blobs = ArtifactBlobs(blobs, logs, store, backups, watchers)
    commits.observers.append(artifact_blobs.on_commit)
    sweeper = Sweeper(home, store, logs, blobs, commits, watchers, engine)
    recorder = LogRecorder(logs, commits, settings.min_free_disk)
    commits.on_printed = recorder.on_printed
    commits.preparers += [sweeper.set_aside_stale_files, recorder.before_commit]
    commits.observers.append(recorder.after_commit)
    if subtree := cgroup.delegated():
        commits.observers.append(CpuWeights(subtree, commits).on_commit)
    submissions = Submissions(home, settings, store, snapshots, committed, commits, launches)
    notifiers = Notifiers(settings, store, logs, commits, watchers)
    submissions.checks.append(notifiers.check_named)
    commits.intake.check_room = submissions.check_room
    expansions = Expansions(commits, committed, watchers, settings)
    jobs = Jobs(store, committed, commits, watchers, submissions, sweeper)
    replicas = Replicas(commits, store.reader, watchers, logs, engine)
    pools = Pools(submissions, commits, committed, sweeper, replicas)
    executors = Executors(submissions, pools, blobs, store, commits, committed, watchers)
    commits.observers.append(executors.on_commit)
    sampling = Sampling(commits, engine)
    tokens = Tokens(commits, store.tokens, home, settings.runs_as_submitter)
    stopping = asyncio.Event()
    app = App(
        execs=Execs(commits, committed, watchers, engine, stopping),
        exec_groups=ExecGroups(commits, committed, store.exec_groups),
        stopping=stopping,
        jobs=jobs,
        tasks=Tasks(committed, store, logs),
        results=Results(committed, store),
        logs=TaskLogs(logs, committed, store, watchers, engine),
        artifacts=Artifacts(logs, artifact_blobs, committed, store),
        blobs=blobs,
        outputs=outputs,
        pipelines=Pipelines(submissions, jobs, commits, committed),
        pools=pools,
        executors=executors,
        services=Services(submissions, commits, committed, sweeper, replicas),
        schedules=Schedules(home, submissions, commits, committed, store.reader, sweeper),
        nodes=Nodes(commits, sampling),
        accounts=Accounts(store, committed, commits, sampling),
        limits=Limits(commits),
        notifiers=notifiers,
        tokens=tokens,
        users=Users(settings, tokens, notifiers, store.tokens, commits, committed),
        backups=backups,
        summaries=Summaries(committed, store, logs),
        live_views=LiveViews(commits),
        settings=settings,
        store=store,
        log_store=logs,
        commits=commits,
        watchers=watchers,
        submissions=submissions,
        streams=StreamLimit(settings.max_streams),
        metrics=_observe(commits, settings),
    )
    all_duties = [
        duties.Duty("the sweep of deleted jobs", sweeper.sweep_and_shrink, SWEEP_REQUESTED),
        duties.Duty("the listing of inputs", expansions.start_due, EXPANDABLE),
        duties.Duty("the removal of abandoned executors", executors.delete_abandoned, CLIENTS),
        duties.Duty("the sampling of GPUs", sampling.watch_gpus, GPU_JOBS),
        duties.Duty("the removal of unused blobs", blobs.clean_up, BLOBS_ADDED, min_interval=1.0),
        duties.Duty("the move of artifacts into blobs", artifact_blobs.move_all, COLLECTED),
    ]
    if settings.retention:
        retention = Retention(settings, store, logs, commits, sweeper)
        all_duties.append(duties.Duty("retention", retention.prune, ANY_JOB, min_interval=1.0))
    return app, all_duties


def _observe(commits: CommitLoop, settings: Settings) -> "Metrics | None":
    if settings.log_level == "debug":
        commits.observers.append(server_log.note_jobs)
    if not settings.metrics:
        return None
    from batchctl.app.monitoring.metrics import Metrics  # Slow to load, and most servers do without.

    metrics = Metrics(commits)
    commits.observers.append(metrics.on_commit)
    return metrics
