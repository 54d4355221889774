"""What each node has, and how much of it is taken."""

from collections import Counter
from collections.abc import Mapping

from batchctl.core.spec import MILLI, Shape


class Ledger:
    def __init__(self, nodes: Mapping[str, Shape]) -> None:
        self._nodes = dict(nodes)
        # After a restart with fewer CPUs, more can be taken than there is.
        self._taken_milli: Counter[str] = Counter()

    def take(self, node: str, shape: Shape) -> None:
        self._taken_milli[node] += shape.cpu_milli

    def give_back(self, node: str, shape: Shape) -> None:
        self._taken_milli[node] -= shape.cpu_milli

    def node_with_room(self, shape: Shape) -> str | None:
        for node, total in self._nodes.items():
            if self._taken_milli[node] + shape.cpu_milli <= total.cpu_milli:
                return node
        return None

    def misfit(self, shape: Shape) -> str | None:
        """Why no node could hold `shape` even when idle, if that is so."""
        most = max(total.cpu_milli for total in self._nodes.values())
        if shape.cpu_milli <= most:
            return None
        return (
            f"job needs {shape.cpu_milli / MILLI:g} CPUs, but the largest node has {most / MILLI:g}. "
            "Ask for fewer, or start the server with a higher --cpus."
        )
