"""A task's result is committed with its attempt, and `results` makes a table of them."""

import csv
import io
import json
import math
import sys
import uuid
from pathlib import Path

import pandas
import pytest

import batchctl
from batchctl.v1.job_pb2 import FAILURE_KIND_RESULT
from harness.conditions import until
from harness.dashboard import Dashboard

ECHO = 'printf %s "$BATCH_INPUT" > "$BATCH_RESULT"'
RESULTS = [
    {"score": 9, "note": "=1+1", "lr": 0.001},
    {"score": math.nan, "note": 'a, "b"\n<i>c'},
    {"score": 10.5, "note": "-2", "ok": True},
    {"score": -(2**70), "more": {"k": [math.inf]}},
    {"score": "n/a"},
]


@pytest.fixture(scope="module")
def sweep(local_server, tmp_path_factory):
    """Its last task fails, and gives no result."""
    directory = tmp_path_factory.mktemp("sweep")
    for number, result in enumerate(RESULTS):
        (directory / str(number)).write_text(json.dumps(result))
    with batchctl.Client(home=local_server.home, start_server=False) as client:
        grid = {"lr": "1e-3,3e-4,-1", "task": "007,8"}
        job = client.submit('cp $BATCH_TASK_INDEX "$BATCH_RESULT"', grid=grid, workdir=directory)
        job.wait()
        yield job


def test_results_go_straight_into_pandas(sweep):
    frame = pandas.DataFrame(sweep.results())
    assert list(frame) == ["batch_task", "state", "lr", "task", "score", "note", "result.lr", "ok", "more"]
    assert list(frame.lr) == [0.001, 0.001, 0.0003, 0.0003, -1, -1]
    assert list(frame.task[:2]) == ["007", "8"]
    assert (list(frame.state[-2:]), frame.score[3]) == (["SUCCEEDED", "FAILED"], -(2**70))


