"""How many tasks of `sh -c 'echo hi'` finish in a second, with a slot for each core."""

from collections.abc import Iterator

from batchctl.data.log_store import LogStore
from benchmarks.figures import Figure, Target
from benchmarks.growth import Cost
from benchmarks.machine import SLOTS
from benchmarks.peers import hyperqueue, starters, task_spooler
from benchmarks.peers.roster import HYPERQUEUE, PARALLEL, TASK_SPOOLER
from benchmarks.plan import Plan, timed
from benchmarks.server import Server, serving

TASKS = 10_000
WARM_UP = 50


def our_rate(server: Server, count: int) -> float:
    took, job_id = timed(lambda: server.run(command=starters.COMMAND, task_count=count))
    segments = LogStore(server.home / "logs").segments  # A call for each log would take longer than the tasks did.
    logs = [log for number in segments.numbers() for key, log in segments.logs_in(number).items() if key[0] == job_id]
    assert [log.data.decode() for log in logs] == [starters.OUTPUT] * count
    return count / took


def measure(plan: Plan) -> Iterator[Figure]:
    count = plan.size(TASKS, least=WARM_UP)
    peers = {
        HYPERQUEUE: lambda: hyperqueue.rate(plan.directory(), count),
        TASK_SPOOLER: lambda: task_spooler.rate(plan.directory(), count),
        PARALLEL: lambda: starters.parallel_rate(plan.directory(), count // 10),
    }
    present = {peer: side for peer, side in peers.items() if plan.peers.has(peer)}
    with serving(plan.directory(), "--cpus", str(SLOTS)) as server:
        our_rate(server, WARM_UP)
        sides = {"xargs": lambda: starters.xargs_rate(plan.directory(), count), "ours": lambda: our_rate(server, count)}
        rates = plan.take_turns(sides | present)
    ours = rates["ours"]
    yield Figure(_work(count), "tasks/s", ours, starters.XARGS, rates["xargs"], Target("at least", 0.85))
    for peer in (HYPERQUEUE, TASK_SPOOLER):
        yield Figure("The same", "tasks/s", ours, peer.name, rates.get(peer, ()), Target("above", 1))
    yield Figure("The same", "tasks/s", ours, f"{PARALLEL.name}, on a tenth", rates.get(PARALLEL, ()))


def cost(plan: Plan) -> Cost:
    count = plan.size(TASKS)
    with serving(plan.directory(), "--cpus", str(SLOTS)) as server:
        our_rate(server, WARM_UP)
        return Cost(_work(count), count / our_rate(server, count), server.peak_megabytes())


def _work(count: int) -> str:
    return f"{count:,} tasks of `sh -c 'echo hi'`"
