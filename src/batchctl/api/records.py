"""Jobs, attempts and events, from `core` to the wire. Enum members have the same names on both sides."""

from enum import Enum
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from batchctl.core.events import Event, JobEvent, JobEventType, TaskEventType
from batchctl.core.records import Attempt, Failure, FailureKind
from batchctl.core.states import JobState, TaskState
from batchctl.store.views import JobView
from batchctl.v1 import event_pb2, job_pb2


def _wire_values(ours: type[Enum], theirs: Any, prefix: str) -> dict[Any, Any]:
    return {member: theirs.Value(f"{prefix}_{member.name}") for member in ours}


JOB_STATES = _wire_values(JobState, job_pb2.JobState, "JOB_STATE")
TASK_STATES = _wire_values(TaskState, job_pb2.TaskState, "TASK_STATE")
_FAILURE_KINDS = _wire_values(FailureKind, job_pb2.FailureKind, "FAILURE_KIND")
_JOB_EVENT_TYPES = _wire_values(JobEventType, event_pb2.JobEventType, "JOB_EVENT_TYPE")
_TASK_EVENT_TYPES = _wire_values(TaskEventType, event_pb2.TaskEventType, "TASK_EVENT_TYPE")
_QWAK_CODES = {
    FailureKind.LOST: event_pb2.TASK_FAILURE_CODE_LOST,
    FailureKind.UNSCHEDULABLE: event_pb2.TASK_FAILURE_CODE_UNSCHEDULABLE,
    FailureKind.COULD_NOT_START: event_pb2.TASK_FAILURE_CODE_COULD_NOT_START,
}


def job_to(view: JobView) -> job_pb2.Job:
    job = view.job
    return job_pb2.Job(
        job_id=job.id,
        name=view.name,
        user=job.user,
        state=JOB_STATES[job.state],
        failure=_failure_to(job.failure),
        exit_code=job.exit_code,
        tasks=job_pb2.TaskCounts(
            total=job.policy.task_count,
            waiting=job.unfinished - job.running,
            running=job.running,
            succeeded=job.succeeded,
            failed=job.failed,
            cancelled=job.cancelled,
        ),
        summary=view.summary,
        labels=view.labels,
        create_time=time_to(job.created_at),
        start_time=time_to(job.started_at),
        end_time=time_to(job.ended_at),
    )


def attempt_to(attempt: Attempt) -> job_pb2.Attempt:
    return job_pb2.Attempt(
        job_id=attempt.id.job_id,
        task_index=attempt.id.task_index,
        attempt=attempt.id.number,
        state=TASK_STATES[attempt.state],
        failure=_failure_to(attempt.failure),
        exit_code=attempt.exit_code,
        signal=attempt.signal,
        node=attempt.node or "",
        pid=attempt.pid,
        assign_time=time_to(attempt.assigned_at),
        start_time=time_to(attempt.started_at),
        end_time=time_to(attempt.ended_at),
    )


def event_to(sequence: int, event: Event) -> event_pb2.Event:
    envelope = event_pb2.Event(sequence=sequence, time=time_to(event.time), failure=_failure_to(event.failure))
    detail: event_pb2.JobEvent | event_pb2.TaskEvent
    if isinstance(event, JobEvent):
        envelope.job_id, envelope.job_state = event.job_id, JOB_STATES[event.state]
        detail = envelope.job
        detail.type = _JOB_EVENT_TYPES[event.type]
    else:
        envelope.job_id, task_index, envelope.attempt = event.attempt_id
        envelope.task_state = TASK_STATES[event.state]
        detail = envelope.task
        detail.type, detail.task_id = _TASK_EVENT_TYPES[event.type], str(task_index)
        if event.failure:
            detail.failure_reason.code = _QWAK_CODES.get(event.failure.kind, event_pb2.TASK_FAILURE_CODE_OTHER)
            detail.failure_reason.details = event.failure.message
    detail.job_id, detail.failures = str(envelope.job_id), event.failures
    detail.message = event.message or envelope.failure.message
    return envelope


def time_to(seconds: float | None) -> Timestamp | None:
    if seconds is None:
        return None
    whole, micros = divmod(round(seconds * 1e6), 10**6)
    return Timestamp(seconds=whole, nanos=micros * 1000)


def _failure_to(failure: Failure | None) -> job_pb2.Failure | None:
    return job_pb2.Failure(kind=_FAILURE_KINDS[failure.kind], message=failure.message) if failure else None
