"""The values that our enums have on the wire. Members have the same names on both sides."""

from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any, TypeVar

from batchctl.core.errors import Invalid
from batchctl.core.events import JobEventType, PoolEventType, TaskEventType
from batchctl.core.nodes import NodeState
from batchctl.core.phases import PhaseKind
from batchctl.core.pools import PoolState
from batchctl.core.records import FailureKind
from batchctl.core.scheduling.wait_reasons import WaitKind
from batchctl.core.transitions import JobState, TaskState
from batchctl.store.tokens import Role
from batchctl.v1 import event_pb2, job_pb2, node_service_pb2, pool_service_pb2, token_service_pb2

_Member = TypeVar("_Member", bound=Enum)


def _wire_values(ours: type[_Member], theirs: Any, prefix: str) -> dict[_Member, Any]:
    return {member: theirs.Value(f"{prefix}_{member.name}") for member in ours}


JOB_STATES = _wire_values(JobState, job_pb2.JobState, "JOB_STATE")
TASK_STATES = _wire_values(TaskState, job_pb2.TaskState, "TASK_STATE")
NODE_STATES = _wire_values(NodeState, node_service_pb2.NodeState, "NODE_STATE")
POOL_STATES = _wire_values(PoolState, pool_service_pb2.PoolState, "POOL_STATE")
ROLES = _wire_values(Role, token_service_pb2.Role, "ROLE")
FAILURE_KINDS = _wire_values(FailureKind, job_pb2.FailureKind, "FAILURE_KIND")
WAIT_KINDS = _wire_values(WaitKind, job_pb2.WaitKind, "WAIT_KIND")
PHASE_KINDS = _wire_values(PhaseKind, job_pb2.PhaseKind, "PHASE_KIND")
JOB_EVENT_TYPES = _wire_values(JobEventType, event_pb2.JobEventType, "JOB_EVENT_TYPE")
TASK_EVENT_TYPES = _wire_values(TaskEventType, event_pb2.TaskEventType, "TASK_EVENT_TYPE")
POOL_EVENT_TYPES = _wire_values(PoolEventType, event_pb2.WarmupEventType, "WARMUP_EVENT_TYPE")


def states_from(field: str, given: Collection[int], known: Mapping[_Member, int]) -> list[_Member]:
    if unknown := set(given) - set(known.values()):
        raise Invalid(field, f"{min(unknown)} is not a state.")
    return [ours for ours, theirs in known.items() if theirs in given]


def role_from(given: int) -> Role:
    for role, value in ROLES.items():
        if value == (given or token_service_pb2.ROLE_READ_WRITE):
            return role
    raise Invalid("role", f"{given} is not a role.")
