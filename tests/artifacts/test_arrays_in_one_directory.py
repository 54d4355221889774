"""The tasks of an array collect their own files, and not each other's."""

import time

from harness.artifacts import warnings_of
from harness.conditions import until
from harness.server import cause_of


def paths_by_task(job, count):
    return [[one.path for one in job.artifacts(index)] for index in range(count)]


def run_together(client, work, gate, line, pattern, **options):
    """No task ends before all three have written."""
    job = client.submit(f"{line}; {gate}", artifacts=[pattern], workdir=work, **options)
    gate.wait_until_reached(3)
    gate.open()
    job.wait(60)
    return job


def test_tasks_that_run_one_after_another_are_distinguished_by_time(run, work):
    (work / "old.txt").touch()
    run("true")
    job = run("touch $BATCH_INPUT.txt", "*.txt", inputs=["a", "b", "c"], in_order=True)
    assert paths_by_task(job, 3) == [["a.txt", "old.txt"], ["b.txt", "old.txt"], ["c.txt", "old.txt"]]


def test_tasks_that_run_together_are_distinguished_by_their_indexes(client, work, gate):
    job = run_together(client, work, gate, "mkdir -p out; touch out/part-00$BATCH_TASK_INDEX.csv", "out", array=3)
    assert paths_by_task(job, 3) == [["out/part-000.csv"], ["out/part-001.csv"], ["out/part-002.csv"]]


def test_or_by_their_inputs(client, work, gate):
    job = run_together(client, work, gate, 'touch "${BATCH_INPUT%.*}.csv"', "*.csv", inputs=["a.x", "a b.x", "s0.x"])
    assert paths_by_task(job, 3) == [["a.csv"], ["a b.csv"], ["s0.csv"]]


def test_inputs_that_differ_only_in_zeros_name_different_files(client, work, gate):
    rates = ["0.1", "0.01", "0.001"]
    job = run_together(client, work, gate, "touch lr-$BATCH_INPUT.csv", "*.csv", inputs=rates)
    assert paths_by_task(job, 3) == [[f"lr-{rate}.csv"] for rate in rates]


def test_a_second_job_does_not_collect_what_the_first_left_of_later_tasks(run):
    for _ in range(2):
        job = run("touch part-$BATCH_TASK_INDEX", "part-*", array=3, in_order=True)
        assert paths_by_task(job, 3) == [["part-0"], ["part-1"], ["part-2"]]


def test_an_attempt_collects_what_the_tasks_earlier_attempt_wrote(run):
    line = "[ $BATCH_TASK_RETRY_ATTEMPT = 1 ] || { touch $BATCH_TASK_INDEX.pt; exit 1; }"
    assert paths_by_task(run(line, "*.pt", array=2, retries=1), 2) == [["0.pt"], ["1.pt"]]


def test_a_file_that_any_of_them_may_have_written_fails_them_and_says_what_to_do(server, client, work, gate):
    job = run_together(client, work, gate, "echo $BATCH_TASK_INDEX > result", "result", array=3)
    assert (cause_of(job.get()), paths_by_task(job, 3)) == ("OUTPUT", [[], [], []])
    assert "$BATCH_TASK_INDEX" in warnings_of(server, job.id)[0]


def test_a_retry_of_one_task_does_not_collect_the_files_of_the_others(run, work):
    line = "touch part-$BATCH_TASK_INDEX; [ $BATCH_TASK_INDEX != 1 ] || [ -e mended ]"
    first = run(line, "part-*", array=3, in_order=True)
    (work / "mended").touch()

    retry = first.retry()
    retry.wait(60)

    assert [one.path for one in retry.artifacts(1)] == ["part-1"]


def test_a_task_does_not_take_a_siblings_file_because_names_are_offset_from_indexes(client, work):
    # Task 0 writes r1 while both run, and task 1 writes r2 once it is alone.
    line = """if [ $BATCH_TASK_INDEX = 0 ]; then until [ -e began ]; do sleep 0.01; done; touch r1.csv
              else touch began; until [ -e alone ]; do sleep 0.01; done; touch r2.csv; fi"""
    job = client.submit(line, artifacts=["*.csv"], workdir=work, array=2)
    until(lambda: job.get().tasks.succeeded)
    time.sleep(0.02)  # The clock of the files must tick.
    (work / "alone").touch()
    assert (cause_of(job.wait(60)), paths_by_task(job, 2)) == ("OUTPUT", [[], ["r2.csv"]])
