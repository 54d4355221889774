"""How many tasks a warm pool finishes in a second if its workers do nothing, against the starts of `xargs -P`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from batchctl import Client
from benchmarks.figures import Figure, Target
from benchmarks.growth import Cost
from benchmarks.machine import SLOTS
from benchmarks.peers import starters
from benchmarks.plan import Plan, seconds
from benchmarks.server import Server, serving

WORKER = [sys.executable, "-c", "import batchctl.worker\nfor task in batchctl.worker.tasks(): pass"]
TASKS = 30_000


@contextmanager
def server_with_pool(plan: Plan) -> Iterator[Server]:
    with serving(plan.directory(), "--cpus", str(SLOTS)) as server:
        with Client(home=server.home, start_server=False) as client:
            client.create_pool("idle", WORKER, size=SLOTS)
        our_rate(server, 1000)
        yield server


def our_rate(server: Server, count: int) -> float:
    return count / seconds(lambda: server.run(pool="idle", task_count=count))


def measure(plan: Plan) -> Iterator[Figure]:
    count, starts = plan.size(TASKS), plan.size(TASKS // 10)
    with server_with_pool(plan) as server:
        ours, theirs = plan.take_turns(
            {"ours": lambda: our_rate(server, count), "xargs": lambda: starters.xargs_rate(plan.directory(), starts)}
        ).values()
    yield Figure(_work(count), "tasks/s", ours, starters.XARGS, theirs, Target("at least", 6))


def cost(plan: Plan) -> Cost:
    count = plan.size(TASKS)
    with server_with_pool(plan) as server:
        return Cost(_work(count), count / our_rate(server, count), server.peak_megabytes())


def _work(count: int) -> str:
    return f"{count:,} tasks of a pool that does nothing"
