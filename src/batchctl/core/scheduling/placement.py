"""Finds room for a job's slots, by its labels, its limit for each node, and whether it packs or spreads."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from batchctl.core.scheduling.room import Room
from batchctl.core.specs.spec import Placement, Policy


class Place(NamedTuple):
    node: str
    gpus: tuple[str, ...]


def places(room: Room, policy: Policy, slots_on: Mapping[str, int]) -> Iterator[Place]:
    """Takes room for one more slot each time it is asked. Others may take room in between.

    `slots_on` counts the slots that the job has on each node so far.
    """
    shape, held, most = policy.shape, Counter(slots_on), policy.max_per_node

    def has_room(node: str) -> bool:
        return room.fits(node, shape) and not (most and held[node] >= most)

    def take(node: str) -> Place:
        place = Place(node, room.gpus_for(node, shape))
        room.take(node, place.gpus, shape)
        held[node] += 1
        return place

    if policy.placement is Placement.SPREAD:
        emptiest = sorted((held[node], -room.nodes[node].cpu_milli, node) for node in room.open)
        while emptiest:
            if has_room(node := heapq.heappop(emptiest)[2]):
                yield take(node)
                heapq.heappush(emptiest, (held[node], -room.nodes[node].cpu_milli, node))
        return

    nodes = list(room.open)
    if policy.placement is Placement.PACK:
        nodes.sort(key=lambda node: (-held[node], -room.nodes[node].cpu_milli))
    for node in nodes:
        while has_room(node):
            yield take(node)


def gang_places(room: Room, policy: Policy) -> list[Place]:
    """For as many of a gang's tasks as would fit. It takes no room."""
    return list(islice(places(room.copy(), policy, {}), policy.task_count))