@pytest.mark.parametrize(
    ("query", "tasks"),
    [
        ({"sort": "-score"}, [2, 0, 3, 4, 1, 5]),
        ({"sort": "score", "limit": 4}, [3, 0, 2, 4]),
        ({"sort": "lr,-task"}, [5, 4, 3, 2, 1, 0]),
        ({"sort": "-score", "limit": 2}, [2, 0]),
        ({"sort": "-lr,-task", "limit": 3, "where": "score != 9"}, [1, 3, 2]),
        ({"limit": 2}, [0, 1]),
        ({"limit": 0}, []),
        ({"where": "score > 9"}, [2]),
        ({"where": "score>=9 and not (lr = 0.001)"}, [2]),
        ({"where": "lr == '1e-3' && task != 7 || state = failed"}, [1, 5]),
        ({"where": "score is null"}, [1, 5]),
        ({"where": "score in (9, n/a) or ok == True"}, [0, 2, 4]),
        ({"where": "`result.lr` == lr"}, [0]),
        ({"where": 'note == "\'; DROP TABLE attempts; --"'}, []),
    ],
    ids=str,
)
def test_sorting_and_filtering(sweep, query, tasks):
    assert [row["batch_task"] for row in sweep.results(**query)] == tasks


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ({"sort": "-scor"}, "no column 'scor'. The columns are batch_task, state, lr"),
        ({"where": "score > tpyo"}, "no column 'tpyo'"),
        ({"where": "score >"}, "ends where it needs a value"),
        ({"where": "score > 1; SELECT 1"}, "no column '1;'"),
        ({"where": "score + 1 > 2"}, "has '\\+' where it needs"),
        ({"where": "__import__('os').getpid() > 0"}, "no column '__import__'"),
        ({"where": "(" * 500}, "nested more than"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_query_is_explained(sweep, query, cause):
    with pytest.raises(batchctl.InvalidRequest, match=cause):
        sweep.results(**query)


def test_csv_has_numbers_and_no_formulas_and_json_is_strict(sweep, local_server):
    rows = list(csv.DictReader(io.StringIO(local_server.cli("results", sweep.id, "--csv").stdout)))
    assert [row["note"] for row in rows[:3]] == ["'=1+1", RESULTS[1]["note"], "-2"]
    assert [row["lr"] for row in rows[::2]] == ["1e-3", "3e-4", "-1"]
    assert (rows[0]["task"], rows[3]["score"]) == ("007", str(-(2**70)))
    printed = local_server.cli("results", sweep.id, "--json", "--sort=-score").stdout
    rows = json.loads(printed, parse_constant=pytest.fail)
    assert [row["score"] for row in rows] == [10.5, 9, -(2**70), "n/a", None, None]


def test_tasks_are_shown_by_their_parameters(sweep, local_server):
    web, path = Dashboard(local_server), f"/jobs/{sweep.id}"
    assert "lr=-1 task=8" in local_server.cli("status", sweep.id).stdout
    assert "lr=-1 task=8" in web.get(path).text
    assert "lr=3e-4 task=007" in web.get(f"{path}/tasks").text


def test_the_dashboard_sorts_filters_and_plots(sweep, local_server):
    def page(query):
        path = f"/jobs/{sweep.id}/results?{query}"
        return until(lambda: "Reading the" not in (reply := Dashboard(local_server).get(path)).text and reply)

    best = page("sort=-score&x=task")
    assert best.html.index('id="task-2"') < best.html.index('id="task-0"')
    assert (best.html.count("<circle"), "score against task" in best.text, "<i>c" in best.html) == (3, True, False)
    assert page("where=score%3E9").html.count("<circle") == 1
    assert "no column 'x'" in page("where=x%3E9").text


@pytest.mark.on_both_engines
def test_a_bad_result_fails_its_task_and_says_why(client):
    causes = {
        '{"a": NaN}': "",
        '{"a": 1': "is not valid JSON: Expecting ',' delimiter",
        "0.9": "is a number, not a JSON object",
        " ": "is empty",
        json.dumps({"a": "x" * 70_000}): "is larger than 64KiB",
        '{"a":' * 40 + "1" + "}" * 40: "is nested more than",
    }
    job = client.submit(ECHO, inputs=list(causes))
    pipe = client.submit('mkfifo "$BATCH_RESULT"')
    assert "not an ordinary file" in pipe.wait().failure.message
    job.wait()
    good, *bad = (task.latest_attempt for task in job.tasks())
    assert (good.result, good.HasField("failure")) == ('{"a":NaN}', False)
    for attempt, cause in zip(bad, list(causes.values())[1:], strict=True):
        assert (attempt.failure.kind, attempt.result) == (FAILURE_KIND_RESULT, "")
        assert cause in attempt.failure.message


def test_the_table_of_a_retry_is_whole(client, caplog):
    line = 'echo "{\\"by\\": $BATCH_JOB_ID}" > "$BATCH_RESULT"; ! rm fail-$n 2>/dev/null'
    for n in (2, 3):
        Path(f"fail-{n}").touch()
    jobs = [client.submit(line, grid={"n": "1..3"})]
    jobs[0].wait()
    Path("fail-3").touch()
    for _ in range(2):
        jobs.append(jobs[-1].retry())
        jobs[-1].wait()
    whole = [{"task": n, "job": job.id, "state": "SUCCEEDED", "n": n + 1, "by": job.id} for n, job in enumerate(jobs)]
    assert jobs[2].results() == whole
    assert [(row["state"], row["by"]) for row in jobs[0].results()][1] == ("FAILED", jobs[0].id)
    jobs[1].delete()
    assert jobs[2].results()[::2] == whole[::2]
    assert f"job {jobs[1].id} was deleted" in caplog.text


def test_an_attempt_does_not_get_the_result_of_the_one_before(client):
    line = '[ $BATCH_TASK_RETRY_ATTEMPT = 1 ] || { echo \'{"a": 1}\' > "$BATCH_RESULT"; exit 1; }'
    job = client.submit(line, retries=1, retry_delay=0)
    job.wait(check=True)
    assert job.results() == [{"task": 0, "state": "SUCCEEDED"}]


@pytest.mark.on_both_engines
def test_a_worker_returns_a_result_and_survives_a_bad_one(client):
    program = """
import array, batchctl.worker
for task in batchctl.worker.tasks():
    values = {"array": array.array("i", [1]), "long": "x" * 65_000, "huge": "x" * 300_000, "set": {1}, "last": 2}
    task.result = {"value": values[task.env["kind"]]}
"""
    pool = client.create_pool(f"p{uuid.uuid4().hex[:8]}", [sys.executable, "-c", program], size=1)
    job = client.submit(pool=pool.name, grid={"kind": "array,long,huge,set,last"})
    job.wait()
    assert not pool.get().crashed_workers
    pool.delete()
    assert [row["value"] for row in job.results()] == [[1], "x" * 65_000, None, None, 2]
    assert ["larger than" in one.failure.message for one in job.failures()] == [True, False]


def test_a_result_outlives_a_server_that_was_away(serve, gate):
    server = serve()
    job_id = server.submit(run=f'{gate}; echo "$RESULT" > "$BATCH_RESULT"', env={"RESULT": '{"a": 1}'})
    gate.wait_until_reached()
    server.kill()
    gate.open()
    with batchctl.Client(home=serve().home, start_server=False) as client:
        client.job(job_id).wait(check=True)
        assert client.job(job_id).results() == [{"task": 0, "state": "SUCCEEDED", "a": 1}]


def test_a_volume_that_hides_the_home_does_not_hide_the_result(client, server, tmp_path):
    write = "import os; open(os.environ['BATCH_RESULT'], 'w').write('{\"a\": 1}')"
    command = [sys.executable, "-c", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {write!r}])"]
    job = server.wait(
        server.submit(command=command, volumes=[{"source": str(tmp_path), "mount_path": str(server.home)}])
    )
    assert client.job(job.job_id).results() == [{"task": 0, "state": "SUCCEEDED", "a": 1}]


def test_a_result_is_its_users_and_cannot_show_another_file(team):
    ann = team.as_user("ann")
    lines = ("umask 077; echo '{\"a\": 1}' > $BATCH_RESULT", "ln -s /etc/hostname $BATCH_RESULT")
    good, link = (ann.wait(ann.submit(line)) for line in lines)
    assert ann.attempts(good.job_id)[0].result == '{"a":1}'
    assert "not an ordinary file" in link.failure.message
