"""Builds Google's messages for jobs, tasks and operations.

Status events are derived from the times in the records, so retention removes none. Programs match their descriptions
against patterns, so those begin, and name an exit code, exactly as Google's do.
"""

import shlex
import time
from collections.abc import Iterator
from itertools import accumulate, pairwise

from google.protobuf.empty_pb2 import Empty

from batchctl.compat.cloudbatch import messages, names
from batchctl.compat.cloudbatch.jobs import CloudTask, CloudTaskState, Details
from batchctl.compat.cloudbatch.messages import Message
from batchctl.compat.cloudbatch.store import NamedJob, Operation, Verb
from batchctl.core.model.records import Attempt, FailureKind, Job
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.spec.spec import JobSpec, Policy
from batchctl.spec.wire import duration_to, spec_to, time_to
from batchctl.v1 import spec_pb2

_MIB = 1024**2
_UID_PREFIX = "job-"
# Cloud Batch's codes for failures that were not the task's fault. They replace the task's own exit code.
_RESERVED_CODES = {
    FailureKind.GANG: 50000,
    FailureKind.DRAINED: 50001,
    FailureKind.PREEMPTED: 50001,
    FailureKind.REQUEUED: 50001,
    FailureKind.LOST: 50002,
}


def job_to(named: NamedJob, details: Details) -> Message:
    """The message that CreateJob was given, or else one made from the spec, with the job's status."""
    given, created = details.given, time_to(named.job.created_at)
    job = messages.Job.FromString(given) if isinstance(given, bytes) else _job_from_spec(given, named.job.policy)
    for warning in job.status.status_events:
        warning.event_time.CopyFrom(created)
    outputs = messages.Job(
        name=named.name,
        uid=uid_of(named.job),
        create_time=created,
        update_time=time_to(updated_at(named)),
        status=_status_to(named, details),
    )
    job.MergeFrom(outputs)
    job.task_groups[0].name = names.group_to(named.name)
    job.task_groups[0].task_count = named.job.total
    return job


def task_to(job_name: str, task: CloudTask) -> Message:
    events = [event for attempt in task.attempts for event in _events_of(attempt, task.state)]
    name = f"{names.group_to(job_name)}/tasks/{task.index}"
    return messages.Task(name=name, status={"state": task.state.name, "status_events": events})


def operation_to(operation: Operation) -> Message:
    message = messages.Operation(name=names.operation_to(operation.parent, operation.id))
    metadata = messages.OperationMetadata(
        create_time=time_to(operation.created_at),
        end_time=time_to(operation.ended_at),
        target=operation.target,
        verb=operation.verb.value,
        api_version="v1",
    )
    message.metadata.Pack(metadata)
    if operation.ended_at is not None:
        message.done = True
        message.response.Pack(messages.CancelJobResponse() if operation.verb is Verb.CANCEL else Empty())
    return message


def uid_of(job: Job) -> str:
    return f"{_UID_PREFIX}{job.id}"


def job_id_in(uid: str) -> int:
    return int(uid.removeprefix(_UID_PREFIX))


def state_of(named: NamedJob) -> str:
    return _history(named)[-1][0]


def updated_at(named: NamedJob) -> float:
    return _history(named)[-1][1]


