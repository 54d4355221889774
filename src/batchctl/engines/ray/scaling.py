"""Shows Ray's autoscaler the work that waits, as placement groups that no present node may hold.

They are only signals: `core` decides who gets a new node. They go with the driver, so no demand outlives a server.
`request_resources` would not do, as a cluster has only one such request, which any other program can overwrite.
"""

import asyncio
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from batchctl.core.cluster import Demand, Scaling
from batchctl.core.specs.spec import Shape
from batchctl.engines.ray.reservations import NODE_ID
from batchctl.engines.ray.survey import Survey, bundle_of, selector_of

_MOST_SLOTS = 512  # of one shape, at a time
_MOST_NODE_IDS = 32_768  # Each bundle lists every node, so a large cluster asks for less at a time.
_MOST_DEMANDS = 16


class _Signal(NamedTuple):
    demand: int  # its place in the list
    part: int
    shape: Shape
    size: int
    strategy: str
    not_on: str


class Scaler:
    def __init__(self, survey: Survey) -> None:
        self.demand: list[Demand] = []
        self._survey = survey
        self._groups: dict[_Signal, PlacementGroup] = {}

    @property
    def group_ids(self) -> set[str]:
        """Ray places them on a node that has just joined, until they are raised again."""
        return {group.id.hex() for group in self._groups.values()}

    @property
    def scaling(self) -> Scaling | None:
        if (state := self._survey.autoscaling) is None:
            return None
        refused = {request.details.partition(":")[0] for request in state.infeasible_gang_resource_requests}
        firsts = (signal for signal, group in self._groups.items() if signal.part == 0 and group.id.hex() in refused)
        return Scaling(
            starting=len(state.pending_instances) + sum(request.count for request in state.pending_instance_requests),
            infeasible=frozenset((signal.shape, signal.size) for signal in firsts),
        )

    async def signal(self) -> None:
        wanted = list(_signals(self.demand[:_MOST_DEMANDS], sorted(site.id for site in self._survey.living)))
        for stale in self._groups.keys() - wanted:
            await asyncio.to_thread(remove_placement_group, self._groups.pop(stale))
        for signal in wanted:
            if signal not in self._groups:
                self._groups[signal] = await asyncio.to_thread(_raise, signal)


def _signals(demands: Sequence[Demand], node_ids: Sequence[str]) -> Iterator[_Signal]:
    most, not_on = max(min(_MOST_SLOTS, _MOST_NODE_IDS // max(len(node_ids), 1)), 1), ",".join(node_ids)
    for position, demand in enumerate(demands):
        strategy = "STRICT_SPREAD" if demand.max_per_node == 1 else "PACK"
        sizes = [demand.count] if demand.is_gang else _doubling(min(demand.count, most))
        for part, size in enumerate(sizes):
            yield _Signal(position, part, demand.shape, size, strategy, not_on)


def _doubling(count: int) -> Iterator[int]:
    """The autoscaler serves a group whole or not at all. With 1, 1, 2, 4 and so on it can serve a part."""
    done = 0
    while done < count:
        yield (size := min(max(done, 1), count - done))
        done += size


def _raise(signal: _Signal) -> PlacementGroup:
    selector = {NODE_ID: f"!in({signal.not_on})"} | selector_of(signal.shape)
    bundles = [bundle_of(signal.shape)] * signal.size
    return placement_group(bundles, signal.strategy, bundle_label_selector=[selector] * signal.size)
