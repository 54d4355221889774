"""Whether time and memory grow no faster than the work."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import ModuleType

from benchmarks.figures import Figure, Target
from benchmarks.plan import Plan

FACTOR = 10


@dataclass(frozen=True)
class Cost:
    work: str
    seconds: float
    megabytes: float


def measure(row: ModuleType, plan: Plan) -> Iterator[Figure]:
    if not hasattr(row, "cost"):
        return
    larger = replace(plan, scale=plan.scale * FACTOR)
    small, large = plan.take_turns({1: lambda: row.cost(plan), FACTOR: lambda: row.cost(larger)}).values()
    for title, unit, field in (("time", "s", "seconds"), ("memory", "MB", "megabytes")):
        ours, theirs = ([getattr(cost, field) for cost in costs] for costs in (large, small))
        yield Figure(f"{large[0].work}: {title}", unit, ours, "A tenth of it", theirs, Target("at most", FACTOR))
