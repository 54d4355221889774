"""How much slower the slowest calls of GetJobStatus get while an array of short tasks fills every slot."""

from collections.abc import Iterator
from functools import partial
from statistics import quantiles

from benchmarks import loads
from benchmarks.figures import Figure, Target
from benchmarks.machine import SLOTS
from benchmarks.peers import starters
from benchmarks.plan import Plan
from benchmarks.rows import array
from benchmarks.server import Server, serving

SECONDS = 2
LOADS = {f"{loads.CALLERS} callers": {}, "one caller that rests 1 ms": {"callers": 1, "pause": 0.001}}


def p99(server: Server, job_id: int, load: dict[str, float]) -> float:
    return 1000 * quantiles(loads.ask_statuses(server.address, [job_id], SECONDS, **load), n=100)[-1]


def p99_beside_array(server: Server, job_id: int, load: dict[str, float]) -> float:
    """The array is too large to end meanwhile, and is cancelled."""
    busy = server.submit(command=starters.COMMAND, task_count=100 * array.TASKS)
    milliseconds = p99(server, job_id, load)
    server.cancel(busy)
    tasks = server.wait(busy).tasks
    assert tasks.succeeded > array.WARM_UP, f"the array stood still: {tasks}"
    assert tasks.cancelled, "the array ended too early"
    return milliseconds


def measure(plan: Plan) -> Iterator[Figure]:
    with serving(plan.directory(), "--cpus", str(SLOTS)) as server:
        job_id = server.run(command=starters.COMMAND, task_count=array.WARM_UP)
        for title, load in LOADS.items():
            sides = {side: partial(side, server, job_id, load) for side in (p99, p99_beside_array)}
            idle, busy = plan.take_turns(sides).values()
            work = f"GetJobStatus p99 while an array runs, {title}"
            yield Figure(work, "ms", busy, "On an idle server", idle, Target("at most", 3 if load else 5))
