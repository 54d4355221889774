"""Puts a server's parts together, and takes them apart again."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field

from batchctl.app.account import Account
from batchctl.app.commands import Commands
from batchctl.app.commits import CommitLoop
from batchctl.app.committed import Committed
from batchctl.app.intake import Intake
from batchctl.app.launches import Launches
from batchctl.app.queries import Queries
from batchctl.app.settings import Settings
from batchctl.app.task_logs import TaskLogs
from batchctl.app.tasks import Tasks
from batchctl.app.watchers import Watchers
from batchctl.core.room import Capacity
from batchctl.engines.local.engine import LocalEngine
from batchctl.home import Home
from batchctl.runner.protocol import LogLimits
from batchctl.store import schema
from batchctl.store.store import Store, StoreError


@dataclass(frozen=True)
class App:
    intake: Intake
    commands: Commands
    queries: Queries
    tasks: Tasks
    logs: TaskLogs
    launches: Launches
    watchers: Watchers
    account: Account
    capacity: Capacity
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
    capacity, account, watchers = settings.capacity(), Account.current(), Watchers()
    log_limits = LogLimits(cap=settings.log_cap, disk_floor=settings.disk_floor)
    engine = LocalEngine(home.runners, home.server_log, capacity, log_limits)
    with closing(Store(home.database)) as store:
        committed = Committed(store.reader)
        launches = Launches(home, account, settings.path, engine.nodes, committed)
        logs = TaskLogs(home.logs, committed, store.reader, watchers, engine)
        try:
            commits = CommitLoop(store, engine, committed, watchers, launches)
        except StoreError as error:
            raise schema.damaged(home.database, error.orig) from error
        commits.is_dispatching = dispatch
        await commits.open()
        try:
            yield App(
                intake=Intake(home, settings, commits, committed, store.reader),
                commands=Commands(commits, committed, logs),
                queries=Queries(commits, committed, store.reader, watchers),
                tasks=Tasks(committed, store.reader),
                logs=logs,
                launches=launches,
                watchers=watchers,
                account=account,
                capacity=capacity,
            )
        finally:
            await commits.close()
