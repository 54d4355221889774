"""Whether time and memory grow no faster than the work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from operator import truediv
from statistics import mean
from types import ModuleType

from benchmarks.figures import Figure, Target
from benchmarks.plan import Plan

FACTOR = 10


@dataclass(frozen=True)
class Cost:
    work: str
    seconds: float
    megabytes: float
    baseline_seconds: float | None = None  # for work that the machine itself slows as it grows, as the page cache does


def in_both_orders(plan: Plan, ours: Callable[[], float], theirs: Callable[[], float]) -> list[float]:
    """The mean of two runs of each. The side that goes second finds the page cache as the first has left it."""
    return list(map(mean, replace(plan, rounds=2).take_turns({"ours": ours, "theirs": theirs}).values()))


def measure(row: ModuleType, plan: Plan) -> Iterator[Figure]:
    if not hasattr(row, "cost"):
        return
    larger = replace(plan, scale=plan.scale * FACTOR)
    small, large = plan.take_turns({1: lambda: row.cost(plan), FACTOR: lambda: row.cost(larger)}).values()
    work, linear = large[0].work, Target("at most", FACTOR)

    def values(field: str) -> list[list[float]]:
        return [[getattr(cost, field) for cost in costs] for costs in (large, small)]

    if large[0].baseline_seconds is None:
        ours, theirs = values("seconds")
        yield Figure(f"{work}: time", "s", ours, "A tenth of it", theirs, linear)
    else:
        ours, theirs = (list(map(truediv, *values(field))) for field in ("seconds", "baseline_seconds"))
        yield Figure(
            f"{work}: time, against a tenth of it", "times", ours, "Its baseline", theirs, Target("at most", 1)
        )
    ours, theirs = values("megabytes")
    yield Figure(f"{work}: memory", "MB", ours, "A tenth of it", theirs, linear)
