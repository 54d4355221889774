"""`Executor.map` with no chunking, against `ProcessPoolExecutor`. Both have a warm worker for each core."""

import concurrent.futures
import multiprocessing
import time
from collections.abc import Iterator
from functools import partial

from batchctl import Client, Executor
from benchmarks.figures import Figure, Target
from benchmarks.machine import SLOTS
from benchmarks.plan import Plan, seconds
from benchmarks.server import serving

PEER = "ProcessPoolExecutor"


def mapped(pool: concurrent.futures.Executor, count: int, duration: float) -> float:
    return count / seconds(lambda: list(pool.map(time.sleep if duration else abs, [duration] * count)))


def submitted(pool: concurrent.futures.Executor, count: int, duration: float) -> float:
    return count / seconds(lambda: [call.result() for call in [pool.submit(abs, duration) for _ in range(count)]])


def measure(plan: Plan) -> Iterator[Figure]:
    rows = [
        ("`map` over {:,} calls of 10 ms", mapped, plan.size(250 * SLOTS), 0.01, Target("at least", 0.9)),
        ("`map` over {:,} calls that do nothing", mapped, plan.size(20_000), 0, Target("at least", 0.5)),
        ("{:,} such calls by `submit`", submitted, plan.size(20_000), 0, None),
    ]
    with (
        serving(plan.directory(), "--cpus", str(SLOTS)) as server,
        Client(home=server.home, start_server=False) as client,
        Executor(SLOTS, client=client) as ours,
        # A fork of a process that uses gRPC may hang.
        concurrent.futures.ProcessPoolExecutor(SLOTS, multiprocessing.get_context("spawn")) as theirs,
    ):
        for pool in (ours, theirs):
            mapped(pool, plan.size(100 * SLOTS), 0.01)
        for work, rate, count, duration, target in rows:
            sides = {"ours": partial(rate, ours, count, duration), PEER: partial(rate, theirs, count, duration)}
            our_rates, their_rates = plan.take_turns(sides).values()
            yield Figure(work.format(count), "calls/s", our_rates, PEER, their_rates, target)
