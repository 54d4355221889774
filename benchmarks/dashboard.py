"""What open pages cost a running array, and how quickly the largest job and log open.

A viewer fetches its page at the pace of static/live.js, with no browser, whose own work would compete for the cores.
The million attempts are copies of one that ran, written straight into the database.
"""

import http.client
import sqlite3
import threading
import time
from contextlib import closing
from urllib.parse import urlsplit

from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.admin_service_pb2 import GetServerRequest
from batchctl.v1.admin_service_pb2_grpc import AdminServiceStub
from batchctl.v1.job_service_pb2_grpc import JobServiceStub
from harness import Server, batchctl_server, print_machine, seconds, spread, status_megabytes

TASKS = 5000
ROUNDS = 7
MILLION = 1_000_000


def fetch(address: str, path: str) -> bytes:
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        assert response.status == 200
        return response.read()


def view(address: str, path: str, done: threading.Event) -> None:
    while not done.wait(max(1, 5 * seconds(lambda: fetch(address, path)))):
        pass


def run(stub: JobServiceStub, **spec: object) -> int:
    job_id = stub.CreateJob(pb.CreateJobRequest(spec=spec)).job.job_id
    stub.WaitJob(pb.WaitJobRequest(job_id=job_id))
    return job_id


def array_seconds(stub: JobServiceStub, address: str, is_viewed: bool) -> float:
    start, done = time.perf_counter(), threading.Event()
    job_id = stub.CreateJob(pb.CreateJobRequest(spec={"run": "echo hi", "task_count": TASKS})).job.job_id
    for path in ("/", f"/jobs/{job_id}", "/nodes") if is_viewed else ():
        threading.Thread(target=view, args=(address, path, done)).start()
    assert stub.WaitJob(pb.WaitJobRequest(job_id=job_id)).job.tasks.succeeded == TASKS
    done.set()
    return time.perf_counter() - start


def job_of_a_million(stub: JobServiceStub, server: Server) -> int:
    """One task in a hundred has failed."""
    model = run(stub, run="exit $((BATCH_TASK_INDEX == 0))", task_count=100)
    job_id = model + 1000  # The server has not read this one yet, and so has nothing of it in memory.
    with closing(sqlite3.connect(server.home / "batchctl.db")) as database, database:

        def columns(table: str, skipped: int) -> str:
            return ", ".join(row[1] for row in database.execute(f"PRAGMA table_info({table})").fetchall()[skipped:])

        for table, key in (("jobs", "id"), ("submissions", "job_id")):
            copy = f"INSERT INTO {table} SELECT ?, {columns(table, 1)} FROM {table} WHERE {key} = ?"
            database.execute(copy, [job_id, model])
        database.execute(
            "UPDATE jobs SET total = :n, next_task = :n, succeeded = :n * 0.99, failed = :n * 0.01, "
            "policy = json_set(policy, '$.task_count', :n) WHERE id = :id",
            {"n": MILLION, "id": job_id},
        )
        database.execute(
            "UPDATE submissions SET spec = json_set(spec, '$.policy.task_count', ?) WHERE job_id = ?", [MILLION, job_id]
        )
        database.execute(
            "WITH RECURSIVE copies(n) AS (SELECT 0 UNION ALL SELECT n + 100 FROM copies WHERE n + 100 < ?) "
            f"INSERT INTO attempts SELECT ?, n + task_index, {columns('attempts', 2)} "
            "FROM copies CROSS JOIN attempts WHERE job_id = ?",
            [MILLION, job_id, model],
        )
    return job_id


def until_whole(address: str, path: str) -> None:
    while b"data-behind" in fetch(address, path):
        pass


def main() -> None:
    print_machine()
    with batchctl_server("--web", "127.0.0.1:0") as server:
        stub = JobServiceStub(server.channel)
        address = urlsplit(AdminServiceStub(server.channel).GetServer(GetServerRequest()).web_url).netloc
        before, first = status_megabytes(server.pid, "VmRSS"), seconds(lambda: fetch(address, "/"))
        print(f"the first page: {first:.2f} s and {status_megabytes(server.pid, 'VmRSS') - before:.0f} MB")

        ratios = [array_seconds(stub, address, False) / array_seconds(stub, address, True) for _ in range(ROUNDS)]
        print(f"the rate of an array with three pages open, against none: {spread(ratios)}")

        path = f"/jobs/{job_of_a_million(stub, server)}"
        whole = seconds(lambda: until_whole(address, path))
        again = [1000 * seconds(lambda: fetch(address, path)) for _ in range(ROUNDS)]
        print(f"a job of a million attempts: whole after {whole:.1f} s, and then {spread(again, '.0f')} ms")

        log = f"/jobs/{run(stub, run='yes a line of a very long log | head -c 1G')}/tasks/0"
        times = [
            1000 * seconds(lambda: fetch(address, log) + fetch(address, f"{log}/log/window")) for _ in range(ROUNDS)
        ]
        print(f"a log of 1 GiB, its page and its end: {spread(times, '.0f')} ms")


if __name__ == "__main__":
    main()
