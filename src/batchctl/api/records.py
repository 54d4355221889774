"""Jobs, attempts and events, from `core` to the wire. Enum members have the same names on both sides."""

import math
from enum import Enum
from typing import Any

from batchctl.api.specs import env_to
from batchctl.api.times import duration_to, time_to
from batchctl.app.tasks import Task
from batchctl.core.events import Event, JobEvent, JobEventType, PoolEvent, PoolEventType, TaskEventType
from batchctl.core.explain import WaitKind, WaitReason
from batchctl.core.nodes import NodeState
from batchctl.core.pools import PoolState
from batchctl.core.records import Attempt, Failure, FailureKind
from batchctl.core.spec import MILLI
from batchctl.core.states import JobState, TaskState
from batchctl.ostext import to_wire
from batchctl.store.tokens import Role
from batchctl.store.views import FailureGroup, JobView
from batchctl.v1 import event_pb2, job_pb2, node_service_pb2, pool_service_pb2, token_service_pb2


def _wire_values(ours: type[Enum], theirs: Any, prefix: str) -> dict[Any, Any]:
    return {member: theirs.Value(f"{prefix}_{member.name}") for member in ours}


JOB_STATES = _wire_values(JobState, job_pb2.JobState, "JOB_STATE")
TASK_STATES = _wire_values(TaskState, job_pb2.TaskState, "TASK_STATE")
NODE_STATES = _wire_values(NodeState, node_service_pb2.NodeState, "NODE_STATE")
POOL_STATES = _wire_values(PoolState, pool_service_pb2.PoolState, "POOL_STATE")
ROLES = _wire_values(Role, token_service_pb2.Role, "ROLE")
_FAILURE_KINDS = _wire_values(FailureKind, job_pb2.FailureKind, "FAILURE_KIND")
_WAIT_KINDS = _wire_values(WaitKind, job_pb2.WaitKind, "WAIT_KIND")
_JOB_EVENT_TYPES = _wire_values(JobEventType, event_pb2.JobEventType, "JOB_EVENT_TYPE")
_TASK_EVENT_TYPES = _wire_values(TaskEventType, event_pb2.TaskEventType, "TASK_EVENT_TYPE")
_POOL_EVENT_TYPES = _wire_values(PoolEventType, event_pb2.WarmupEventType, "WARMUP_EVENT_TYPE")
_MIB = 1024**2
_QWAK_CODES = {
    FailureKind.CRASH_LOOP: event_pb2.TASK_FAILURE_CODE_CRASH_LOOP,
    FailureKind.LOST: event_pb2.TASK_FAILURE_CODE_LOST,
    FailureKind.UNSCHEDULABLE: event_pb2.TASK_FAILURE_CODE_UNSCHEDULABLE,
    FailureKind.MEMORY_LIMIT: event_pb2.TASK_FAILURE_CODE_MEMORY_LIMIT,
    FailureKind.COULD_NOT_START: event_pb2.TASK_FAILURE_CODE_COULD_NOT_START,
    FailureKind.NO_RUNTIME: event_pb2.TASK_FAILURE_CODE_COULD_NOT_START,
    FailureKind.CONTAINER_GONE: event_pb2.TASK_FAILURE_CODE_CONTAINER_GONE,
    FailureKind.IMAGE_NOT_FOUND: event_pb2.TASK_FAILURE_CODE_IMAGE_NOT_FOUND,
    FailureKind.REGISTRY_RATE_LIMIT: event_pb2.TASK_FAILURE_CODE_REGISTRY_RATE_LIMIT,
}


def job_to(view: JobView, wait_reason: WaitReason | None) -> job_pb2.Job:
    job = view.job
    return job_pb2.Job(
        job_id=job.id,
        name=view.name,
        user=job.user,
        state=JOB_STATES[job.state],
        failure=failure_to(job.failure),
        exit_code=job.exit_code,
        tasks=job_pb2.TaskCounts(
            total=job.total,
            waiting=job.unfinished - job.running,
            running=job.running,
            succeeded=job.succeeded,
            failed=job.failed,
            cancelled=job.cancelled,
            retried=job.retried,
        ),
        summary=view.summary,
        labels=view.labels,
        create_time=time_to(job.created_at),
        start_time=time_to(job.started_at),
        end_time=time_to(job.ended_at),
        retry_of=job.retry_of,
        pipeline_id=job.policy.membership.pipeline_id if job.policy.membership else None,
        wait_reason=wait_reason_to(wait_reason),
        held=job.policy.held and not job.state.is_final,
    )


def wait_reason_to(reason: WaitReason | None) -> job_pb2.WaitReason | None:
    return job_pb2.WaitReason(kind=_WAIT_KINDS[reason.kind], message=reason.message) if reason else None


