"""What output files, dependencies on the same index, and gaps in the indexes cost an array."""

from collections.abc import Iterator
from functools import partial

from batchctl.v1.spec_pb2 import CONDITION_SAME_INDEX, Dependency
from benchmarks.figures import Figure
from benchmarks.growth import Cost
from benchmarks.machine import SLOTS
from benchmarks.peers import starters
from benchmarks.plan import Plan, seconds
from benchmarks.rows.array import WARM_UP, our_rate
from benchmarks.rows.latency import milliseconds
from benchmarks.server import Server, serving

TASKS = 5_000
SUBMISSIONS = 20


def rate_with_files(plan: Plan, server: Server, count: int) -> float:
    directory = plan.directory()
    pattern = f"{directory}/$BATCH_TASK_INDEX.out"
    took = seconds(lambda: server.run(command=starters.COMMAND, task_count=count, stdout_file=pattern))
    starters.check_outputs(directory.glob("*.out"), count)
    return count / took


def rate_by_index(server: Server, count: int) -> float:
    def run() -> None:
        first = server.submit(command=starters.COMMAND, task_count=count // 2)
        after = [Dependency(job_id=first, condition=CONDITION_SAME_INDEX)]
        server.run(command=starters.COMMAND, task_count=count // 2, after=after)

    return count / seconds(run)


def measure(plan: Plan) -> Iterator[Figure]:
    count = plan.size(TASKS, least=WARM_UP)
    with serving(plan.directory(), "--cpus", str(SLOTS)) as server:
        our_rate(server, WARM_UP)
        sides = {
            "plain": partial(our_rate, server, count),
            "files": partial(rate_with_files, plan, server, count),
            "index": partial(rate_by_index, server, count),
        }
        rates = plan.take_turns(sides)
        held, calls = partial(server.submit, command=["true"], hold=True), plan.size(SUBMISSIONS, least=3)
        texts = {"million": "0-1999998:2", "one": "0"}
        times = plan.take_turns(
            {name: partial(milliseconds, partial(held, task_indexes=text), calls) for name, text in texts.items()}
        )
    yield Figure(_work(count), "tasks/s", rates["files"], "Without files", rates["plain"])
    yield Figure("As many in two arrays, joined by `same_index`", "tasks/s", rates["index"], "In one", rates["plain"])
    yield Figure("Submitting a million indexes with a step", "ms", times["million"], "One index", times["one"])


def cost(plan: Plan) -> Cost:
    count = plan.size(TASKS)
    with serving(plan.directory(), "--cpus", str(SLOTS)) as server:
        our_rate(server, WARM_UP)
        return Cost(_work(count), count / rate_with_files(plan, server, count), server.peak_megabytes())


def _work(count: int) -> str:
    return f"{count:,} tasks, each with a `stdout_file`"
