"""The protocol between `app` and an engine."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from batchctl.core.records import AttemptId
from batchctl.core.reports import Report
from batchctl.core.spec import Shape, Step


@dataclass(frozen=True, slots=True)
class Launch:
    """All that a node needs to run one attempt."""

    attempt_id: AttemptId
    steps: tuple[Step, ...]
    env: Mapping[str, str]
    workdir: str
    umask: int
    limits: Mapping[str, int]
    grace: float
    log: str


class Listener(Protocol):
    def on_report(self, report: Report) -> None: ...

    def on_log_grew(self, attempt_id: AttemptId) -> None: ...


class Engine(Protocol):
    """Its methods return at once and never fail. What comes of them reaches the listener."""

    @property
    def nodes(self) -> Mapping[str, Shape]: ...

    async def open(self, listener: Listener) -> None:
        """Finds what earlier servers left running. Raises CannotServe if it cannot take that over."""

    def reconcile(self, attempt_ids: Collection[AttemptId]) -> None:
        """Reports afresh on these attempts, which the store holds to be on nodes, and on every result
        that is not acknowledged. Each of them ends up adopted, ended, or proved unstarted."""

    def start(self, launch: Launch) -> None: ...

    def stop(self, attempt_id: AttemptId) -> None: ...

    def acknowledge(self, attempt_id: AttemptId) -> None: ...

    def watch_log(self, attempt_id: AttemptId, size: int) -> None:
        """Asks for one `on_log_grew`, as soon as the attempt's log is longer than `size`."""

    async def close(self) -> None:
        """Lets go of the attempts, which keep running."""
