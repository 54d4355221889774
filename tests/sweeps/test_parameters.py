"""Each point of a grid, a table and the inputs is one task, with its values as they were typed."""

import itertools
import uuid
from collections import Counter
from pathlib import Path

import pytest

import batchctl
from batchctl.app.launching import environment
from batchctl.errors import Invalid
from batchctl.spec import parameters
from batchctl.spec.spec import JobSpec
from batchctl.spec.sweeps import Parameter, Sweep
from batchctl.v1 import job_service_pb2 as pb
from harness.server import refused


def points_of(job):
    return [dict(task.env) for task in job.tasks()]


def files_in(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in Path(directory).rglob("*") if path.is_file()}


def test_each_point_gets_its_text_and_an_output_of_its_own(client):
    line, long = 'printf %s "$id|$text" > "${BATCH_OUTPUT%.*}.txt"', "x" * 300
    texts = r"1e-3,../a\,b $(c),0.1,0.2,0p1"
    client.submit(line, grid={"id": "007..008", "text": texts}, output_dir="out").wait(check=True)
    client.submit(line, grid={"id": [9], "text": [f"{long}1", f"{long}2"]}, output_dir="out").wait(check=True)
    found = files_in("out")
    assert (found["id=007,text=1e-3.txt"], found["id=007,text=0p1.txt"]) == ("007|1e-3", "007|0.1")
    assert found["id=008,text=%2E%2E%2Fa%2Cb%20%24%28c%29.txt"] == "008|../a,b $(c)"
    assert len(set(found.values())) == 12


def test_skip_existing_runs_the_points_that_have_no_output(client):
    # The command does not show the extension, so only the files' provenance tells whose they are.
    line = '[ ! -e stop-$n ] && echo $n > "$(printenv BATCH_OUTPUT).pt"'

    def run(values):
        job = client.submit(line, grid={"lr": [0.1], "n": values}, output_dir="out", skip_existing=True)
        job.wait()
        return job

    Path("stop-2").touch()
    assert [row["n"] for row in run("1..3").results()] == [1, 2, 3]
    wider = run("0..4")
    assert [(row["task"], row["n"]) for row in wider.results()] == [(0, 0), (2, 2), (4, 4)]
    Path("stop-2").unlink()
    assert wider.retry().wait(check=True).tasks.total == 1
    assert [row["n"] for row in run("2..6").results()] == [5, 6]
    with pytest.raises(batchctl.NothingToDo):
        run("0..6")
    assert files_in("out") == {f"lr=0p1,n={n}.pt": f"{n}\n" for n in range(7)}


def test_files_rows_and_a_grid_combine(client):
    Path("in").mkdir()
    for name in "ab":
        Path(f"in/{name}.txt").write_text(name)
    Path("runs.csv").write_text("model\nm\nm\n")
    line = 'echo $(cat "$BATCH_INPUT") $model $n > "$BATCH_OUTPUT"'
    options = {"each_file": "in/*", "each_row": "runs.csv", "grid": {"n": range(2)}, "output_dir": "out"}
    client.submit(line, **options).wait(check=True)
    Path("out/row2,model=m,n=0/b.txt").unlink()
    assert client.submit(line, **options, skip_existing=True).wait(check=True).tasks.total == 1
    every = itertools.product("ab", (1, 2), (0, 1))
    assert files_in("out") == {f"row{row},model=m,n={n}/{name}.txt": f"{name} m {n}\n" for name, row, n in every}


def test_a_million_points_are_stored_as_their_ranges(client, server):
    job = client.submit("true", grid={"a": "1..1000", "b": range(2000, 0, -2)}, hold=True)
    found = job.get()
    [last] = server.jobs.ListTasks(pb.ListTasksRequest(job_id=job.id, task_index=999_999)).tasks
    assert (found.tasks.total, dict(last.env)) == (1_000_000, {"a": "1000", "b": "2"})
    assert found.spec.ByteSize() < 500
    again = client.submit(spec=found.spec)
    assert again.get().spec == found.spec
    for one in (job, again):
        one.delete()


def test_a_sample_is_repeatable_and_a_larger_one_extends_it(client):
    def sample(size, seed):
        job = client.submit("true", grid={"a": range(10**9), "b": "x,y,z"}, sample=size, seed=seed, hold=True)
        points = points_of(job)
        job.delete()
        return points

    assert sample(5, 1) == sample(8, 1)[:5] != sample(5, 2)


