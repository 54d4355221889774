"""The nodes as an engine reports them, and the demand for more nodes that it passes to an autoscaler."""

from collections.abc import Iterable

from msgspec import Struct

from batchctl.spec.spec import MILLI, Shape

NOTHING = Shape(cpu_milli=0)


class Capacity(Struct, frozen=True):
    """What one node offers."""

    cpu_milli: int
    memory: int = 0
    gpus: tuple[str, ...] = ()

    @property
    def shape(self) -> Shape:
        return Shape(self.cpu_milli, self.memory, len(self.gpus) * MILLI)


class Drain(Struct, frozen=True):
    """A node gets no new work, and what still runs there at the deadline is moved away."""

    deadline: float | None = None

    def is_due(self, now: float) -> bool:
        return self.deadline is not None and self.deadline <= now

    def or_earlier(self, other: "Drain | None") -> "Drain":
        """Of the two drains, the one whose deadline comes first."""
        if other is None or other.deadline is None:
            return self
        return self if self.deadline is not None and self.deadline <= other.deadline else other


class GpuProcess(Struct, frozen=True):
    pid: int
    user: str  # empty if the process is hidden from us

    def __str__(self) -> str:
        return f"pid {self.pid} of {self.user}" if self.user else f"pid {self.pid}"


class Gpu(Struct, frozen=True):
    """What the driver last said of one GPU."""

    model: str = ""
    memory: int = 0  # 0 if that is not known
    free_memory: int = 0
    task_memory: int = 0  # what our own tasks hold
    outside: tuple[GpuProcess, ...] = ()  # processes that use the GPU, and belong to no task that was granted it
    is_stale: bool = False  # These figures are old, so the GPU is granted only after the next sample.


class Node(Struct, frozen=True):
    capacity: Capacity
    labels: dict[str, str] = {}
    taken: Shape = NOTHING  # by other users of the cluster, not by batchctl
    drain: Drain | None = None  # one that the engine has begun, as before a cloud takes the node back
    is_dead: bool = False
    gpus: dict[str, Gpu] = {}  # by id, for the GPUs that the driver has described


class Scaling(Struct, frozen=True):
    """How an autoscaler has answered the demand."""

    starting: int = 0  # nodes
    # Each is a shape and a number of slots, for which the autoscaler cannot add capacity at once.
    infeasible: frozenset[tuple[Shape, int]] = frozenset()


class Cluster(Struct, frozen=True):
    nodes: dict[str, Node] = {}
    is_fixed: bool = True  # No node will ever join.
    scaling: Scaling | None = None
    trouble: str | None = None  # why the engine can start nothing just now
    silent: frozenset[str] = frozenset()  # the nodes that do not answer, and have not been declared dead

    def why_unreachable(self, nodes: Iterable[str]) -> str | None:
        """Says why orders do not reach one of these nodes just now. None if they reach all."""
        if self.trouble or not self.silent:
            return self.trouble
        return next((f"the node {node} does not answer" for node in nodes if node in self.silent), None)


class Demand(Struct, frozen=True):
    """Slots that are wanted, and for which no node has free capacity."""

    shape: Shape
    count: int
    is_gang: bool = False
    max_per_node: int | None = None
