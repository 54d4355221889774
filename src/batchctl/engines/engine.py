"""The protocol between `app` and an engine."""

import socket
from collections.abc import Collection, Sequence
from typing import Protocol

from msgspec import Struct

from batchctl.core.model.cluster import Cluster, Demand
from batchctl.core.model.decision import Order
from batchctl.core.model.records import Attempt, AttemptId, Slot
from batchctl.core.model.reports import Report
from batchctl.engines.gateway import Answerer
from batchctl.engines.sampling import Sample, Target
from batchctl.runner.protocol import Launch


class Assignment(Struct, frozen=True):
    """The part of a start that differs between the attempts of a job."""

    attempt_id: AttemptId
    slot: Slot
    env: dict[str, str]  # overrides the launch's, and is overridden by a step's
    identity: dict[str, str]  # the variables that nothing overrides
    log: str
    output: str  # its path below the launch's `output_dir`
    hosts: tuple[str, ...] = ()  # the addresses of its gang, which the engine fills in
    upcoming_input: str = ""  # of the task that will probably follow it, if that has to be fetched
    is_prefetched: bool = False  # Its slot is still in use.


class Listener(Protocol):
    """What an engine needs of the server: it takes the engine's reports, and answers its questions."""

    answer_transfer: Answerer

    def on_report(self, report: Report) -> None: ...

    def on_log_grew(self, attempt_id: AttemptId) -> None: ...

    def on_cluster(self, cluster: Cluster) -> None: ...

    def demand(self) -> list[Demand]:
        """The waiting work for which an autoscaler could add nodes."""

    def os_user_of(self, job_id: int) -> str | None:
        """The OS user as whom the job runs. None for the server's own, and if the job has ended."""

    def is_prefetched(self, attempt_id: AttemptId) -> bool:
        """Whether the attempt was sent to a slot that was still in use, and is not known to have begun."""


class Engine(Protocol):
    """Runs attempts on nodes: `local.engine.LocalEngine` or `ray.engine.RayEngine`.

    Its methods return at once and never fail. Results and errors reach the listener as reports.
    """

    @property
    def cluster(self) -> Cluster: ...

    async def open(self, listener: Listener) -> None:
        """Finds what earlier servers left running. Raises CannotServe if it cannot take that over."""

    def reconcile(self, attempt_ids: Collection[AttemptId]) -> None:
        """Reports again on these attempts, which the store records as being on nodes, and on every result
        that is not acknowledged. Each of them is then adopted, ended, or known not to have started."""

    def start(self, launch: Launch, assignments: Sequence[Assignment]) -> None:
        """Each attempt begins when those before it in its slot have ended.

        An attempt whose slot belongs to a pool's worker goes to that worker, or is reported as unstarted.
        """

    def execute(self, order: Order) -> None:
        """An attempt that is stopped or recalled before it has begun is reported as unstarted."""

    def acknowledge(self, attempt_ids: Collection[AttemptId]) -> None:
        """Says that the results of these attempts are committed, so their runners may forget them."""

    def watch_log(self, attempt_id: AttemptId, size: int) -> None:
        """Asks for one `on_log_grew`, as soon as the attempt's log is longer than `size`. For -1 that is at once.

        If the log has been deleted, what it held is first marked as a gap.
        """

    async def erase_logs(self) -> None:
        """Returns when the journals in the home have nothing left of what the acknowledged attempts printed."""

    async def sample(self, attempts: Collection[Attempt], with_processes: bool) -> dict[AttemptId, Sample]:
        """Measures the attempts' GPUs, and perhaps their processes. It leaves out those that it cannot reach.

        `attempts` must include all that have GPUs. Other programs that use a GPU are reported with the cluster.
        """

    def watch_gpus(self, is_watched: bool) -> None:
        """Says whether samples come every second. While they do not, what the last one found is stale."""

    def connect(self, attempt_id: AttemptId, end: socket.socket) -> None:
        """Hands one end of a socket pair to the attempt's runner, or closes it if there is no runner to take it.

        The bytes are `runner.streams.frames`. An engine keeps them in order, and passes on back-pressure.
        """

    async def close(self) -> None:
        """Detaches from the attempts, which keep running."""


def target_of(attempt: Attempt) -> Target:
    return Target(pid=attempt.pid, gpus=list(attempt.slot.gpus if attempt.slot else ()))


def by_worker(assignments: Sequence[Assignment]) -> dict[AttemptId, list[Assignment]]:
    """Groups the tasks of a pool by their worker."""
    groups: dict[str, list[Assignment]] = {}
    for assignment in assignments:
        groups.setdefault(assignment.slot.worker or "", []).append(assignment)
    return {AttemptId.parse(worker): tasks for worker, tasks in groups.items()}
