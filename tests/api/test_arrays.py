"""Jobs of many tasks: their indexes, inputs and outputs."""

import os
import stat

import pytest

from batchctl.jobs.v1 import jobs_pb2 as sky
from batchctl.v1 import event_pb2, job_pb2
from batchctl.v1 import job_service_pb2 as pb
from harness.conditions import counter, until
from harness.server import cause_of, counts_of, refused, state_of


def test_each_index_runs_once_and_has_its_own_log(server):
    job = server.wait(server.submit("echo $BATCH_TASK_INDEX/$BATCH_TASK_COUNT", first_task_index=9_998, task_count=4))

    assert counts_of(job) == {"total": 4, "succeeded": 4}
    assert [server.log(job.job_id, task_index=n) for n in (9_998, 10_001)] == [b"9998/4\n", b"10001/4\n"]
    assert server.log(job.job_id) == b"9998/4\n"
    with refused("NOT_FOUND", "task_index"):
        server.log(job.job_id, task_index=0)


def test_a_job_fails_only_once_every_task_has_ended(server, gate):
    job_id = server.submit(f"[ $BATCH_TASK_INDEX = 1 ] && exit 3; {gate}", task_count=3)
    until(lambda: server.job(job_id).tasks.failed)
    assert (server.state(job_id), server.status(job_id)) == ("RUNNING", "RUNNING")

    gate.open()

    job = server.wait(job_id)
    assert (state_of(job), job.failure.message) == ("FAILED", "task 1: exited with code 3")
    assert server.sky.GetJobExitCodes(sky.GetJobExitCodesRequest(job_id=job_id)).exit_codes == [0, 3, 0]


def test_inputs_reach_their_tasks_as_they_are(server):
    inputs = ["a b", "'\"", "$(touch x)", "-rf", "line\nbreak", "", "日本"]
    job_id = server.wait(server.submit(command=["printenv", "BATCH_INPUT"], inputs=inputs)).job_id

    assert [server.log(job_id, task_index=n).decode()[:-1] for n in range(len(inputs))] == inputs
    assert [task.input for task in server.tasks(job_id)] == inputs


def test_each_index_can_have_its_own_environment(server):
    task_env = [{"env": {"RATE": "0.1"}}, {"env": {"BATCH_TASK_INDEX": "mine"}}]
    job_id = server.wait(server.submit("echo $RATE $BATCH_TASK_INDEX", env={"RATE": "1"}, task_env=task_env)).job_id

    assert [server.log(job_id, task_index=n) for n in (0, 1)] == [b"0.1 0\n", b"1 1\n"]
    assert server.tasks(job_id)[0].env == {"RATE": "0.1"}


def test_a_variable_that_batchctl_sets_itself_is_warned_about(server):
    assert "BATCH_JOB_ID has no effect" in server.cli("submit", "--env", "BATCH_JOB_ID=1", "true").stderr


def test_a_fetched_spec_does_not_run_silently_without_its_inputs_or_secrets(server):
    spec = server.job(server.submit("true", inputs=["a"], secrets={"KEY": "k"})).spec

    with refused("INVALID_ARGUMENT", "inputs"):
        server.jobs.CreateJob(pb.CreateJobRequest(spec=spec))
    spec.inputs.append("b")
    assert server.jobs.CreateJob(pb.CreateJobRequest(spec=spec)).warnings == ["secrets: 'KEY' is empty"]


def test_a_list_larger_than_a_message_is_streamed_and_read_in_pages(serve):
    server, inputs = serve(), [f"{number:040}" for number in range(200_000)]
    parts = [pb.CreateLargeJobRequest(job={"spec": {"run": "echo $BATCH_INPUT", "hold": True}})]
    parts += [pb.CreateLargeJobRequest(inputs=inputs[start : start + 30_001]) for start in range(0, 200_000, 30_001)]

    with refused("INVALID_ARGUMENT", "last"):
        server.jobs.CreateLargeJob(iter(parts))
    job = server.jobs.CreateLargeJob(iter([*parts, pb.CreateLargeJobRequest(last=True)])).job

    assert (job.job_id, job.tasks.total) == (1, 200_000)
    assert server.job(1).ByteSize() < 1000
    server.cancel(1, task_index=199_999)
    assert [task.input for task in server.tasks(1, states=["TASK_STATE_CANCELLED"])] == inputs[-1:]


def test_an_empty_stream_is_refused(server):
    with refused("INVALID_ARGUMENT", "inputs", "empty"):
        server.jobs.CreateLargeJob(iter([pb.CreateLargeJobRequest(job={"spec": {"run": "true"}}, last=True)]))


