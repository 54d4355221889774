"""What open pages cost a running array, and how quickly the largest job and log open.

A viewer fetches its page at the pace of static/live.js, with no browser, whose own work would compete for the cores.
The million attempts are copies of one that ran, written straight into the database.
"""

import http.client
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from urllib.parse import urlsplit

from batchctl.v1.admin_service_pb2 import GetServerRequest
from batchctl.v1.admin_service_pb2_grpc import AdminServiceStub
from benchmarks import homes, machine
from benchmarks.figures import Figure
from benchmarks.plan import Plan, seconds
from benchmarks.rows import output, tail
from benchmarks.server import Server

TASKS = 5000
MODELS = 100


def fetch(address: str, path: str) -> bytes:
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        assert response.status == 200
        return response.read()


def view(address: str, path: str, done: threading.Event) -> None:
    while not done.wait(max(1, 5 * seconds(lambda: fetch(address, path)))):
        pass


def array_rate(server: Server, address: str, tasks: int, is_viewed: bool) -> float:
    start, done = time.perf_counter(), threading.Event()
    job_id = server.submit(run="echo hi", task_count=tasks)
    for path in ("/", f"/jobs/{job_id}", "/nodes") if is_viewed else ():
        threading.Thread(target=view, args=(address, path, done), daemon=True).start()
    assert server.wait(job_id).tasks.succeeded == tasks
    done.set()
    return tasks / (time.perf_counter() - start)


def job_of_many(server: Server, tasks: int) -> int:
    """One task in a hundred has failed."""
    model = server.wait(server.submit(run="exit $((BATCH_TASK_INDEX == 0))", task_count=MODELS)).job_id
    step = 1000  # to an id that the server has not read yet, and so has nothing of in memory
    job_id = model + step
    with closing(sqlite3.connect(server.home / "batchctl.db")) as database, database:
        for table, key in (("jobs", "id"), ("submissions", "job_id"), ("attempts", "job_id")):
            homes.copy_rows(database, table, 1, {key: step}, f"{key} = {model}")
        homes.copy_rows(database, "attempts", tasks // MODELS - 1, {"task_index": MODELS}, f"job_id = {job_id}")
        database.execute(
            "UPDATE jobs SET total = :n, next_task = :n, succeeded = :n - :failed, failed = :failed, "
            "policy = json_set(policy, '$.task_count', :n) WHERE id = :id",
            {"n": tasks, "failed": tasks // MODELS, "id": job_id},
        )
        database.execute(
            "UPDATE submissions SET spec = json_set(spec, '$.policy.task_count', ?) WHERE job_id = ?", [tasks, job_id]
        )
    return job_id


def until_whole(address: str, path: str) -> None:
    while b"data-behind" in fetch(address, path):
        pass


def fetch_times(address: str, *paths: str) -> list[float]:
    return [1000 * seconds(lambda: [fetch(address, path) for path in paths]) for _ in range(7)]


def measure(plan: Plan) -> Iterator[Figure]:
    size, tasks, attempts = plan.size(output.BYTES), plan.size(TASKS), MODELS * plan.size(homes.MILLION // MODELS)
    with tail.server_with_log(plan, size) as server:
        address = urlsplit(AdminServiceStub(server.channel).GetServer(GetServerRequest()).web_url).netloc
        before, first = machine.megabytes(server.pid, "VmRSS"), seconds(lambda: fetch(address, "/"))
        yield Figure("The first page, which loads the dashboard", "s", [first])
        yield Figure("The memory that this adds", "MB", [machine.megabytes(server.pid, "VmRSS") - before])

        sides = {is_viewed: partial(array_rate, server, address, tasks, is_viewed) for is_viewed in (True, False)}
        viewed, alone = plan.take_turns(sides).values()
        yield Figure(f"{tasks:,} short tasks with three pages open", "tasks/s", viewed, "With none", alone)

        path = f"/jobs/{job_of_many(server, attempts)}"
        whole = seconds(lambda: until_whole(address, path))
        yield Figure(f"The page of a job with {attempts:,} attempts, until it is whole", "s", [whole])
        yield Figure("Each later fetch of it", "ms", fetch_times(address, path))

        log = f"/jobs/{tail.JOB_ID}/tasks/0"
        work = f"The page and the end of a log of {output.amount(size)}"
        yield Figure(work, "ms", fetch_times(address, log, f"{log}/log/window"))
