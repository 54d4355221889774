"""What can go wrong on a node before it has a slot's attempts, and when that fails them.

Mostly they are given back, and lose nothing. They fail only if the node stays, and would do no better the next time.
"""

import textwrap
import time

from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from batchctl import units
from batchctl.core.records import Failure, FailureKind
from batchctl.engines.ray.cluster_view import RayNode

# For a process of ours to answer. Ray starts a worker again and again, if it dies before it has said that it is there.
# Too low, and a dead node fails attempts: by default Ray takes up to 65 s to declare it dead.
START_PATIENCE = 300.0
# A node that is dying has one, or two: it starts no more processes, so the next try waits until Ray knows.
_MOST_FALSE_STARTS = 3
_LONGEST_CAUSE = 300
_REMEDY = "Repair the node, or drain it."


class Interrupted(Exception):
    """It proves nothing about the node."""


class NodeFault(Exception):
    """The node cannot run this."""

    def __init__(self, node: RayNode, problem: str) -> None:
        super().__init__(f"the node {node.name} {problem}")
        self.node = node


class FalseStart(NodeFault):
    """A process of ours has died there, or could not be set up. Another may do better."""

    def __init__(self, node: RayNode, error: RayError) -> None:
        super().__init__(node, f"cannot keep a Ray worker going ({_cause_of(error)}). {_REMEDY}")


class NoAnswer(NodeFault):
    def __init__(self, node: RayNode) -> None:
        super().__init__(node, f"has had no Ray worker that answers for {units.duration(START_PATIENCE)}. {_REMEDY}")


def of_call(node: RayNode, error: RayError) -> NodeFault | Interrupted:
    """What it means that a call to a process on the node has raised `error`."""
    if isinstance(error, ActorUnavailableError):
        return Interrupted()
    if isinstance(error, RayTaskError):
        return NodeFault(node, f"cannot take it: {_cause_of(error)}")
    return FalseStart(node, error)


def judge(fault: NodeFault, tried_at: float) -> Failure | None:
    """Counts it against its node, and returns None if the attempts may be given back. `tried_at` is monotonic."""
    node = fault.node
    if node.died_at or node.drain:
        return None
    if isinstance(fault, FalseStart):
        if node.last_false_start < tried_at:  # The slots that tried together count once.
            node.false_starts = node.false_starts % _MOST_FALSE_STARTS + 1  # After a failure it may have been repaired.
            node.last_false_start = time.monotonic()
        if node.false_starts < _MOST_FALSE_STARTS:
            return None
    return Failure(FailureKind.COULD_NOT_START, str(fault))


def _cause_of(error: RayError) -> str:
    """Ray's errors end with it, after a traceback or a description of the actor."""
    return textwrap.shorten(str(error).strip().rpartition("\n")[2], _LONGEST_CAUSE) or type(error).__name__
