"""A job's overview and buttons, the list of its tasks, and one task with its attempts and its log."""

from collections import defaultdict
from dataclasses import dataclass

from starlette.responses import RedirectResponse, Response

from batchctl.api.auth import for_readers, for_writers
from batchctl.app.dashboard.summaries import Cell, Measures
from batchctl.app.jobs.logs import LogQuery
from batchctl.app.jobs.tasks import Task
from batchctl.core.model.records import Attempt, Job
from batchctl.core.model.transitions import TaskState
from batchctl.errors import Pruned, WrongState
from batchctl.spec import limits
from batchctl.web.charts import Axis, Histogram
from batchctl.web.request import LARGEST_NUMBER, PageRequest, route

_RUNNING_SHOWN = 5
_GROUPS_WITH_SAMPLE = 20
_SAMPLE_LINES = 4
# A cell of many tasks looks like the first of these states that it holds.
_TILE_PRECEDENCE = ("running", "failed", "waiting", "cancelled", "succeeded")
_PAGE_SIZE = 100
_ATTEMPTS_SHOWN = 20
_STATES = {
    "waiting": [TaskState.PENDING, TaskState.ASSIGNED],
    **{str(state): [state] for state in TaskState if state.is_final or state is TaskState.RUNNING},
}


@dataclass(frozen=True, slots=True)
class Tile:
    """A square in the map of an array's tasks."""

    link: str
    css_class: str
    title: str


@dataclass(frozen=True, slots=True)
class TaskDetails:
    task: Task
    attempts: list[Attempt]
    logged_attempt: int | None  # the number of the attempt whose log is shown
    log_problem: str | None  # why no log is shown


@for_readers
async def overview(request: PageRequest) -> Response:
    view = request.app.jobs.status(request.number("job_id"), request.by).view
    if view.is_redacted:
        return request.render("job_of_another.html", job=view.job, view=view)
    job = request.job()
    if job.total != 1:
        return await _overview_of_array(request, job)
    task = await _task_details(request, job, request.app.summaries.first_task(job))
    return await request.render_job("job_of_one.html", job, task=task)


async def _overview_of_array(request: PageRequest, job: Job) -> Response:
    summaries = request.app.summaries
    cells = request.latest(await summaries.task_map(job, request.number("from"), request.number("to", LARGEST_NUMBER)))
    failures = request.latest(await summaries.failures(job))
    measures = request.latest(await summaries.measures(job))
    # Each kind of failure is illustrated by its first task.
    examples = [group.task_indexes[0] for group in (failures or ())[:_GROUPS_WITH_SAMPLE] if group.task_indexes]
    return await request.render_job(
        "job.html",
        job,
        cells=cells,
        tiles=[_tile(cell, job) for cell in cells or ()],
        failures=failures,
        samples={index: await _last_lines(request, job, index) for index in examples},
        examples={index: await _task(request, job, index) for index in examples},
        running=request.app.live_views.current_attempts(job, _RUNNING_SHOWN),
        measures=measures,
        durations=_duration_histogram(measures) if measures else None,
        memory=_memory_histogram(measures, job.policy.shape.memory) if measures else None,
    )


@for_readers
async def list_tasks(request: PageRequest) -> Response:
    job = request.job()
    if (index := request.optional_number("task")) is not None:
        return RedirectResponse(f"/jobs/{job.id}/tasks/{index}", 303)
    states = request.choice("state", _STATES, list(TaskState))
    start = min(request.number("from"), limits.HIGHEST_INDEX + 1)
    found = list(await request.app.tasks.find(job.id, None, start, states, _PAGE_SIZE + 1))
    later = found[-1].index if len(found) > _PAGE_SIZE else None
    return await request.render_job("tasks.html", job, tasks=found[:_PAGE_SIZE], later=later, states=_STATES)


@for_readers
async def show_task(request: PageRequest) -> Response:
    job = request.job()
    return await request.render_job("task.html", job, task=await _task_details(request, job, request.number("task")))


async def _task(request: PageRequest, job: Job, index: int) -> Task:
    [task] = await request.app.tasks.find(job.id, index, 0, list(TaskState), 1)
    return task


