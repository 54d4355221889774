"""Small objects from a bucket to a bucket, against a loop of threads on obstore. The server is SeaweedFS."""

import itertools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from threading import Semaphore
from typing import Any

from batchctl import Client
from batchctl.runner.processes import proc
from benchmarks import isolation, machine
from benchmarks.figures import Figure, Target
from benchmarks.growth import Cost
from benchmarks.machine import SLOTS
from benchmarks.peers import seaweedfs
from benchmarks.plan import Plan, seconds, timed
from benchmarks.server import Server, serving

OBJECTS, SIZE, THREADS = 10_000, 1000, 16
COMMAND = 'exec cp "$BATCH_INPUT" "$BATCH_OUTPUT"'
WORKER = """
import batchctl.worker
for task in batchctl.worker.tasks():
    with open(task.input, "rb") as source, open(task.output, "wb") as target:
        target.write(source.read())
"""
_SAMPLE_PERIOD = 0.2
_numbers = itertools.count()


def measure(plan: Plan) -> Iterator[Figure]:
    work = f"{plan.size(OBJECTS):,} objects of {SIZE:,} bytes, copied by"
    if not (find_spec("obstore") and seaweedfs.PROGRAM.exists()):
        yield Figure(f"{work} a pool")
        return
    pool, loop, command, loop_with_command = isolation.call(compare, plan).values()
    baseline, target = f"{THREADS} threads on obstore", Target("at least", 0.7)
    yield Figure(f"{work} a pool", "objects/s", pool, baseline, loop, target)
    yield Figure(f"{work} `cp`", "objects/s", command, f"{baseline} that run it", loop_with_command, target)


def cost(plan: Plan) -> Cost:
    return isolation.call(measure_cost, plan)


def compare(plan: Plan) -> dict[str, list[float]]:
    """Only for `isolation.call`."""
    count, directory, slots = plan.size(OBJECTS), plan.directory(), Semaphore(SLOTS)

    def through_command(name: str, data: bytes) -> bytes:
        (source := directory / f"{name}.in").write_bytes(data)
        target = directory / f"{name}.out"
        with slots:
            variables = {"BATCH_INPUT": str(source), "BATCH_OUTPUT": str(target)}
            subprocess.run(["sh", "-c", COMMAND], env=os.environ | variables, check=True)
        data = target.read_bytes()
        source.unlink()
        target.unlink()
        return data

    with _prepared(plan) as (store, _, client):
        sides = {
            "pool": lambda: _ours(client, count, None, pool="copy"),
            "loop": lambda: _loop(store, lambda _, data: data),
            "command": lambda: _ours(client, count, COMMAND),
            "loop with command": lambda: _loop(store, through_command),
        }
        return plan.take_turns({name: lambda side=side: count / seconds(side) for name, side in sides.items()})


def measure_cost(plan: Plan) -> Cost:
    """Only for `isolation.call`. The memory is the peak of the server, the runner and all that it starts."""
    count, peaks = plan.size(OBJECTS), []
    with _prepared(plan) as (_, server, client), ThreadPoolExecutor(1) as thread:
        job = thread.submit(timed, lambda: _ours(client, count, None, pool="copy"))
        while not peaks or not wait([job], _SAMPLE_PERIOD).done:
            peaks.append(sum(_peak_megabytes(one.pid) for one in proc.trees([server.pid])))
        return Cost(f"{count:,} objects through a pool", job.result()[0], max(peaks))


def _peak_megabytes(pid: int) -> float:
    with suppress(OSError, IndexError):  # It has just ended.
        return machine.megabytes(pid, "VmHWM")
    return 0


@contextmanager
def _prepared(plan: Plan) -> Iterator[tuple[Any, Server, Client]]:
    from obstore.store import S3Store

    with seaweedfs.serving(plan.directory()), serving(plan.directory(), "--cpus", str(2 * SLOTS)) as server:
        store = S3Store(seaweedfs.BUCKET, client_options={"allow_http": True})
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(lambda n: store.put(f"in/{n}.bin", os.urandom(SIZE)), range(plan.size(OBJECTS))))
        with Client(home=server.home, start_server=False) as client:
            client.create_pool("copy", [sys.executable, "-c", WORKER], size=SLOTS)
            client.submit(
                pool="copy", each_file=f"s3://{seaweedfs.BUCKET}/in/0.bin", output_dir=plan.directory()
            ).wait()
            yield store, server, client


def _ours(client: Client, count: int, command: str | None, **options: Any) -> None:
    url = f"s3://{seaweedfs.BUCKET}"
    job = client.submit(command, each_file=f"{url}/in/**/*.bin", output_dir=f"{url}/out{next(_numbers)}", **options)
    assert job.wait(check=True).tasks.succeeded == count


def _loop(store: Any, work: Callable[[str, bytes], bytes]) -> None:
    def one(key: str) -> None:
        name = Path(key).name
        store.put(f"{output}/{name}", work(name, store.get(key).bytes()))

    output = f"out{next(_numbers)}"
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(one, [found["path"] for page in store.list("in") for found in page]))
