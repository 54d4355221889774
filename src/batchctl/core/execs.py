"""What callers of the Exec stream do to jobs: run a program beside a task, attach to a job, and go away."""

from batchctl.core.events import TaskEventType
from batchctl.core.jobs import stop
from batchctl.core.principal import Principal
from batchctl.core.records import AttemptId, Failure, FailureKind, Job
from batchctl.core.state import State
from batchctl.errors import WrongState, quoted


def on_exec(state: State, job: Job, index: int, command_line: str, by: Principal, now: float) -> AttemptId:
    """Returns the attempt beside which the program may run."""
    by.check_may_change(job)
    if job.policy.pool:
        problem = (
            f"job {job.id} has no processes of its own, as the workers of the pool {job.policy.pool} do its tasks."
        )
        raise WrongState(problem, field="job_id")
    attempt = attempt_on_node(state, job.id, index)
    if attempt is None:
        raise not_running(job, index)
    running = state.live[job.id].on_nodes[index]
    state.emit_task_event(TaskEventType.EXEC, running, now, f"exec {quoted(command_line)}")
    return attempt


def check_may_attach(job: Job, by: Principal) -> None:
    by.check_may_change(job)
    if not job.policy.is_interactive:
        problem = f"job {job.id} was submitted with neither `stdin` nor `tty`, so there is nothing to attach to."
        raise WrongState(problem, field="job_id", mentions=["stdin", "tty"])


def on_disconnect(state: State, job_id: int, has_terminal: bool, now: float) -> None:
    """Fails a job whose caller has gone, before its task could take what it has read for the whole input."""
    if (live := state.live.get(job_id)) and not live.job.is_stopping:
        message = "its terminal has gone" if has_terminal else "its client went away before the end of its input"
        stop(state, live, Failure(FailureKind.DISCONNECTED, message), now)


def attempt_on_node(state: State, job_id: int, index: int) -> AttemptId | None:
    live = state.live.get(job_id)
    return live.on_nodes[index].id if live and index in live.on_nodes else None


def not_running(job: Job, index: int) -> WrongState:
    which = f"task {index} of job {job.id}" if job.total > 1 else f"job {job.id}"
    if job.state.is_final:
        return WrongState(f"{which} is not running, as it has ended.", field="job_id")
    advice = (
        f"`batchctl tasks {job.id}` shows which tasks are" if job.total > 1 else f"`batchctl why {job.id}` says why"
    )
    return WrongState(f"{which} is not running. {advice}.", field="job_id")