def test_ten_million_tasks_are_a_range_that_ends_with_one_event(serve, gate):
    server = serve("--cpus", "2")
    server.output_of("true")
    resident_kb = counter(server.process.pid, "status", "VmRSS")

    job_id = server.submit(gate, task_count=10_000_000)
    gate.wait_until_reached(2)
    server.cancel(job_id)

    assert counts_of(server.wait(job_id)) == {"total": 10_000_000, "cancelled": 10_000_000}
    assert len(server.events(job_id)) < 20
    assert len(server.attempts(job_id)) == 2
    assert counter(server.process.pid, "status", "VmRSS") - resident_kb < 20_000
    with refused("RESOURCE_EXHAUSTED", "ListTasks"):
        server.sky.GetJobExitCodes(sky.GetJobExitCodesRequest(job_id=job_id))


def test_tasks_are_listed_by_state_whether_or_not_they_ever_started(server, gate):
    job_id = server.submit(
        f"case $BATCH_TASK_INDEX in 0) exit;; 1) exit 1;; esac; {gate}", task_count=7, max_parallel=1
    )
    gate.wait_until_reached()
    until(lambda: server.job(job_id).tasks.running)
    server.cancel(job_id, task_index=5)

    def indexes(*states):
        return [
            task.task_index for task in server.tasks(job_id, page_size=2, states=[f"TASK_STATE_{s}" for s in states])
        ]

    assert indexes() == list(range(7))
    assert [task.task_index for task in server.tasks(job_id, task_index=4)] == [4]
    assert (indexes("PENDING"), indexes("RUNNING"), indexes("FAILED", "CANCELLED")) == ([3, 4, 6], [2], [1, 5])
    server.cancel(job_id)
    server.wait(job_id)
    assert (indexes("PENDING"), indexes("CANCELLED")) == ([], [2, 3, 4, 5, 6])


def test_failures_are_grouped_by_cause(server):
    job_id = server.wait(
        server.submit("exit $((BATCH_TASK_INDEX % 4 == 0 ? 2 : BATCH_TASK_INDEX % 2))", task_count=16)
    ).job_id

    groups = server.jobs.ListFailures(pb.ListFailuresRequest(job_id=job_id)).groups

    assert [(group.failure.message, group.task_count, list(group.task_indexes)) for group in groups] == [
        ("exited with code 1", 8, [1, 3, 5, 7, 9]),
        ("exited with code 2", 4, [0, 4, 8, 12]),
    ]


def test_no_more_than_max_parallel_run_and_the_limit_can_be_changed(server, gate):
    job_id = server.submit(gate, task_count=9, max_parallel=2)
    gate.wait_until_reached(2)
    assert len(server.attempts(job_id)) == 2
    assert server.job(job_id).wait_reason.message == "runs at most 2 tasks at once"

    server.jobs.UpdateJob(pb.UpdateJobRequest(job_id=job_id, max_parallel=5))

    gate.wait_until_reached(5)
    assert (len(server.attempts(job_id)), server.job(job_id).spec.max_parallel) == (5, 5)


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["", "true"])
def test_short_tasks_have_their_start_and_their_process_however_they_end(server, setup):
    line = "echo $$; exit $((BATCH_TASK_INDEX % 2))"
    job = server.wait(server.submit(line, setup=setup, task_count=200, max_parallel=1))

    assert counts_of(job) == {"total": 200, "succeeded": 100, "failed": 100}
    phases = ["ASSIGNED", "SETUP", "RUN"] if setup else ["ASSIGNED", "RUN"]
    for attempt in server.attempts(job.job_id):
        assert [job_pb2.PhaseKind.Name(phase.kind).removeprefix("PHASE_KIND_") for phase in attempt.phases] == phases
        assert attempt.start_time.ToNanoseconds() < attempt.end_time.ToNanoseconds()
        assert setup or attempt.pid == int(server.log(job.job_id, task_index=attempt.task_index))


@pytest.mark.slow
def test_short_tasks_are_reported_to_start_in_their_order_though_their_results_wait_for_outputs(server, tmp_path):
    job_id = server.submit(': > "$BATCH_OUTPUT"', output_dir=str(tmp_path), task_count=300, max_parallel=1)
    assert server.outcome(job_id) == "SUCCEEDED"

    start_times = {attempt.task_index: attempt.start_time.ToNanoseconds() for attempt in server.attempts(job_id)}
    starts = [event for event in server.events(job_id) if event.task.type == event_pb2.TASK_EVENT_TYPE_RUNNING]
    assert [event.task_index for event in starts] == sorted(start_times, key=start_times.get)


