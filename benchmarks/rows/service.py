"""What `--needs` costs an array, and how long a job waits for a sleeping service beyond that one's own start."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator

from batchctl import Client, ServiceHandle
from benchmarks.figures import Figure
from benchmarks.machine import SLOTS
from benchmarks.plan import Plan, seconds
from benchmarks.server import serving

_LISTEN = "import os, socket\ns = socket.create_server(('127.0.0.1', int(os.environ['BATCH_PORT'])))"
REPLICA = [sys.executable, "-ISc", f"{_LISTEN}\nwhile True: s.accept()[0].close()"]
TASKS = 5000


def measure(plan: Plan) -> Iterator[Figure]:
    count = plan.size(TASKS)
    with (
        serving(plan.directory(), "--cpus", str(SLOTS + 1)) as server,
        Client(home=server.home, start_server=False) as client,
    ):

        def rate(**spec: object) -> float:
            return count / seconds(lambda: server.run(command=["true"], task_count=count, **spec))

        service = client.create_service("idle", REPLICA, ready_tcp=True)
        service.wait()
        ours, theirs = plan.take_turns({"ours": lambda: rate(needs=["idle"]), "plain": rate}).values()
        yield Figure(f"{count:,} tasks of `true` that need a service", "tasks/s", ours, "without `needs`", theirs)

        def wake() -> float:
            _until_asleep(service)
            return 1000 * seconds(lambda: server.run(command=["true"], needs=["idle"]))

        service.update(idle_timeout=0.01)
        ours, theirs = plan.take_turns({"ours": wake, "bare": _bare_start}, times=3).values()
        yield Figure("One job that wakes a sleeping service", "ms", ours, "starting that server by hand", theirs)


def _until_asleep(service: ServiceHandle) -> None:
    while service.get().replicas:
        time.sleep(0.01)


def _bare_start() -> float:
    """Milliseconds from the start of the replica's program until it accepts a connection."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    start = time.perf_counter()
    with subprocess.Popen(REPLICA, env={"BATCH_PORT": str(address[1])}) as process:
        while True:
            with socket.socket() as client:
                if client.connect_ex(address) == 0:
                    process.kill()
                    return 1000 * (time.perf_counter() - start)
            time.sleep(0.001)
