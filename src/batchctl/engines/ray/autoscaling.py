"""Shows waiting work to Ray's autoscaler, and reads what that is doing about it."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from batchctl.core.model.cluster import Demand, Scaling
from batchctl.engines.ray.cluster_view import ClusterView, bundle_of, selector_of
from batchctl.engines.ray.placement_groups import NODE_ID
from batchctl.spec.spec import Shape

_MOST_SLOTS = 512  # of one shape, at a time
_MOST_NODE_IDS = 32_768  # Each bundle lists every node, so a large cluster asks for less at a time.
_MOST_DEMANDS = 16


class _Request(NamedTuple):
    """One pending placement group, for a part of one demand."""

    demand: int  # its index in the list
    part: int
    shape: Shape
    size: int
    strategy: str
    not_on: str  # the ids of the present nodes, joined by commas


class Scaler:
    """Shows demand as pending groups that no present node may hold. `core` decides who gets a new node.

    These groups end with the driver, so no demand outlives a server. `request_resources` would not do, as a cluster
    has only one such request, which any other program can overwrite.
    """

    def __init__(self, cluster: ClusterView) -> None:
        self.demand: list[Demand] = []
        self._cluster = cluster
        self._groups: dict[_Request, PlacementGroup] = {}

    @property
    def group_ids(self) -> set[str]:
        """Ray places them on a node that has just joined, until they are made anew."""
        return {group.id.hex() for group in self._groups.values()}

    @property
    def scaling(self) -> Scaling | None:
        if (state := self._cluster.autoscaling) is None:
            return None
        refused = {request.details.partition(":")[0] for request in state.infeasible_gang_resource_requests}
        firsts = (request for request, group in self._groups.items() if request.part == 0 and group.id.hex() in refused)
        return Scaling(
            starting=len(state.pending_instances) + sum(request.count for request in state.pending_instance_requests),
            infeasible=frozenset((request.shape, request.size) for request in firsts),
        )

    async def show_demand(self) -> None:
        wanted = list(_requests(self.demand[:_MOST_DEMANDS], sorted(node.id for node in self._cluster.living)))
        for stale in self._groups.keys() - wanted:
            await asyncio.to_thread(remove_placement_group, self._groups.pop(stale))
        for request in wanted:
            if request not in self._groups:
                self._groups[request] = await asyncio.to_thread(_make_group, request)


def _requests(demands: Sequence[Demand], node_ids: Sequence[str]) -> Iterator[_Request]:
    most = max(min(_MOST_SLOTS, _MOST_NODE_IDS // max(len(node_ids), 1)), 1)
    not_on = ",".join(node_ids)
    for position, demand in enumerate(demands):
        strategy = "STRICT_SPREAD" if demand.max_per_node == 1 else "PACK"
        sizes = [demand.count] if demand.is_gang else _doubling(min(demand.count, most))
        for part, size in enumerate(sizes):
            yield _Request(position, part, demand.shape, size, strategy, not_on)


def _doubling(count: int) -> Iterator[int]:
    """The autoscaler serves a group whole or not at all. With 1, 1, 2, 4 and so on it can serve a part."""
    done = 0
    while done < count:
        yield (size := min(max(done, 1), count - done))
        done += size


def _make_group(request: _Request) -> PlacementGroup:
    selector = {NODE_ID: f"!in({request.not_on})"} | selector_of(request.shape)
    bundles = [bundle_of(request.shape)] * request.size
    return placement_group(bundles, request.strategy, bundle_label_selector=[selector] * request.size)
