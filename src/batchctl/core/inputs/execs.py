"""What callers of the Exec stream do to jobs: run a program beside a task, attach to a job, and go away."""

from batchctl.core.inputs.job_end import stop_job
from batchctl.core.model.events import ServiceEvent, ServiceEventType, TaskEventType
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import AttemptId, Failure, FailureKind, Job, JobKind
from batchctl.core.state.state import State
from batchctl.errors import WrongState, quoted


def on_exec(state: State, job: Job, index: int, command_line: str, by: Principal, now: float) -> AttemptId:
    """Records that somebody runs a program beside a task, and returns the attempt in which it may run."""
    host = host_of(state, job, index, by)
    message = f"exec {quoted(command_line)}"
    if job.kind is not JobKind.SERVICE:
        state.emit_task_event(TaskEventType.EXEC, state.live[job.id].on_nodes[index], now, message)
    elif service := state.services.get(job.owner):
        event = ServiceEvent.about(
            service.record, ServiceEventType.EXEC, f"{message} in replica {index}", now, by=state.by
        )
        state.decision.events.append(event)
    return host


def host_of(state: State, job: Job, index: int, by: Principal) -> AttemptId:
    """The attempt whose processes do the task: its own, or that of a pool's worker, which may be another user's."""
    live = state.live.get(job.id)
    if live is None or index not in live.on_nodes:
        raise not_running(job, index)
    attempt = live.on_nodes[index]
    host = AttemptId.parse(attempt.slot.worker) if attempt.slot and attempt.slot.worker else attempt.id
    if host.job_id not in state.live:
        raise not_running(job, index)
    by.check_may_change(state.live[host.job_id].job)
    return host


def find_replica(state: State, name: str, number: int | None, by: Principal) -> tuple[Job, int]:
    """Returns a replica's job and task index.

    Two revisions can have a replica of the same number. Then a ready one is preferred, and next the newer revision's.
    """
    service = state.services.named(name)
    by.check_may_change(service.record, service.record.title)
    replicas = [
        replica
        for revision in service.record.revisions
        for replica in state.live[revision.job_id].on_nodes.values()
        if number in (None, replica.id.task_index)
    ]
    if not replicas:
        which = "no replica" if number is None else f"no replica {number}"
        advice = f"`batchctl service status {name}` shows its state."
        raise WrongState(f"{service.record.title} has {which} running. {advice}")
    found = max(replicas, key=lambda replica: replica.address in service.addresses)
    return state.live[found.id.job_id].job, found.id.task_index


def check_may_attach(job: Job, by: Principal) -> None:
    by.check_may_change(job)
    if not job.policy.is_interactive:
        problem = f"job {job.id} was submitted with neither `stdin` nor `tty`, so there is nothing to attach to."
        raise WrongState(problem, field="job_id", mentions=["stdin", "tty"])


def on_disconnect(state: State, job_id: int, has_terminal: bool, now: float) -> None:
    """Fails a job whose client has gone, before its task can mistake what it has read for the whole input."""
    if live := state.live.get(job_id):
        message = "its terminal has gone" if has_terminal else "its client went away before the end of its input"
        stop_job(state, live, Failure(FailureKind.DISCONNECTED, message), now)


def attempt_on_node(state: State, job_id: int, index: int) -> AttemptId | None:
    live = state.live.get(job_id)
    return live.on_nodes[index].id if live and index in live.on_nodes else None


def not_running(job: Job, index: int) -> WrongState:
    if job.is_internal:
        return WrongState(f"replica {index} of the {job.title} has just ended.")
    which = f"task {index} of job {job.id}" if job.total > 1 else f"job {job.id}"
    if job.state.is_final:
        return WrongState(f"{which} is not running, as it has ended.", field="job_id")
    if job.total > 1:
        return WrongState(f"{which} is not running. `batchctl tasks {job.id}` shows which tasks are.", field="job_id")
    return WrongState(f"{which} is not running. `batchctl why {job.id}` says why.", field="job_id")