async def _task_details(request: PageRequest, job: Job, index: int) -> TaskDetails:
    task = await _task(request, job, index)
    skipped = (task.attempt.id.number if task.attempt else 0) - _ATTEMPTS_SHOWN
    attempts = await request.app.tasks.attempts(job.id, index, (index, skipped), _ATTEMPTS_SHOWN)
    # An open page pins the attempt that it shows, so that a retry does not replace the log that is being read.
    number = request.optional_number("attempt" if request.text("attempt") else "pin")
    try:
        attempt_id, _ = request.app.logs.open(LogQuery(job.id, index, number))
    except Pruned as error:
        return TaskDetails(task, attempts, None, error.problem)
    return TaskDetails(task, attempts, attempt_id.number, None)


def _tile(cell: Cell, job: Job) -> Tile:
    counts: dict[str, int] = defaultdict(int)
    for state, count in sorted(cell.counts.items(), key=lambda item: -item[1]):
        counts[state if state.is_final or state is TaskState.RUNNING else "waiting"] += count
    states = [state for state in _TILE_PRECEDENCE if state in counts]
    css_class = states[0]
    if cell.first == cell.last:
        return Tile(f"/jobs/{job.id}/tasks/{cell.first}", css_class, f"Task {cell.first}: {states[0]}")
    if "failed" in states and len(states) > 1:
        states.remove("failed")
        css_class = f"{states[0]} some-failed"
    title = ", ".join(f"{count:,} {state}" for state, count in counts.items())
    return Tile(f"?from={cell.first}&to={cell.last}", css_class, f"Tasks {cell.first} to {cell.last}: {title}")


async def _last_lines(request: PageRequest, job: Job, index: int) -> list[str] | None:
    """The end of a task's log, or None if that is gone."""
    try:
        return await request.app.logs.last_lines(job.id, index, _SAMPLE_LINES)
    except Pruned:
        return None


def _duration_histogram(measures: Measures) -> Histogram | None:
    if not measures.durations:
        return None
    slowest = [attempt.duration for attempt in measures.slowest]
    return Histogram.of(measures.durations, Axis.of_durations(measures.durations, slowest[0]), slowest)


def _memory_histogram(measures: Measures, requested: int) -> Histogram | None:
    if not measures.peaks:
        return None
    largest = [attempt.peak_memory or 0 for attempt in measures.largest]
    return Histogram.of(measures.peaks, Axis.of_sizes(max(requested, largest[0])), largest)


@for_writers
async def cancel(request: PageRequest) -> None:
    await request.app.jobs.cancel([request.number("job_id")], request.by)


@for_writers
async def cancel_task(request: PageRequest) -> None:
    await request.app.jobs.cancel_task(request.number("job_id"), request.number("task"), request.by)


@for_writers
async def hold(request: PageRequest) -> None:
    await request.app.jobs.hold(request.number("job_id"), request.by)


@for_writers
async def requeue(request: PageRequest) -> None:
    await request.app.jobs.requeue(request.number("job_id"), None, request.by)


@for_writers
async def release(request: PageRequest) -> None:
    await request.app.jobs.release(request.number("job_id"), request.by)


@for_writers
async def retry(request: PageRequest) -> Response:
    """If the job has been retried already, as by a second click, the reply leads to that retry."""
    job_id, jobs = request.number("job_id"), request.app.jobs
    try:
        new_id = await request.app.retries.retry(
            job_id, lambda spec: spec, None, request.by, again=bool(request.text("again"))
        )
    except WrongState:
        if (earlier_id := jobs.job(job_id).retried_by) is None or not jobs.find([earlier_id]):
            raise
        return Response(status_code=200, headers={"location": f"/jobs/{earlier_id}"})
    return Response(status_code=201, headers={"location": f"/jobs/{new_id}"})


ROUTES = [
    route("/jobs/{job_id}", overview),
    route("/jobs/{job_id}/tasks", list_tasks),
    route("/jobs/{job_id}/tasks/{task}", show_task),
    route("/jobs/{job_id}/cancel", cancel, "POST"),
    route("/jobs/{job_id}/hold", hold, "POST"),
    route("/jobs/{job_id}/release", release, "POST"),
    route("/jobs/{job_id}/requeue", requeue, "POST"),
    route("/jobs/{job_id}/retry", retry, "POST"),
    route("/jobs/{job_id}/tasks/{task}/cancel", cancel_task, "POST"),
]
