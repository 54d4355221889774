"""How many tasks a pool finishes in a second if its workers do nothing, against the starts of `xargs -P`.

Ours are timed from CreateJob until WaitJob returns, on a pool that is warm, with a worker for each CPU. Each has its
attempt and its events committed. xargs starts `sh -c 'echo hi'`, as in array_rate.py.
"""

import sys

from array_rate import SLOTS, xargs_rate

from batchctl import Client
from harness import batchctl_server, print_machine, seconds, spread

WORKER = [sys.executable, "-c", "import batchctl.worker\nfor task in batchctl.worker.tasks(): pass"]
TASKS = 30_000
ROUNDS = 5


def our_rate(client: Client) -> float:
    jobs = []
    rate = TASKS / seconds(lambda: jobs.append(client.submit(pool="idle", array=TASKS).wait()))
    assert jobs[0].tasks.succeeded == TASKS
    return rate


def main() -> None:
    print_machine()
    with batchctl_server("--cpus", str(SLOTS)) as server, Client(home=server.home) as client:
        client.create_pool("idle", WORKER, size=SLOTS)
        rounds = [(our_rate(client), xargs_rate(server.home.parent / "xargs")) for _ in range(ROUNDS + 1)][1:]
    print(f"a pool    {spread([ours for ours, _ in rounds], ',.0f')} tasks/s")
    print(f"xargs -P  {spread([theirs for _, theirs in rounds], ',.0f')} tasks/s")
    print(f"ratio     {spread([ours / theirs for ours, theirs in rounds])}; target: 3 or more")


if __name__ == "__main__":
    main()
