"""How many tasks of `sh -c 'echo hi'` finish in a second on Ray, against Ray tasks that each call subprocess.run.

Both take turns on one cluster, whose nodes share this machine's CPUs, and each warms up before every round.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks import isolation
from benchmarks.figures import Figure, Target
from benchmarks.machine import SLOTS
from benchmarks.peers.starters import COMMAND, OUTPUT
from benchmarks.plan import Plan, timed
from benchmarks.rows.array import our_rate
from benchmarks.server import serving

TASKS = 2000
NODES = 2  # beside the head, which runs no task
CPUS_A_NODE = max(SLOTS // NODES, 1)
STORE = 80 * 1024 * 1024
WARM_UP = 200


@contextmanager
def ray_cluster() -> Iterator[str]:
    """Gives its address, and makes this process a driver of it."""
    import ray
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory(dir="/tmp") as os.environ["RAY_TMPDIR"]:  # Ray's sockets need a short path.
        head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": STORE, "no_monitor": True}
        cluster = Cluster(initialize_head=True, head_node_args=head, enable_token_auth=False)
        try:
            for _ in range(NODES):
                cluster.add_node(num_cpus=CPUS_A_NODE, object_store_memory=STORE)
            ray.init(cluster.address, logging_level="WARNING")
            yield cluster.address
        finally:
            ray.shutdown()
            cluster.shutdown()


def compare(plan: Plan, tasks: int) -> dict[str, list[float]]:
    """Only for `isolation.call`."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_MODE="disabled")
    import ray

    @ray.remote(num_cpus=1)
    def echo() -> bytes:
        return subprocess.run(COMMAND, stdout=subprocess.PIPE, check=True).stdout

    def ray_rate(count: int) -> float:
        took, outputs = timed(lambda: ray.get([echo.remote() for _ in range(count)]))
        assert outputs == [OUTPUT.encode()] * count
        return count / took

    def warm(rate_of: Callable[[int], float]) -> float:
        while ray.available_resources().get("CPU") != NODES * CPUS_A_NODE:  # The other side keeps them for a while.
            time.sleep(0.1)
        rate_of(WARM_UP)
        return rate_of(tasks)

    with ray_cluster() as address, serving(plan.directory(), "--engine", "ray", "--ray-address", address) as server:
        return plan.take_turns({"ours": partial(warm, partial(our_rate, server)), "ray": partial(warm, ray_rate)})


def measure(plan: Plan) -> Iterator[Figure]:
    tasks = plan.size(TASKS)
    ours, theirs = isolation.call(compare, plan, tasks).values()
    work = f"{tasks:,} tasks of `sh -c 'echo hi'` on {NODES} Ray nodes"
    yield Figure(work, "tasks/s", ours, "Ray tasks that call `subprocess.run`", theirs, Target("at least", 2))
