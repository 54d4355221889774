"""How long one job of `true` takes on an idle server, from AddJob until the caller knows that it has ended.

The peer is task-spooler: `tsp -f true` queues the job and returns when it has ended. It keeps its queue in
memory only, so the budget adds the three commits that we make: added, started, ended. It runs the program with no
shell, as our `command` does. A `codegen` is a script, so that figure includes starting bash.
"""

import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable

from batchctl.jobs.v1 import jobs_pb2 as pb
from batchctl.jobs.v1 import jobs_pb2_grpc as rpc
from harness import batchctl_server, print_machine, seconds, spread

ROUNDS = 20
JOBS_PER_ROUND = 50


def milliseconds(work: Callable[[], object]) -> float:
    return 1000 * statistics.median(seconds(work) for _ in range(JOBS_PER_ROUND))


def run_ours(stub: rpc.JobsServiceStub, **what: object) -> None:
    job_id = stub.AddJob(pb.AddJobRequest()).job_id
    stub.QueueJob(pb.QueueJobRequest(job_id=job_id, **what))
    assert [reply.exit_code for reply in stub.TailLogs(pb.TailLogsRequest(job_id=job_id, follow=True))] == [0]


def sync_one_page(fd: int) -> None:
    os.write(fd, bytes(4096))
    os.fsync(fd)


def main() -> None:
    tsp = shutil.which("tsp") or sys.exit("error: needs task-spooler. On Debian: apt-get install task-spooler")
    print_machine()
    with batchctl_server() as server, open(server.home.parent / "fsync", "wb") as file:
        stub = rpc.JobsServiceStub(server.channel)
        env = {**os.environ, "TS_SOCKET": str(server.home.parent / "tsp"), "TMPDIR": str(server.home.parent)}

        def run_theirs() -> None:
            subprocess.run([tsp, "-f", "true"], env=env, stdout=subprocess.DEVNULL, check=True)

        works = {
            "codegen": lambda: run_ours(stub, codegen="true"),
            "command": lambda: run_ours(stub, spec={"command": ["true"]}),
            "task-spooler": run_theirs,
            "one fsync": lambda: sync_one_page(file.fileno()),
        }
        try:
            rounds = [{name: milliseconds(work) for name, work in works.items()} for _ in range(ROUNDS + 1)][1:]
        finally:
            subprocess.run([tsp, "-K"], env=env, check=False)
    for name in works:
        print(f"{name:<13} {spread([times[name] for times in rounds])} ms")
    for name in ("codegen", "command"):
        ratios = [(times[name] - 3 * times["one fsync"]) / times["task-spooler"] for times in rounds]
        print(f"{name} ratio {spread(ratios)} after three fsyncs; target: 5 or less")


if __name__ == "__main__":
    main()