@pytest.mark.slow
def test_short_tasks_keep_to_max_parallel_too(server, tmp_path):
    alone = f"set -C; : > {tmp_path}/busy && exec rm {tmp_path}/busy"
    assert server.outcome(server.submit(command=["sh", "-c", alone], task_count=300, max_parallel=1)) == "SUCCEEDED"


def test_in_order_waits_for_a_task_and_its_retries(server, tmp_path):
    line = f"echo $BATCH_TASK_INDEX >> {tmp_path}/order; [ $BATCH_TASK_INDEX.$BATCH_TASK_RETRY_ATTEMPT != 1.0 ]"
    server.output_of(line, task_count=4, in_order=True, retries=1, retry_delay={"nanos": 200_000_000})
    assert (tmp_path / "order").read_text().split() == ["0", "1", "1", "2", "3"]


def test_a_job_stops_after_as_many_failures_as_it_allows(server):
    job = server.wait(server.submit("[ $BATCH_TASK_INDEX -lt 50 ]", task_count=1000, max_parallel=1, max_failures=3))

    assert cause_of(job) == "MAX_FAILURES"
    assert counts_of(job) == {"total": 1000, "succeeded": 50, "failed": 3, "cancelled": 947}


def test_an_output_mirrors_its_input_and_appears_only_on_success(server, gate, tmp_path):
    inputs, out = (
        [f"/in/{name}" for name in ("good.txt", "sub dir/good.txt", "bad.txt", "killed.txt")],
        tmp_path / "out",
    )
    line = f"""echo "$BATCH_INPUT" > "$BATCH_OUTPUT"; basename "$BATCH_OUTPUT"
        case $BATCH_INPUT in *bad*) exit 1;; *killed*) {gate};; esac"""
    job_id = server.submit(line, inputs=inputs, input_root="/in", output_dir="out", workdir=str(tmp_path))
    gate.wait_until_reached()
    assert not (out / "killed.txt").exists()

    server.cancel(job_id, task_index=3)
    server.wait(job_id)

    assert sorted(str(path.relative_to(out)) for path in out.glob("[!.]*/**/*")) == ["sub dir/good.txt"]
    assert sorted(path.name for path in out.glob("[!.]*")) == ["good.txt", "sub dir"]
    assert [path.name for path in out.glob(".*/*")] == ["killed.txt"]  # The cancelled task's is kept, hidden.
    assert (out / "sub dir/good.txt").read_text() == "/in/sub dir/good.txt\n"
    assert server.log(job_id, task_index=1) == b"good.txt\n"
    assert stat.S_IMODE((out / "sub dir").stat().st_mode) == 0o755


def test_what_a_task_puts_beside_its_output_moves_too(server, tmp_path):
    line = 'cd "${BATCH_OUTPUT%/*}"; mkdir masks; touch "$BATCH_OUTPUT.png" masks/$BATCH_TASK_INDEX'
    server.output_of(line, task_count=2, output_dir=str(tmp_path))

    assert sorted(os.listdir(tmp_path)) == ["0.png", "1.png", "masks"]
    assert sorted(os.listdir(tmp_path / "masks")) == ["0", "1"]


def test_an_output_that_cannot_be_placed_fails_its_task(server, tmp_path):
    (tmp_path / "0/occupied").mkdir(parents=True)

    assert cause_of(server.wait(server.submit('touch "$BATCH_OUTPUT"', output_dir=str(tmp_path)))) == "OUTPUT"
    assert cause_of(server.wait(server.submit("true", output_dir="/dev/null/out"))) == "COULD_NOT_START"
    assert (os.listdir(tmp_path / "0"), len(list(tmp_path.glob(".batchctl-*-kept")))) == (["occupied"], 1)


@pytest.mark.parametrize("path", ["/elsewhere/a", "/in/../a", "/input/a", "/in/"])
def test_an_input_outside_its_root_is_refused(server, path):
    with refused("INVALID_ARGUMENT", "inputs[1]"):
        server.submit("true", inputs=["/in/a", path], input_root="/in", output_dir="out")


def test_skypilots_clients_get_the_whole_model_through_spec(server):
    job_id = server.add()
    spec = {"run": "echo $BATCH_INPUT; [ $BATCH_TASK_RETRY_ATTEMPT = 1 ]", "inputs": ["a", "b"], "retries": 1}
    for _ in range(2):
        server.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, spec=spec | {"retry_delay": {}}))

    assert server.tail(job_id) == ("a\na\n", 0)
    assert counts_of(server.job(job_id)) == {"total": 2, "succeeded": 2, "retried": 2}
