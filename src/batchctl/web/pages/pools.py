"""The list of pools, and one pool with its workers."""

from dataclasses import dataclass

from starlette.responses import Response

from batchctl.api.auth import for_readers
from batchctl.app.access import visibility
from batchctl.app.dashboard.summaries import Usage
from batchctl.core.controllers.pools import PoolView
from batchctl.core.model.records import Attempt
from batchctl.errors import NotFound
from batchctl.web.charts import Area
from batchctl.web.request import LARGEST_NUMBER, PageRequest, download, route

_PAGE_SIZE = 100
_EVENTS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Worker:
    attempt: Attempt
    state: str
    job_id: int | None  # the job whose tasks it is running


@for_readers
async def show_all(request: PageRequest) -> Response:
    found = request.latest(await request.app.live_views.pools()) or {}
    pools = [visibility.pool_for(request.by, pool) for pool in found.values() if pool]
    return request.render("pools.html", items=[(pool, _workers_of(pool)) for pool in pools])


@for_readers
async def show(request: PageRequest) -> Response:
    pool = request.app.live_views.pool(request.text("pool"))
    request.by.check_may_read(pool.job)
    summaries = request.app.summaries
    workers = _workers_of(pool)
    rows, later = request.page_of(workers, _PAGE_SIZE)
    try:
        spec = request.app.pools.worker_spec(pool)
    except NotFound:  # The pool is not committed yet.
        spec = None
    return request.render(
        "pool.html",
        pool=pool,
        spec=spec,
        workers=workers,
        rows=rows,
        later=later,
        crashed=await summaries.crashed_workers(pool.job),
        running=_area(pool, request.latest(await summaries.workers_running(pool.job, request.span))),
        busy=_area(pool, request.latest(await summaries.workers_busy(pool.job, request.span))),
        events=await summaries.events_before(pool.job, LARGEST_NUMBER, _EVENTS_SHOWN) if spec else [],
    )


@for_readers
async def download_log(request: PageRequest) -> Response:
    """What one worker has printed outside its tasks, or else the newest that has printed anything."""
    pool, number = request.app.live_views.pool(request.text("pool")), request.optional_number("worker")
    name = f"pool-{pool.rules.name}{'' if number is None else f'-worker-{number}'}.log"
    return await download(request.app.pools.read_log(pool.rules.name, number, request.by), name)


def _workers_of(pool: PoolView) -> list[Worker]:
    return [Worker(attempt, _state_of(attempt, job_id), job_id) for attempt, job_id in pool.workers]


def _state_of(worker: Attempt, job_id: int | None) -> str:
    if worker.stopped_at:
        return "leaving"
    if job_id:
        return "busy"
    return "idle" if worker.is_ready else "warming"


def _area(pool: PoolView, usage: Usage | None) -> Area | None:
    return Area(usage.since, usage.attempts, pool.size) if usage else None


ROUTES = [
    route("/pools", show_all),
    route("/pools/{pool}", show),
    route("/pools/{pool}/log", download_log, is_stream=True),
]
