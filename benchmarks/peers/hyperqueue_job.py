"""`hyperqueue_job.py SLOTS COUNT COMMAND...` runs one job here. It is for the Python that has HyperQueue."""

import os
import subprocess
import sys

from hyperqueue import Client, Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

SERVER_DIRECTORY = os.path.abspath("server")


def serve(slots: int) -> None:
    """The workers are threads of this process, and fork it for each task. So the job is built in another."""
    os.mkdir(SERVER_DIRECTORY)
    with LocalCluster(SERVER_DIRECTORY) as cluster:
        for _ in range(slots):  # One large worker is slower: it leaves the cores idle for longer.
            cluster.start_worker(WorkerConfig(cores=1))
        subprocess.run([sys.executable, "-I", __file__, "submit", *sys.argv[2:]], check=True)


def submit(count: int, command: list[str]) -> None:
    client, job = Client(SERVER_DIRECTORY), Job(default_workdir=".")
    for _ in range(count):
        job.program(command, stderr=None)  # one file a task, as we have
    client.wait_for_jobs([client.submit(job)])


if sys.argv[1] == "submit":
    submit(int(sys.argv[2]), sys.argv[3:])
else:
    serve(int(sys.argv[1]))