def _job_from_spec(stored: JobSpec, policy: Policy) -> Message:
    """Has the fields that Google's message can hold. It is built from the native message, which has no secrets."""
    spec = spec_to(stored)
    steps = [spec_pb2.Step(run=spec.setup)] if spec.setup else []
    if spec.steps:
        steps += spec.steps
    elif stored.steps:
        steps.append(spec_pb2.Step(command=spec.command, run=spec.run))
    task = {
        "runnables": [_runnable_from(step, step.container.image or spec.image) for step in steps],
        "compute_resource": {"cpu_milli": policy.shape.cpu_milli, "memory_mib": -(-policy.shape.memory // _MIB)},
        "max_run_duration": spec.timeout if stored.timeout else None,
        "max_retry_count": policy.retries.after_failure,
        "environment": {"variables": dict(spec.env), "secret_variables": dict(spec.secret_refs)},
    }
    group = {"task_spec": task, "parallelism": policy.max_slots}
    job = messages.Job(priority=policy.priority, labels=stored.labels, task_groups=[group])
    if policy.in_order:
        job.task_groups[0].scheduling_policy = job.task_groups[0].IN_ORDER
    return job


def _runnable_from(step: spec_pb2.Step, image: str) -> Message:
    runnable = messages.Runnable(
        ignore_exit_status=step.ignore_exit_status,
        background=step.background,
        always_run=step.always_run,
        timeout=step.timeout if step.HasField("timeout") else None,
        environment={"variables": dict(step.env), "secret_variables": dict(step.secret_refs)},
    )
    if step.HasField("barrier"):
        runnable.barrier.name = step.barrier.name
    elif image:
        runnable.container.image_uri = image
        if step.run or step.script_path:
            # Google's containers take no script, so it is shown as the command that would run it.
            runnable.container.entrypoint = step.interpreter or "/bin/sh"
            runnable.container.commands.extend(["-c", step.run] if step.run else [step.script_path])
        else:
            runnable.container.entrypoint = step.container.entrypoint
            runnable.container.commands.extend(step.command)
    elif step.script_path:
        runnable.script.path = step.script_path
    else:
        runnable.script.text = step.run or shlex.join(step.command)
    return runnable


def _status_to(named: NamedJob, details: Details) -> Message:
    history, job = _history(named), named.job
    status = messages.JobStatus(state=history[-1][0], run_duration=duration_to(_seconds_running(history)))
    status.task_groups[names.GROUP].counts.update({state.name: n for state, n in details.counts.items() if n})
    for (old, _), (new, when) in pairwise(history):
        description = f"Job state is set from {old} to {new} for job {named.name}."
        if new == "FAILED":
            description += _why_it_failed(job, details.failed_attempt)
        status.status_events.add(type_="STATUS_CHANGED", description=description, event_time=time_to(when))
    if job.retried_by:
        description = f"Job is retried by job {names.OWN_PREFIX}{job.retried_by}."
        status.status_events.add(type_="RETRIED", description=description, event_time=time_to(history[-1][1]))
    return status


def _history(named: NamedJob) -> list[tuple[str, float]]:
    """Each state that the job has been in, and since when. No machine has to boot, so SCHEDULED takes no time."""
    job, deleting_since = named.job, named.deleting_since
    history = [("QUEUED", job.created_at)]
    if job.started_at is not None:
        history += [("SCHEDULED", job.started_at), ("RUNNING", job.started_at)]
    if job.stopped_at is not None and job.state in (JobState.CANCELLING, JobState.CANCELLED):
        history.append(("CANCELLATION_IN_PROGRESS", job.stopped_at))
    if job.ended_at is not None:
        history.append((job.state.name, job.ended_at))
    if deleting_since is not None:
        history[1:] = [(state, when) for state, when in history[1:] if when < deleting_since]
        history.append(("DELETION_IN_PROGRESS", deleting_since))
    # A task can start in the instant after its job is cancelled, and clocks can step.
    times = accumulate((when for _, when in history), max)
    return [(state, when) for (state, _), when in zip(history, times, strict=True)]


def _seconds_running(history: list[tuple[str, float]]) -> float:
    spans = pairwise([*history, ("", time.time())])
    return sum(max(end - start, 0) for (state, start), (_, end) in spans if state == "RUNNING")


def _why_it_failed(job: Job, attempt: Attempt | None) -> str:
    if attempt is None or job.is_stopping:
        return f" Job failed: {job.failure.message}." if job.failure else ""
    event = _end_of(attempt, "FAILED").description
    culprit = f"task with index {attempt.id.task_index} failed due to the following task event"
    return f' Job failed due to task failure. Specifically, {culprit}: "{event}"'


def _events_of(attempt: Attempt, state: CloudTaskState) -> Iterator[Message]:
    """`state` is that of its task."""
    if attempt.assigned_at is not None:
        yield _event(attempt, "PENDING", "ASSIGNED", attempt.assigned_at)
    if attempt.started_at is not None:
        yield _event(attempt, "ASSIGNED", "RUNNING", attempt.started_at)
    if attempt.ended_at is not None:
        yield _end_of(attempt, "PENDING" if attempt.is_retried else state.name)


def _end_of(attempt: Attempt, new: str) -> Message:
    """The event for the end of an attempt, after which its task has the state `new`."""
    if attempt.started_at is not None:
        old = "RUNNING"
    else:
        old = "PENDING" if attempt.slot is None else "ASSIGNED"
    if new in ("SUCCEEDED", "UNEXECUTED"):
        return _event(attempt, old, new, attempt.ended_at)
    failure, cause = attempt.failure, ""
    code = (failure and _RESERVED_CODES.get(failure.kind)) or attempt.failure_code
    if attempt.state is TaskState.CANCELLED:
        cause = " due to cancellation"
    elif failure and failure.kind is not FailureKind.EXIT_CODE:
        cause = f" ({failure.message})"
    event = _event(attempt, old, new, attempt.ended_at, f"{cause} with exit code {code}")
    event.task_execution.exit_code = code
    return event


def _event(attempt: Attempt, old: str, new: str, when: float | None, outcome: str = "") -> Message:
    place = f" on zones/local/instances/{attempt.slot.node}" if attempt.slot else ""
    description = f"Task state is updated from {old} to {new}{place}{outcome}."
    return messages.StatusEvent(type_=new, description=description, event_time=time_to(when), task_state=new)
