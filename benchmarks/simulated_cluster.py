"""How fast the server places tasks on 1,000 nodes, against itself on 16, and how much memory that takes.

The commit loop, `core` and SQLite are real. The engine is a stand-in in the same process, and there is no gRPC.
It keeps the cluster full: after each commit it ends a few running tasks, chosen at random, and says that they
took a minute. So no task is leased, and each is a decision of its own, with its attempt and events committed.

array      one job, whose tasks fill a node's CPUs
gpus       the same, but they fill its GPUs and leave CPUs free, so that a full node cannot be passed over unseen
jobs       the tasks of `array`, in many jobs that run side by side
jobs-gpus  the same for those of `gpus`
gang       `array`, while room is kept for a gang that never gets all of it
spread     `array`, with `placement: spread`
short      `array`, with tasks that take a millisecond and so may be leased
"""

import argparse
import asyncio
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from unittest import mock

from batchctl.app.app import App, running_app
from batchctl.app.settings import Settings
from batchctl.core.cluster import Capacity, Cluster, Node
from batchctl.core.records import AttemptId, Slot
from batchctl.core.reports import Ended, Started
from batchctl.core.spec import MILLI, JobSpec, Placement, Policy, Shape, Step, Submission
from batchctl.engines.engine import Assignment, Launch, Listener
from batchctl.home import Home
from harness import print_machine, spread, status_megabytes

SLOTS_A_NODE = 8
NODE = Node(Capacity(64 * MILLI, gpus=tuple(map(str, range(SLOTS_A_NODE)))))
BY_CPUS, BY_GPUS = Shape(cpu_milli=8 * MILLI), Shape(gpu_milli=MILLI)  # The second leaves CPUs free on a full node.
ENDS, STAYS = (Step(command=("sleep", "60")),), (Step(command=("sleep", "infinity")),)
FEW_NODES = 16
LOADS = ("array", "gpus", "jobs", "jobs-gpus", "gang", "spread", "short")


class SimulatedEngine:
    def __init__(self, nodes: int, ends_a_commit: int, task_seconds: float) -> None:
        self.cluster = Cluster({f"node{number}": NODE for number in range(nodes)})
        self.placed = self.ended = 0
        self.is_ending = False
        self._ends_a_commit, self._task_seconds = ends_a_commit, task_seconds
        self._slots: dict[str, dict[tuple[int, Slot], list[AttemptId]]] = {name: {} for name in self.cluster.nodes}
        self._may_end: list[tuple[int, Slot]] = []  # once for each attempt in that job's slot
        self._chance = random.Random(0)

    async def open(self, listener: Listener) -> None:
        self._listener = listener

    def start(self, launch: Launch, assignments: Sequence[Assignment]) -> None:
        for one in assignments:
            slots, key = self._slots[one.slot.node], (one.attempt_id.job_id, one.slot)
            if key not in slots:
                self._listener.on_report(Started(one.attempt_id, 0, pid=None))
            slots.setdefault(key, []).append(one.attempt_id)
            assert len(slots) <= SLOTS_A_NODE
            self.placed += 1
            if launch.steps == ENDS:
                self._may_end.append(key)

    def acknowledge(self, attempt_ids: Collection[AttemptId]) -> None:
        """It is called after every commit."""
        asyncio.get_running_loop().call_soon(self.end_some)

    def end_some(self) -> None:
        for _ in range(min(self._ends_a_commit, len(self._may_end)) if self.is_ending else 0):
            key = self._may_end.pop(self._chance.randrange(len(self._may_end)))
            slots = self._slots[key[1].node]
            self._listener.on_report(Ended(slots[key].pop(0), self._task_seconds, exit_code=0))
            self.ended += 1
            if slots[key]:
                self._listener.on_report(Started(slots[key][0], 0, pid=None))
            else:
                del slots[key]

    def reconcile(self, attempt_ids: Collection[AttemptId]) -> None:
        assert not self.placed, "a commit has failed"

    async def close(self) -> None:
        pass


@dataclass(frozen=True)
class Result:
    fill: float  # seconds, from the first submission until every slot has a task
    rate: float  # of the tasks that ended and were replaced
    reads: list[float]  # the seconds that each took, with its wait for the event loop
    megabytes: float


