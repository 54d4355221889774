"""Converts jobs, tasks, attempts and events to the messages of replies. `x_to` makes a message, `x_from` reads one."""

from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any, TypeVar

from batchctl.app.jobs.tasks import Task
from batchctl.compat.qwak import events as qwak
from batchctl.core.controllers.pools import PoolState
from batchctl.core.controllers.service_requests import ServiceState
from batchctl.core.inputs.nodes import NodeState
from batchctl.core.model.declared import FireOutcome
from batchctl.core.model.events import Event, JobEvent, JobEventType, ServiceEvent, ServiceEventType, TaskEvent
from batchctl.core.model.principal import Role
from batchctl.core.model.records import Attempt, Failure, FailureKind, Phase, PhaseKind, phases_of
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.core.scheduler.wait_reasons import WaitKind, WaitReason
from batchctl.errors import Invalid
from batchctl.spec.wire import duration_to, env_to, shape_to, time_to
from batchctl.store.notifiers import NoticeType, NotifierState
from batchctl.store.reader import FailureGroup, JobView
from batchctl.v1 import (
    event_pb2,
    job_pb2,
    node_service_pb2,
    notifier_service_pb2,
    pool_service_pb2,
    schedule_service_pb2,
    service_service_pb2,
    token_service_pb2,
)
from batchctl.v1.spec_pb2 import JobSpec
from batchctl.wire_text import to_wire

_Member = TypeVar("_Member", bound=Enum)


def _wire_values(ours: type[_Member], theirs: Any, prefix: str) -> dict[_Member, Any]:
    """Maps each member of our enum to the proto's value of the same name."""
    return {member: theirs.Value(f"{prefix}_{member.name}") for member in ours}


JOB_STATES = _wire_values(JobState, job_pb2.JobState, "JOB_STATE")
TASK_STATES = _wire_values(TaskState, job_pb2.TaskState, "TASK_STATE")
NODE_STATES = _wire_values(NodeState, node_service_pb2.NodeState, "NODE_STATE")
POOL_STATES = _wire_values(PoolState, pool_service_pb2.PoolState, "POOL_STATE")
SERVICE_STATES = _wire_values(ServiceState, service_service_pb2.ServiceState, "SERVICE_STATE")
_SERVICE_EVENTS = _wire_values(ServiceEventType, event_pb2.ServiceEventType, "SERVICE_EVENT_TYPE")
ROLES = _wire_values(Role, token_service_pb2.Role, "ROLE")
NOTIFIER_STATES = _wire_values(NotifierState, notifier_service_pb2.NotifierState, "NOTIFIER_STATE")
NOTICE_TYPES = _wire_values(NoticeType, notifier_service_pb2.NoticeType, "NOTICE_TYPE")
FAILURE_KINDS = _wire_values(FailureKind, job_pb2.FailureKind, "FAILURE_KIND")
WAIT_KINDS = _wire_values(WaitKind, job_pb2.WaitKind, "WAIT_KIND")
PHASE_KINDS = _wire_values(PhaseKind, job_pb2.PhaseKind, "PHASE_KIND")
FIRE_OUTCOMES = _wire_values(FireOutcome, schedule_service_pb2.FireOutcome, "FIRE_OUTCOME")


def states_from(field: str, given: Collection[int], known: Mapping[_Member, int]) -> list[_Member]:
    if unknown := set(given) - set(known.values()):
        raise Invalid(field, f"{min(unknown)} is not a state.")
    return [ours for ours, theirs in known.items() if theirs in given]


def role_from(given: int) -> Role:
    for role, value in ROLES.items():
        if value == (given or token_service_pb2.ROLE_READ_WRITE):
            return role
    raise Invalid("role", f"{given} is not a role.")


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
        retried_by=job.retried_by,
        unneeded=job.is_unneeded,
        warning=job.warning or "",
        redacted=view.is_redacted,
        spec=JobSpec(resources=shape_to(job.policy.shape)) if view.is_redacted else None,
        schedule=job.policy.schedule,
        awaits_inputs=job.policy.awaits_inputs,
        pipeline_id=job.policy.membership.pipeline_id if job.policy.membership else None,
        wait_reason=wait_reason_to(wait_reason),
        held=job.policy.held and not job.state.is_final,
    )


def wait_reason_to(reason: WaitReason | None) -> job_pb2.WaitReason | None:
    return job_pb2.WaitReason(kind=WAIT_KINDS[reason.kind], message=reason.message) if reason else None


def task_to(task: Task) -> job_pb2.Task:
    return job_pb2.Task(
        job_id=task.job_id,
        task_index=task.index,
        state=TASK_STATES[task.state],
        input=task.input and to_wire(task.input),
        env=env_to(task.env),
        latest_attempt=attempt_to(task.attempt) if task.attempt else None,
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
        phases=map(_phase_to, phases_of(attempt)),
        peak_memory=attempt.peak_memory,
        cpu_time=duration_to(attempt.cpu_time),
        peak_gpu_memory=attempt.peak_gpu_memory,
        gpu_utilization=attempt.gpu_utilization,
        result=attempt.result or "",
        restart_count=attempt.restarts,
    )


def event_to(sequence: int, event: Event) -> event_pb2.Event:
    envelope = event_pb2.Event(sequence=sequence, time=time_to(event.time), failure=failure_to(event.failure))
    if event.by is not None:
        envelope.caused_by = event.by or "the server"
    if isinstance(event, TaskEvent):
        envelope.job_id, envelope.task_index, envelope.attempt = event.attempt_id
        envelope.task_state = TASK_STATES[event.state]
        envelope.task.CopyFrom(qwak.task_event_to(event))
    elif isinstance(event, ServiceEvent):
        envelope.service.type = _SERVICE_EVENTS[event.type]
        envelope.service.name, envelope.service.message = event.name, event.message
    elif isinstance(event, JobEvent):
        envelope.job_id, envelope.job_state = event.job_id, JOB_STATES[event.state]
        envelope.job.CopyFrom(qwak.job_event_to(event))
        envelope.final = event.type is JobEventType.ENDED
    else:
        envelope.pool_name, envelope.pool_message = event.rules.name, event.message
        envelope.pool.CopyFrom(qwak.pool_event_to(event))
    return envelope


def failure_group_to(group: FailureGroup) -> job_pb2.FailureGroup:
    return job_pb2.FailureGroup(
        failure=failure_to(group.failure),
        task_count=group.task_count,
        task_indexes=group.task_indexes,
        mixed_errors=group.has_mixed_errors,
    )


def failure_to(failure: Failure | None) -> job_pb2.Failure | None:
    if failure is None:
        return None
    return job_pb2.Failure(kind=FAILURE_KINDS[failure.kind], message=failure.message, in_setup=failure.in_setup)


def _phase_to(phase: Phase) -> job_pb2.Phase:
    return job_pb2.Phase(kind=PHASE_KINDS[phase.kind], start_time=time_to(phase.start), end_time=time_to(phase.end))
