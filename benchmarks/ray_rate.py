"""How many tasks of `sh -c 'echo hi'` finish in a second on Ray, against Ray tasks that each call subprocess.run.

Both take turns on one cluster, whose nodes share this machine's CPUs, and each warms up before every round. Ours are
timed from CreateJob until WaitJob returns, with every log copied to the server. Ray's return their output.

It runs in namespaces of its own, so Ray has no network but loopback, and no process of it outlives the benchmark.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

from array_rate import COMMAND, our_rate

from harness import batchctl_server, print_machine, seconds, spread

OUTER_NETWORK = "BATCHCTL_BENCHMARK_OUTER_NETWORK"
STORE = 80 * 1024 * 1024
WARM_UP = 200


def start_over_in_namespaces() -> NoReturn:
    os.environ[OUTER_NETWORK] = os.readlink("/proc/self/ns/net")
    os.environ |= {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "disabled",
    }
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", *["--map-root-user"] * bool(os.geteuid())]
    # The shell stays, as process 1, to reap orphans.
    line = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"; exit'
    os.execvp("unshare", [*unshare, "sh", "-c", line, "sh", sys.executable, *sys.argv])


@contextmanager
def ray_cluster(nodes: int, cpus: int) -> Iterator[str]:
    """Gives its address, and makes this process a driver of it."""
    import ray
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory(dir="/tmp") as os.environ["RAY_TMPDIR"]:  # Ray's sockets need a short path.
        head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": STORE, "no_monitor": True}
        cluster = Cluster(initialize_head=True, head_node_args=head, enable_token_auth=False)
        try:
            for _ in range(nodes):
                cluster.add_node(num_cpus=cpus, object_store_memory=STORE)
            ray.init(cluster.address, logging_level="WARNING")
            yield cluster.address
        finally:
            ray.shutdown()
            cluster.shutdown()


def compare(nodes: int, tasks: int, rounds: int) -> list[tuple[float, float]]:
    import ray

    @ray.remote(num_cpus=1)
    def echo() -> bytes:
        return subprocess.run(COMMAND, stdout=subprocess.PIPE, check=True).stdout

    def ray_rate(count: int) -> float:
        outputs = []
        rate = count / seconds(lambda: outputs.extend(ray.get([echo.remote() for _ in range(count)])))
        assert outputs == [b"hi\n"] * count
        return rate

    def warm(rate_of: Callable[[int], float]) -> float:
        while ray.available_resources().get("CPU") != nodes * cpus:  # The other side keeps its CPUs for a while.
            time.sleep(0.1)
        rate_of(WARM_UP)
        return rate_of(tasks)

    cpus = max(len(os.sched_getaffinity(0)) // nodes, 1)
    with ray_cluster(nodes, cpus) as address, batchctl_server("--engine", "ray", "--ray-address", address) as server:
        return [(warm(partial(our_rate, server)), warm(ray_rate)) for _ in range(rounds + 1)][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=2, help="beside the head, which runs no task")
    parser.add_argument("--tasks", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if os.environ.get(OUTER_NETWORK) in (None, os.readlink("/proc/self/ns/net")):
        start_over_in_namespaces()
    print_machine()
    rounds = compare(options.nodes, options.tasks, options.rounds)
    print(f"batchctl   {spread([ours for ours, _ in rounds], ',.0f')} tasks/s")
    print(f"Ray tasks  {spread([theirs for _, theirs in rounds], ',.0f')} tasks/s")
    print(f"ratio      {spread([ours / theirs for ours, theirs in rounds])}; target: 2 or more")


if __name__ == "__main__":
    main()
