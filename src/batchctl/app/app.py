"""Puts a server's parts together, and takes them apart again."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field

from batchctl.app.commands import Commands
from batchctl.app.commits import CommitLoop
from batchctl.app.committed import Committed
from batchctl.app.launches import Account, Launches
from batchctl.app.queries import Queries
from batchctl.app.settings import Settings
from batchctl.app.task_logs import TaskLogs
from batchctl.app.watchers import Watchers
from batchctl.core.spec import MILLI, Shape
from batchctl.engines.local.engine import LocalEngine
from batchctl.engines.local.machine import usable_cpus
from batchctl.home import Home
from batchctl.store import schema
from batchctl.store.store import Store, StoreError


@dataclass(frozen=True)
class App:
    commands: Commands
    queries: Queries
    logs: TaskLogs
    watchers: Watchers
    account: Account
    capacity: Shape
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
    capacity = Shape(cpu_milli=round((settings.cpus or max(usable_cpus(), 1)) * MILLI))
    account = Account.current()
    watchers = Watchers()
    engine = LocalEngine(home.runners, home.server_log, capacity, settings.log_cap, settings.disk_floor)
    with closing(Store(home.database)) as store:
        committed = Committed(store.reader)
        try:
            commits = CommitLoop(store, engine, committed, watchers, Launches(home, account, settings.path))
        except StoreError as error:
            raise schema.damaged(home.database, error.orig) from error
        commits.is_dispatching = dispatch
        await commits.open()
        try:
            yield App(
                commands=Commands(home, settings, commits, committed, store.reader),
                queries=Queries(committed, store.reader, watchers),
                logs=TaskLogs(home.logs, committed, store.reader, watchers, engine),
                watchers=watchers,
                account=account,
                capacity=capacity,
            )
        finally:
            await commits.close()
