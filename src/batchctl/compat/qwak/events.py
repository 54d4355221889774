"""Translates `core`'s events into Qwak's messages, which the wire carries in an envelope of ours."""

import math

from batchctl.core.model.events import JobEvent, JobEventType, PoolEvent, PoolEventType, TaskEvent, TaskEventType
from batchctl.core.model.records import FailureKind
from batchctl.spec.spec import MILLI
from batchctl.v1 import event_pb2 as pb

_MIB = 1024**2
_QWAK_MIB = 1  # its number for that unit
_JOB_TYPES = {
    JobEventType.SUBMITTED: pb.JOB_EVENT_TYPE_COMMITTED,
    JobEventType.ADMITTED: pb.JOB_EVENT_TYPE_PREPARED,
    JobEventType.QUEUED: pb.JOB_EVENT_TYPE_TASKS_CREATED,
    JobEventType.STARTED: pb.JOB_EVENT_TYPE_CHECK_FINISHED,
    JobEventType.HELD: pb.JOB_EVENT_TYPE_CHECK_FINISHED,
    JobEventType.RELEASED: pb.JOB_EVENT_TYPE_CHECK_FINISHED,
    JobEventType.UPDATED: pb.JOB_EVENT_TYPE_CHECK_FINISHED,
    JobEventType.STOPPING: pb.JOB_EVENT_TYPE_CANCELLED,
    JobEventType.TIMED_OUT: pb.JOB_EVENT_TYPE_CHECK_TIMEOUT,
    JobEventType.ENDED: pb.JOB_EVENT_TYPE_CHECK_FINISHED,
    JobEventType.CLEANED_UP: pb.JOB_EVENT_TYPE_CLEANUP,
    JobEventType.DELETED: pb.JOB_EVENT_TYPE_CLEANUP,
}
_TASK_TYPES = {
    TaskEventType.ASSIGNED: pb.TASK_EVENT_TYPE_START,
    TaskEventType.STARTED: pb.TASK_EVENT_TYPE_RUNNING,
    TaskEventType.ADOPTED: pb.TASK_EVENT_TYPE_CHECK_STATUS,
    TaskEventType.REQUEUED: pb.TASK_EVENT_TYPE_CHECK_STATUS,
    TaskEventType.EXEC: pb.TASK_EVENT_TYPE_CHECK_STATUS,
    TaskEventType.SUCCEEDED: pb.TASK_EVENT_TYPE_FINISHED,
    TaskEventType.FAILED: pb.TASK_EVENT_TYPE_FAILED,
    TaskEventType.CANCELLED: pb.TASK_EVENT_TYPE_CLEANUP,
}
_POOL_TYPES = {
    PoolEventType.CREATED: pb.WARMUP_EVENT_TYPE_COMMITTED,
    PoolEventType.RESIZED: pb.WARMUP_EVENT_TYPE_COMMITTED,
    PoolEventType.WOKEN: pb.WARMUP_EVENT_TYPE_COMMITTED,
    PoolEventType.SLEPT: pb.WARMUP_EVENT_TYPE_CANCEL,
    PoolEventType.STOPPED: pb.WARMUP_EVENT_TYPE_CANCEL,
    PoolEventType.REMOVED: pb.WARMUP_EVENT_TYPE_CANCEL,
}
_QWAK_CODES = {
    FailureKind.CRASH_LOOP: pb.TASK_FAILURE_CODE_CRASH_LOOP,
    FailureKind.LOST: pb.TASK_FAILURE_CODE_LOST,
    FailureKind.UNSCHEDULABLE: pb.TASK_FAILURE_CODE_UNSCHEDULABLE,
    FailureKind.MEMORY_LIMIT: pb.TASK_FAILURE_CODE_MEMORY_LIMIT,
    FailureKind.COULD_NOT_START: pb.TASK_FAILURE_CODE_COULD_NOT_START,
    FailureKind.NO_RUNTIME: pb.TASK_FAILURE_CODE_COULD_NOT_START,
    FailureKind.CONTAINER_GONE: pb.TASK_FAILURE_CODE_CONTAINER_GONE,
    FailureKind.IMAGE_NOT_FOUND: pb.TASK_FAILURE_CODE_IMAGE_NOT_FOUND,
    FailureKind.REGISTRY_RATE_LIMIT: pb.TASK_FAILURE_CODE_REGISTRY_RATE_LIMIT,
}


def job_event_to(event: JobEvent) -> pb.JobEvent:
    return pb.JobEvent(
        type=_JOB_TYPES[event.type], job_id=str(event.job_id), failures=event.failures, message=_message_of(event)
    )


def task_event_to(event: TaskEvent) -> pb.TaskEvent:
    message = pb.TaskEvent(
        type=_TASK_TYPES[event.type],
        job_id=str(event.job_id),
        task_id=str(event.attempt_id.task_index),
        failures=event.failures,
        message=_message_of(event),
        delay=event.delay,
    )
    if event.failure:
        message.failure_reason.code = _QWAK_CODES.get(event.failure.kind, pb.TASK_FAILURE_CODE_OTHER)
        message.failure_reason.details = event.failure.message
    return message


def pool_event_to(event: PoolEvent) -> pb.WarmupEvent:
    shape, rules, resources = event.shape, event.rules, pb.WorkerResources()
    if shape.gpu_milli:
        resources.gpu.amount = math.ceil(shape.gpu_milli / MILLI)
    else:
        resources.cpu.cpus, resources.cpu.memory_units = shape.cpu_milli / MILLI, _QWAK_MIB
        resources.cpu.memory_amount = min(math.ceil(shape.memory / _MIB), 2**31 - 1)
    timeout = math.ceil(rules.idle_timeout or 0)
    return pb.WarmupEvent(
        type=_POOL_TYPES[event.type],
        failures=event.failures,
        size=pb.WarmupSize(workers=event.size, timeout_seconds=timeout, resources=resources),
        model=pb.ModelIdentifier(model_id=rules.model_id, build_id=rules.build_id, user_id=event.user),
    )


def _message_of(event: JobEvent | TaskEvent) -> str:
    return event.message or (event.failure.message if event.failure else "")
