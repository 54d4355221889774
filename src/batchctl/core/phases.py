"""The phases of an attempt, worked out from the times in its record."""

from enum import StrEnum, auto
from typing import NamedTuple

from batchctl.core.records import Attempt


class PhaseKind(StrEnum):
    ASSIGNED = auto()
    PULL = auto()
    SETUP = auto()
    RUN = auto()
    STOPPING = auto()
    COLLECTING = auto()


class Phase(NamedTuple):
    kind: PhaseKind
    start: float
    end: float | None  # None while it lasts


def phases_of(attempt: Attempt) -> list[Phase]:
    """Those that have begun, in order. Each ends where the next starts."""
    ready_at = attempt.started_at if attempt.pull_started_at is None else attempt.pulled_at
    starts = {
        PhaseKind.ASSIGNED: attempt.assigned_at,
        PhaseKind.PULL: attempt.pull_started_at,
        PhaseKind.SETUP: None if attempt.set_up_at == ready_at else ready_at,
        PhaseKind.RUN: attempt.set_up_at,
        PhaseKind.STOPPING: attempt.stopped_at,
        PhaseKind.COLLECTING: attempt.collecting_at,
    }
    begun = {kind: start for kind, start in starts.items() if start is not None}
    ends = [*list(begun.values())[1:], attempt.ended_at]
    return list(map(Phase, begun, begun.values(), ends))