def task_to(task: Task) -> job_pb2.Task:
    return job_pb2.Task(
        job_id=task.job_id,
        task_index=task.index,
        state=TASK_STATES[task.state],
        input=task.input and to_wire(task.input),
        env=env_to(task.env),
        attempt=attempt_to(task.attempt) if task.attempt else None,
    )


def attempt_to(attempt: Attempt) -> job_pb2.Attempt:
    return job_pb2.Attempt(
        job_id=attempt.id.job_id,
        task_index=attempt.id.task_index,
        attempt=attempt.id.number,
        state=TASK_STATES[attempt.state],
        failure=failure_to(attempt.failure),
        exit_code=attempt.exit_code,
        signal=attempt.signal,
        node=attempt.slot.node if attempt.slot else "",
        gpu_ids=attempt.slot.gpus if attempt.slot else (),
        pid=attempt.pid,
        assign_time=time_to(attempt.assigned_at),
        start_time=time_to(attempt.started_at),
        end_time=time_to(attempt.ended_at),
        retry_time=time_to(attempt.not_before),
        phases=_phases_of(attempt),
        peak_memory=attempt.peak_memory,
        cpu_time=duration_to(attempt.cpu_time),
    )


def failure_group_to(group: FailureGroup) -> job_pb2.FailureGroup:
    failure = failure_to(group.failure)
    return job_pb2.FailureGroup(failure=failure, task_count=group.task_count, task_indexes=group.task_indexes)


def event_to(sequence: int, event: Event) -> event_pb2.Event:
    envelope = event_pb2.Event(sequence=sequence, time=time_to(event.time), failure=failure_to(event.failure))
    if isinstance(event, PoolEvent):
        envelope.pool, envelope.pool_message = event.rules.name, event.message
        envelope.warmup.CopyFrom(_warmup_to(event))
        return envelope
    detail: event_pb2.JobEvent | event_pb2.TaskEvent
    if isinstance(event, JobEvent):
        envelope.job_id, envelope.job_state = event.job_id, JOB_STATES[event.state]
        detail = envelope.job
        detail.type = _JOB_EVENT_TYPES[event.type]
    else:
        envelope.job_id, task_index, envelope.attempt = event.attempt_id
        envelope.task_state = TASK_STATES[event.state]
        detail = envelope.task
        detail.type, detail.task_id, detail.delay = _TASK_EVENT_TYPES[event.type], str(task_index), event.delay
        if event.failure:
            detail.failure_reason.code = _QWAK_CODES.get(event.failure.kind, event_pb2.TASK_FAILURE_CODE_OTHER)
            detail.failure_reason.details = event.failure.message
    detail.job_id, detail.failures = str(envelope.job_id), event.failures
    detail.message = event.message or envelope.failure.message
    return envelope


def _warmup_to(event: PoolEvent) -> event_pb2.WarmupEvent:
    shape, rules, resources = event.shape, event.rules, event_pb2.WorkerResources()
    if shape.gpu_milli:
        resources.gpu.amount = math.ceil(shape.gpu_milli / MILLI)
    else:
        resources.cpu.cpus, resources.cpu.memory_units = shape.cpu_milli / MILLI, 1
        resources.cpu.memory_amount = min(math.ceil(shape.memory / _MIB), 2**31 - 1)
    timeout = math.ceil(rules.idle_timeout or 0)
    return event_pb2.WarmupEvent(
        type=_POOL_EVENT_TYPES[event.type],
        failures=event.failures,
        size=event_pb2.WarmupSize(workers=event.size, timeout_seconds=timeout, resources=resources),
        model=event_pb2.ModelIdentifier(model_id=rules.model_id, build_id=rules.build_id, user_id=event.user),
    )


def _phases_of(attempt: Attempt) -> list[job_pb2.Phase]:
    ready_at = attempt.started_at if attempt.pull_started_at is None else attempt.pulled_at
    starts = {
        job_pb2.PHASE_KIND_ASSIGNED: attempt.assigned_at,
        job_pb2.PHASE_KIND_PULL: attempt.pull_started_at,
        job_pb2.PHASE_KIND_SETUP: None if attempt.set_up_at == ready_at else ready_at,
        job_pb2.PHASE_KIND_RUN: attempt.set_up_at,
        job_pb2.PHASE_KIND_STOPPING: attempt.stopped_at,
        job_pb2.PHASE_KIND_COLLECTING: attempt.collecting_at,
    }
    begun = {kind: start for kind, start in starts.items() if start is not None}
    ends = [*list(begun.values())[1:], attempt.ended_at]
    return [
        job_pb2.Phase(kind=kind, start_time=time_to(start), end_time=time_to(end))
        for (kind, start), end in zip(begun.items(), ends, strict=False)
    ]


def failure_to(failure: Failure | None) -> job_pb2.Failure | None:
    if failure is None:
        return None
    return job_pb2.Failure(kind=_FAILURE_KINDS[failure.kind], message=failure.message, in_setup=failure.in_setup)
