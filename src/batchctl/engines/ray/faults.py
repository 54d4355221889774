"""What can go wrong on a node before a slot's attempts are sent there, and when that fails them.

Mostly they go back to the queue. They fail only if the node stays in the cluster, and keeps failing.
"""

import textwrap
import time

from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from batchctl import units
from batchctl.core.model.records import Failure, FailureKind
from batchctl.engines.ray.cluster_view import RayNode

# For a process of ours to answer. Ray restarts a worker for ever, if it dies before it has registered.
# Too low, and a dead node fails attempts: by default Ray takes up to 65 s to declare it dead.
START_TIMEOUT = 300.0
# A dying node has one or two. It then starts no more processes, so the next try waits until Ray declares it dead.
_MOST_START_FAILURES = 3
_LONGEST_CAUSE = 300
_REMEDY = "Repair the node, or drain it."


class Interrupted(Exception):
    """The work was interrupted, which says nothing about the node."""


class NodeFault(Exception):
    """The node cannot run this."""

    def __init__(self, node: RayNode, problem: str) -> None:
        super().__init__(f"the node {node.name} {problem}")
        self.node = node


class StartFailure(NodeFault):
    """A process of ours has died there, or could not be set up. The next may succeed."""

    def __init__(self, node: RayNode, error: RayError) -> None:
        super().__init__(node, f"cannot keep a Ray worker going ({_cause_of(error)}). {_REMEDY}")


class NoAnswer(NodeFault):
    def __init__(self, node: RayNode) -> None:
        super().__init__(node, f"has had no Ray worker that answers for {units.duration(START_TIMEOUT)}. {_REMEDY}")


def from_ray_error(node: RayNode, error: RayError) -> NodeFault | Interrupted:
    """What it means that a call to a process on the node has raised `error`."""
    if isinstance(error, ActorUnavailableError):
        return Interrupted()
    if isinstance(error, RayTaskError):
        return NodeFault(node, f"cannot take it: {_cause_of(error)}")
    return StartFailure(node, error)


def failure_for(fault: NodeFault, tried_at: float) -> Failure | None:
    """Counts the fault against its node. Returns None if the attempts may be requeued. `tried_at` is monotonic."""
    node = fault.node
    if node.died_at or node.drain:
        return None
    if isinstance(fault, StartFailure):
        if node.last_start_failure < tried_at:  # The slots that tried together count once.
            # The count starts over after the most, as the node may have been repaired.
            node.start_failures = node.start_failures % _MOST_START_FAILURES + 1
            node.last_start_failure = time.monotonic()
        if node.start_failures < _MOST_START_FAILURES:
            return None
    return Failure(FailureKind.COULD_NOT_START, str(fault))


def _cause_of(error: RayError) -> str:
    """Ray's errors end with the cause, after a traceback or a description of the actor."""
    return textwrap.shorten(str(error).strip().rpartition("\n")[2], _LONGEST_CAUSE) or type(error).__name__