def test_a_sample_has_no_point_twice_and_favours_none():
    def sample(seed, size=6, count=5):
        sweep = Sweep((Parameter("a", count=size),), sample=count, seed=seed)
        return [int(sweep.point(position).values["a"]) for position in range(sweep.task_count)]

    samples = list(map(sample, range(600)))
    assert {len(set(one)) for one in samples} == {5}
    assert all(70 < count < 130 for count in Counter(one[0] for one in samples).values())
    assert sample(0, count=99) == list(range(6))
    assert sample(7, size=1000) == [165, 459, 143, 39, 466], "stored jobs rely on the order"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grid": {"learning-rate": [1]}}, "not a variable name"),
        ({"grid": {"PATH": [1]}}, "find their programs"),
        ({"grid": {"BATCH_RESULT": [1]}}, "batchctl sets"),
        ({"grid": {"a": ""}}, "has no value"),
        ({"grid": {"a": "0.1..0.5"}}, "not a range"),
        ({"grid": {"a": [1, "1"]}}, "'1' twice"),
        ({"grid": {"a": "1..9999", "b": "1..9999"}}, "take some with `sample`"),
        ({"grid": {"a": [1]}, "each_row": [{"a": 2}]}, "two parameters are named 'a'"),
        ({"grid": {"a": [1]}, "secrets": {"a": "x"}}, "also a secret"),
        ({"grid": {"a": [1, 2]}, "array": 2}, "not both"),
        ({"grid": {"a": [1, 2]}, "gang": 2}, "cannot be in a gang"),
        ({"each_row": [{"BATCHCTL_HOME": 1}]}, "batchctl sets"),
        ({"grid": {"SHELLOPTS": [1]}}, "bash sets"),
        ({"grid": {"a": [1]}, "inputs": ["x"], "output_dir": "o", "skip_existing": True}, "needs `each_file`"),
        ({"sample": 3}, "nothing to choose from"),
        ({"grid": {"a": [1]}, "seed": 3}, "only chooses the points"),
    ],
)
def test_what_would_not_do_as_it_says_is_refused(client, options, cause):
    with pytest.raises(batchctl.InvalidRequest, match=cause):
        client.submit("true", **options)


def test_the_server_checks_names_itself(server):
    for spec in (
        {"grid": [{"name": "PATH", "values": ["/"]}]},
        {"columns": ["a"], "task_env": [{"env": {"PATH": "/"}}]},
    ):
        with refused("INVALID_ARGUMENT", "PATH"):
            server.jobs.CreateJob(pb.CreateJobRequest(spec={"run": "true", **spec}))


def test_no_variable_of_ours_can_be_a_parameter():
    parameters.check_name("grid", "BATCH_SIZE")
    for is_worker in (False, True):
        for name in environment.reserved(JobSpec(inputs="x", output_dir="x"), is_worker=is_worker, has_gpus=True):
            with pytest.raises(Invalid, match="batchctl sets"):
                parameters.check_name("grid", name)


def test_a_table_can_be_read_when_its_job_is_ready(client):
    first = client.submit("printf 'a;b\\n1;x\\n2;y\\n' > runs.csv", hold=True)
    job = client.submit("true", each_row="runs.csv", grid={"c": "3,4"}, expand_at_start=True, after=first)
    assert points_of(job) == [{}]
    first.release()
    job.wait(check=True)
    assert ["".join(map(point.get, "abc")) for point in points_of(job)] == ["1x3", "1x4", "2y3", "2y4"]


def test_a_schedule_keeps_its_sweep_through_an_update(client):
    options = {"every": "1000d", "grid": {"a": "1,2"}, "inputs": ["x", "y"]}
    schedule = client.create_schedule(f"s{uuid.uuid4().hex[:8]}", "false", **options)
    schedule.update("true")
    with pytest.raises(batchctl.InvalidRequest, match="sweep in a schedule"):
        client.create_schedule("skips", "true", every="1d", grid={"a": "1,2"}, output_dir="out", skip_existing=True)
    with pytest.raises(batchctl.InvalidRequest, match="whole job again"):
        schedule.update(grid={"a": "3"})
    job = client.job(schedule.trigger().job_ids[0])
    job.wait(check=True)
    schedule.delete()
    assert [task.input + task.env["a"] for task in job.tasks()] == ["x1", "x2", "y1", "y2"]


def test_a_remote_client_gets_the_output_of_each_point(client, server, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for path in map(Path, ("code/job", "in/a")):
        path.parent.mkdir()
        path.write_text('echo $lr $(wc -l < "$BATCH_INPUT") > "$BATCH_OUTPUT"')
    options = {"upload": "code", "each_file": "in/*", "output_dir": "out", "skip_existing": True}
    with batchctl.Client(server.address, token=server.new_token("sweeper")) as remote:
        for values in ("0.1", "0.1,0.2"):
            job = remote.submit("sh job", grid={"lr": values}, **options)
            assert job.wait(check=True).tasks.total == 1
            job.download_outputs()
    assert files_in("out") == {"lr=0p1/a": "0.1 0\n", "lr=0p2/a": "0.2 0\n"}
