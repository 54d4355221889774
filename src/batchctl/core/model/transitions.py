"""The states of jobs and attempts, and every legal move between them.

A final state is one with no way out. It is reached only when the processes are gone. Why a job waits or
is being stopped is data on the job, not a state.
"""

from collections.abc import Mapping
from enum import StrEnum, auto
from functools import cached_property
from typing import TypeVar


class JobState(StrEnum):
    CREATED = auto()
    QUEUED = auto()
    RUNNING = auto()
    CANCELLING = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    CANCELLED = auto()

    @cached_property
    def is_final(self) -> bool:
        return not JOB_MOVES[self]


class TaskState(StrEnum):
    """The state of an attempt. A task is in the state of its latest attempt, and PENDING without one."""

    PENDING = auto()
    ASSIGNED = auto()
    RUNNING = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    CANCELLED = auto()

    @cached_property
    def is_final(self) -> bool:
        return not TASK_MOVES[self]

    @cached_property
    def is_on_node(self) -> bool:
        return self is TaskState.ASSIGNED or self is TaskState.RUNNING


JOB_MOVES: Mapping[JobState, tuple[JobState, ...]] = {
    JobState.CREATED: (JobState.QUEUED, JobState.FAILED, JobState.CANCELLED),
    # A job succeeds without running if its inputs are listed at its start, and none is left to process.
    JobState.QUEUED: (JobState.RUNNING, JobState.CANCELLING, JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED),
    JobState.RUNNING: (JobState.CANCELLING, JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED),
    JobState.CANCELLING: (JobState.CANCELLED,),
    JobState.SUCCEEDED: (),
    JobState.FAILED: (),
    JobState.CANCELLED: (),
}

TASK_MOVES: Mapping[TaskState, tuple[TaskState, ...]] = {
    TaskState.PENDING: (TaskState.ASSIGNED, TaskState.CANCELLED),
    TaskState.ASSIGNED: (TaskState.PENDING, TaskState.RUNNING, TaskState.FAILED, TaskState.CANCELLED),
    TaskState.RUNNING: (TaskState.SUCCEEDED, TaskState.FAILED, TaskState.CANCELLED),
    TaskState.SUCCEEDED: (),
    TaskState.FAILED: (),
    TaskState.CANCELLED: (),
}


class IllegalMove(Exception):
    """A transition that is not allowed, which is a bug.

    It is raised before the state changes, so it is never stored.
    """


_State = TypeVar("_State", JobState, TaskState)


def check_move(moves: Mapping[_State, tuple[_State, ...]], old: _State, new: _State) -> None:
    if new is not old and new not in moves[old]:
        raise IllegalMove(f"{old!r} cannot become {new!r}")
