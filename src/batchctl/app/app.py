"""Puts a server's parts together, and takes them apart again."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from batchctl.app import logbook
from batchctl.app.account import Account
from batchctl.app.backups import Backups
from batchctl.app.commands import Commands
from batchctl.app.commits import CommitLoop
from batchctl.app.committed import Committed
from batchctl.app.intake import Intake
from batchctl.app.launches import Launches
from batchctl.app.queries import Queries
from batchctl.app.retention import Retention
from batchctl.app.settings import Settings
from batchctl.app.surveys import Surveys
from batchctl.app.sweeper import Sweeper
from batchctl.app.task_logs import TaskLogs
from batchctl.app.tasks import Tasks
from batchctl.app.tokens import Tokens
from batchctl.app.watchers import Watchers
from batchctl.engines.local.engine import LocalEngine
from batchctl.home import Home
from batchctl.runner.protocol import LogLimits
from batchctl.store import schema
from batchctl.store.store import Store, StoreError

if TYPE_CHECKING:
    from batchctl.app.metrics import Metrics


@dataclass(frozen=True)
class App:
    intake: Intake
    commands: Commands
    queries: Queries
    tasks: Tasks
    surveys: Surveys
    logs: TaskLogs
    tokens: Tokens
    backups: Backups
    metrics: "Metrics | None"
    launches: Launches
    watchers: Watchers
    account: Account
    settings: Settings
    should_leave: asyncio.Event = field(default_factory=asyncio.Event)

    async def stop(self, kill: bool) -> None:
        # Shielded: a server that has ceased to start tasks must leave, even if its caller does not wait.
        await asyncio.shield(self._stop(kill))

    async def _stop(self, kill: bool) -> None:
        try:
            for job_id in await self.commands.cancel_running() if kill else ():
                await self.queries.wait(job_id)
        finally:
            self.should_leave.set()


@asynccontextmanager
async def running_app(home: Home, settings: Settings, *, dispatch: bool) -> AsyncIterator[App]:
    """Takes over where the home's last server left off. Without `dispatch`, it starts no task."""
    account, watchers = Account.current(), Watchers()
    log_limits = LogLimits(cap=settings.max_log_size, disk_floor=settings.min_free_disk)
    engine = LocalEngine(home.runners, home.server_log, settings.capacity, log_limits)
    with closing(Store(home.database)) as store:
        committed = Committed(store.reader)
        launches = Launches(home, account, settings.task_path, engine.nodes, committed)
        try:
            commits = CommitLoop(store, engine, committed, watchers, launches)
            tokens = Tokens(commits, store.tokens)
        except StoreError as error:
            raise schema.damaged(home.database, error.orig) from error
        commits.is_dispatching = dispatch
        sweeper = Sweeper(commits, store, home.logs)
        app = App(
            intake=Intake(home, settings, commits, committed, store.reader),
            commands=Commands(commits, committed, sweeper),
            queries=Queries(commits, committed, store, watchers),
            tasks=Tasks(committed, store.reader),
            surveys=Surveys(commits, committed, store),
            logs=TaskLogs(home.logs, committed, store, watchers, engine),
            tokens=tokens,
            backups=Backups(home, settings.min_free_disk),
            metrics=_observe(commits, settings),
            launches=launches,
            watchers=watchers,
            account=account,
            settings=settings,
        )
        retention = Retention(settings, commits, store, sweeper, watchers, home.logs)
        await commits.open()
        duties = [asyncio.create_task(duty) for duty in (sweeper.run(), retention.run())]
        try:
            yield app
        finally:
            for duty in duties:
                duty.cancel()
            await commits.close()
            # A query goes on in its thread when its caller is cancelled, and closing its connection would crash.
            await asyncio.get_running_loop().shutdown_default_executor()


def _observe(commits: CommitLoop, settings: Settings) -> "Metrics | None":
    if settings.log_level == "debug":
        commits.observers.append(logbook.note_jobs)
    if not settings.metrics:
        return None
    from batchctl.app.metrics import Metrics  # Slow to load, and most servers do without.

    metrics = Metrics(commits)
    commits.observers.append(metrics.on_commit)
    return metrics
