"""The list of pools, and one pool with its workers."""

from dataclasses import dataclass

from starlette.responses import Response

from batchctl.api.access import for_readers
from batchctl.app.dashboard.usage import Usage
from batchctl.app.pools import PoolView
from batchctl.core.pools import is_ready
from batchctl.core.records import Attempt
from batchctl.web import downloads
from batchctl.web.charts import Area
from batchctl.web.visits import LARGEST_NUMBER, Visit, route

_PAGE_SIZE = 100
_EVENTS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Worker:
    attempt: Attempt
    state: str
    job_id: int | None  # whose tasks it has


@for_readers
async def show_all(visit: Visit) -> Response:
    return visit.render("pools.html", pools=[(pool, _workers_of(pool)) for pool in await visit.app.pools.all()])


@for_readers
async def show(visit: Visit) -> Response:
    pool, surveys, start = await visit.app.pools.get(visit.text("pool")), visit.app.surveys, visit.number("from")
    spec, workers = visit.app.pools.worker_spec(pool), _workers_of(pool)
    return visit.render(
        "pool.html",
        pool=pool,
        spec=spec,
        workers=workers,
        rows=workers[start : start + _PAGE_SIZE],
        later=start + _PAGE_SIZE if len(workers) > start + _PAGE_SIZE else None,
        running=_area(pool, visit.latest(await surveys.workers_running(pool.job, visit.span))),
        busy=_area(pool, visit.latest(await surveys.workers_busy(pool.job, visit.span))),
        events=await surveys.events_before(pool.job, LARGEST_NUMBER, _EVENTS_SHOWN),
    )


@for_readers
async def download_log(visit: Visit) -> Response:
    """What one worker has printed outside its tasks, or else the newest that has printed anything."""
    pool, number = await visit.app.pools.get(visit.text("pool")), visit.optional_number("worker")
    name = f"pool-{pool.rules.name}{'' if number is None else f'-worker-{number}'}.log"
    return await downloads.of(visit.app.pools.read_log(pool.rules.name, number), name)


def _workers_of(pool: PoolView) -> list[Worker]:
    return [Worker(attempt, _state_of(attempt, job_id), job_id) for attempt, job_id in pool.workers]


def _state_of(worker: Attempt, job_id: int | None) -> str:
    if worker.stopped_at:
        return "leaving"
    return "busy" if job_id else "idle" if is_ready(worker) else "warming"


def _area(pool: PoolView, usage: Usage | None) -> Area | None:
    return Area(usage.since, usage.attempts, pool.job.policy.most_slots) if usage else None


ROUTES = [route("/pools", show_all), route("/pools/{pool}", show), route("/pools/{pool}/log", download_log)]
