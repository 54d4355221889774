"""The list of a job's tasks, and one task with its attempts and its log."""

from dataclasses import dataclass

from starlette.responses import RedirectResponse, Response

from batchctl.api.access import for_readers
from batchctl.app.dashboard import log_windows
from batchctl.app.jobs.logs import LogQuery
from batchctl.app.jobs.tasks import Task
from batchctl.core.errors import Pruned
from batchctl.core.records import Attempt, Job
from batchctl.core.specs import limits
from batchctl.core.transitions import TaskState
from batchctl.web.pages import frame
from batchctl.web.visits import Visit, route

_PAGE_SIZE = 100
_ATTEMPTS_SHOWN = 20
_STATES = {
    "waiting": [TaskState.PENDING, TaskState.ASSIGNED],
    **{str(state): [state] for state in TaskState if state.is_final or state is TaskState.RUNNING},
}


@dataclass(frozen=True, slots=True)
class Details:
    task: Task
    attempts: list[Attempt]
    logged_attempt: int | None  # the one whose log is shown; None if retention has removed the logs


@for_readers
async def show_all(visit: Visit) -> Response:
    job = frame.job_of(visit)
    if (index := visit.optional_number("task")) is not None:
        return RedirectResponse(f"/jobs/{job.id}/tasks/{index}", 303)
    states, start = visit.choice("state", _STATES, list(TaskState)), min(visit.number("from"), limits.HIGHEST_INDEX + 1)
    found = list(await visit.app.tasks.find(job.id, None, start, states, _PAGE_SIZE + 1))
    later = found[-1].index if len(found) > _PAGE_SIZE else None
    return await frame.render(visit, "tasks.html", job, tasks=found[:_PAGE_SIZE], later=later, states=_STATES)


@for_readers
async def show(visit: Visit) -> Response:
    job = frame.job_of(visit)
    return await frame.render(visit, "task.html", job, task=await details(visit, job, visit.number("task")))


async def details(visit: Visit, job: Job, index: int) -> Details:
    [task] = await visit.app.tasks.find(job.id, index, 0, list(TaskState), 1)
    skipped = (task.attempt.id.number if task.attempt else 0) - _ATTEMPTS_SHOWN
    attempts = await visit.app.tasks.attempts(job.id, index, (index, skipped), _ATTEMPTS_SHOWN)
    try:
        logged, _ = await log_windows.extent(visit.app.logs, LogQuery(job.id, index, visit.optional_number("attempt")))
    except Pruned:
        return Details(task, attempts, None)
    return Details(task, attempts, logged)


ROUTES = [route("/jobs/{job_id}/tasks", show_all), route("/jobs/{job_id}/tasks/{task}", show)]
