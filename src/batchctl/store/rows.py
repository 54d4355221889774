"""Turns `core`'s records into rows, and back."""

import json
import shlex
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from batchctl.core.events import Event, JobEvent, JobEventType, TaskEvent, TaskEventType
from batchctl.core.records import Attempt, AttemptId, Failure, FailureKind, Job
from batchctl.core.spec import JobSpec, Policy, Step
from batchctl.core.states import JobState, TaskState

Values = dict[str, Any]
_Stored = TypeVar("_Stored")
_SUMMARY_LENGTH = 200


def to_json(value: object) -> str:
    # The standard library's JSON can hold the lone surrogates that stand for bytes which are not UTF-8.
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"), sort_keys=True)


def from_json(text: str, kind: type[_Stored]) -> _Stored:
    return msgspec.convert(json.loads(text), kind)


@lru_cache(maxsize=1024)
def _policy_json(policy: Policy) -> str:
    return to_json(policy)


@lru_cache(maxsize=1024)
def _policy_from(text: str) -> Policy:
    return from_json(text, Policy)


def job_values(job: Job) -> Values:
    return {
        "state": job.state.value,
        "policy": _policy_json(job.policy),
        "started_at": job.started_at,
        "stopped_at": job.stopped_at,
        "ended_at": job.ended_at,
        "exit_code": job.exit_code,
        "next_task": job.next_task,
        "running": job.running,
        "succeeded": job.succeeded,
        "failed": job.failed,
        "cancelled": job.cancelled,
        **_failure_values(job.failure),
    }


def new_job_values(job: Job) -> Values:
    return {"id": job.id, "user": job.user, "created_at": job.created_at, "queue_by": job.queue_by, **job_values(job)}


def job_from(row: Any) -> Job:
    return Job(
        id=row.id,
        user=row.user,
        state=JobState(row.state),
        policy=_policy_from(row.policy),
        created_at=row.created_at,
        queue_by=row.queue_by,
        started_at=row.started_at,
        stopped_at=row.stopped_at,
        ended_at=row.ended_at,
        failure=_failure_from(row),
        exit_code=row.exit_code,
        next_task=row.next_task,
        running=row.running,
        succeeded=row.succeeded,
        failed=row.failed,
        cancelled=row.cancelled,
    )


def spec_values(spec: JobSpec) -> Values:
    return {"name": spec.name, "summary": _summary(spec.steps[-1]) if spec.steps else "", "spec": to_json(spec)}


def attempt_values(attempt: Attempt) -> Values:
    return {
        "state": attempt.state.value,
        "node": attempt.node,
        "pid": attempt.pid,
        "assigned_at": attempt.assigned_at,
        "started_at": attempt.started_at,
        "ended_at": attempt.ended_at,
        "exit_code": attempt.exit_code,
        "signal": attempt.signal,
        **_failure_values(attempt.failure),
    }


def attempt_from(row: Any) -> Attempt:
    return Attempt(
        id=AttemptId(row.job_id, row.task_index, row.number),
        state=TaskState(row.state),
        node=row.node,
        pid=row.pid,
        assigned_at=row.assigned_at,
        started_at=row.started_at,
        ended_at=row.ended_at,
        exit_code=row.exit_code,
        signal=row.signal,
        failure=_failure_from(row),
    )


def event_values(event: Event) -> Values:
    job_id, task_index, attempt = event.attempt_id if isinstance(event, TaskEvent) else (event.job_id, None, None)
    return {
        "time": event.time,
        "job_id": job_id,
        "task_index": task_index,
        "attempt": attempt,
        "type": event.type.value,
        "state": event.state.value,
        "message": event.message,
        "failures": event.failures,
        **_failure_values(event.failure),
    }


def event_from(row: Any) -> Event:
    details = (row.message, row.failures, _failure_from(row))
    if row.task_index is None:
        return JobEvent(JobEventType(row.type), row.time, row.job_id, JobState(row.state), *details)
    attempt_id = AttemptId(row.job_id, row.task_index, row.attempt)
    return TaskEvent(TaskEventType(row.type), row.time, attempt_id, TaskState(row.state), *details)


def _failure_values(failure: Failure | None) -> Values:
    if failure is None:
        return {"failure_kind": None, "failure_message": None}
    return {"failure_kind": failure.kind.value, "failure_message": failure.message}


def _failure_from(row: Any) -> Failure | None:
    return Failure(FailureKind(row.failure_kind), row.failure_message) if row.failure_kind else None


def _summary(step: Step) -> str:
    if step.script:
        lines = (line.strip() for line in step.script[: 20 * _SUMMARY_LENGTH].splitlines())
        text = "; ".join(line for line in lines if line and not line.startswith("#"))
    else:
        text = shlex.join(word[:_SUMMARY_LENGTH] for word in step.command[:_SUMMARY_LENGTH] or [step.script_path])
    text = text.encode(errors="surrogateescape").decode(errors="replace")
    return text if len(text) <= _SUMMARY_LENGTH else f"{text[: _SUMMARY_LENGTH - 3]}..."