def specs_of(load: str, nodes: int, options: argparse.Namespace) -> list[JobSpec]:
    shape, placement = BY_GPUS if load.endswith("gpus") else BY_CPUS, Placement.SPREAD if load == "spread" else None
    if load.startswith("jobs"):  # Each runs as few tasks at once as will still fill the cluster.
        most = math.ceil(nodes * SLOTS_A_NODE / options.jobs)
        policy = Policy(shape, task_count=options.tasks // options.jobs, max_parallel=most)
        return [JobSpec(steps=ENDS, policy=policy)] * options.jobs
    array = JobSpec(steps=ENDS, policy=Policy(shape, task_count=options.tasks, placement=placement))
    if load == "gang":  # It will want whole nodes, so a task that never ends on each keeps it waiting.
        return [JobSpec(steps=STAYS, policy=Policy(shape, task_count=nodes, max_per_node=1)), array]
    return [array]


async def submit(app: App, specs: list[JobSpec]) -> list[int]:
    return await asyncio.gather(*(app.intake.submit(Submission(spec, "user"), lists={}) for spec in specs))


async def settle(app: App) -> None:
    """Returns once all that the engine has reported is on disk."""
    await submit(app, [JobSpec(steps=STAYS, policy=Policy(held=True))])


async def timed_read(app: App, job_id: int) -> float:
    """What GetJob does, for a call that arrives in 10 ms."""
    arrival = time.perf_counter() + 0.01
    await asyncio.sleep(0.01)
    app.queries.view(job_id), app.queries.spec(job_id), app.queries.wait_reason(job_id)
    return time.perf_counter() - arrival


async def drive(app: App, engine: SimulatedEngine, load: str, options: argparse.Namespace) -> Result:
    nodes = len(engine.cluster.nodes)
    specs, start = specs_of(load, nodes, options), time.perf_counter()
    job_ids = await submit(app, specs)
    fill = time.perf_counter() - start
    slots, tasks = nodes * SLOTS_A_NODE, sum(spec.policy.task_count for spec in specs)
    assert engine.placed == slots
    if load == "gang":
        gang = Policy(Shape(NODE.capacity.cpu_milli), priority=60, task_count=nodes // FEW_NODES, is_gang=True)
        await submit(app, [JobSpec(steps=STAYS, policy=gang)])

    await settle(app)
    engine.is_ending, start, reads = True, time.perf_counter(), []
    engine.end_some()
    while time.perf_counter() - start < options.seconds and engine.ended < tasks - slots:
        reads.append(await timed_read(app, job_ids[-1]))
    rate = engine.ended / (time.perf_counter() - start)
    engine.is_ending, megabytes = False, status_megabytes(os.getpid(), "VmHWM")

    await settle(app)
    assert sum(app.queries.view(job_id).job.succeeded for job_id in job_ids) == engine.ended > 0
    return Result(fill, rate, reads, megabytes)


def measure(load: str, nodes: int, options: argparse.Namespace) -> Result:
    async def serve(home: Home) -> Result:
        async with running_app(home, Settings(), dispatch=True) as app:
            return await drive(app, engine, load, options)

    engine = SimulatedEngine(nodes, options.ends_a_commit, task_seconds=0.001 if load == "short" else 60)
    with tempfile.TemporaryDirectory() as directory, mock.patch("batchctl.app.engines.engine_for", return_value=engine):
        home = Home.locate(directory)
        home.create()
        return asyncio.run(serve(home))


def report(load: str, rounds: list[tuple[Result, Result]]) -> None:
    many = [result for result, _ in rounds]
    reads = [1000 * read for result in many for read in result.reads]
    megabytes = max(result.megabytes for result in many)
    ratios = [result.rate / peer.rate for result, peer in rounds]
    print(
        f"{load:<10} {spread([one.rate for one in many], ',.0f')} tasks placed/s; ratio to few nodes {spread(ratios)}"
    )
    print(f"           fills in {spread([one.fill for one in many])} s; {megabytes:.0f} MB at most")
    print(f"           a read takes {statistics.median(reads):.0f} ms, and {max(reads):.0f} ms at most", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=1000, help=f"each has room for {SLOTS_A_NODE} tasks")
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--jobs", type=int, default=10_000, help="over which the load `jobs` splits the tasks")
    parser.add_argument("--ends-a-commit", type=int, default=32, help="more share the cost of each commit")
    parser.add_argument("--seconds", type=float, default=2, help="of each round; `inf` places every task")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=LOADS)
    options = parser.parse_args()
    print_machine()
    # A fresh process for each run, so that its memory is its own.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:

        def run(load: str, nodes: int) -> Result:
            return processes.submit(measure, load, nodes, options).result()

        for load in options.loads:
            report(load, [(run(load, options.nodes), run(load, FEW_NODES)) for _ in range(options.rounds)])


if __name__ == "__main__":
    main()
