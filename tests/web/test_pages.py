"""What the pages say."""

import json
import re
import shutil
from urllib.parse import quote

import pytest

from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.admin_service_pb2 import DeleteResourceRequest, SetResourceRequest
from harness.conditions import until
from harness.dashboard import Dashboard


def tiles(page):
    return re.findall(r'<a class="tile [^>]* title="([^"]*)"', page.html)


def job_ids(page):
    return [int(number) for number in re.findall(r'<tr id="job-(\d+)"', page.html)]


def test_jobs_are_filtered_searched_and_paged(server, web):
    labels = {"web-suite": "a=b"}
    odd = server.submit("exit 1 # 100%_sure", name="Odd One", labels=labels)
    others = [server.submit("true", labels=labels, hold=True) for _ in range(51)][::-1]
    server.jobs.BatchCancelJobs(pb.BatchCancelJobsRequest(job_ids=others))
    user = server.wait(odd).user

    first = web.page("/?label=web-suite%3Da%3Db")
    assert job_ids(first) == others[:50]
    assert job_ids(web.page("/" + re.search(r'href="([^"]*)">Older', first.html)[1].replace("&amp;", "&"))) == [
        others[50],
        odd,
    ]
    for query in ("state=failed", f"state=failed&user={user}", "q=odd+o", f"q={quote('%_')}"):
        assert job_ids(web.page(f"/?label=web-suite&{query}")) == [odd], query
    for query in ("user=no-such-user", "label=web-suite%3Da", "label=web-suite&q=o_d"):
        assert "No job matches" in web.page(f"/?{query}").text, query
    assert f"Go to job {odd}." in web.page(f"/?q={odd}").text


def test_the_map_of_a_million_tasks_is_small_and_zooms_in(server, web, gate):
    script = f"case $BATCH_TASK_INDEX in 11) echo so sorry; exit 3;; 13) {gate};; esac"
    job_id = server.submit(script, task_count=1_000_000, first_task_index=10, in_order=True)
    gate.wait_until_reached()
    assert web.post(f"/jobs/{job_id}/tasks/1000009/cancel").status == 204
    until(lambda: server.job(job_id).tasks.running)

    page = web.page(f"/jobs/{job_id}")
    assert len(tiles(page)) == 1000
    assert tiles(page)[0] == "Tasks 10 to 1009: 996 waiting, 2 succeeded, 1 running, 1 failed"
    assert tiles(page)[-1] == "Tasks 999010 to 1000009: 999 waiting, 1 cancelled"
    assert "1 task exit code exited with code 3 in task 11 From the log of task 11: so sorry" in page.text
    assert re.search(r"about \w+ left", page.text)
    states = [tile.partition(": ")[2] for tile in tiles(web.page(f"/jobs/{job_id}?from=0&to=14"))]
    assert states == ["succeeded", "failed", "succeeded", "running", "waiting"]

    assert web.post(f"/jobs/{job_id}/hold").status == 204
    assert server.job(job_id).held
    assert web.post(f"/jobs/{job_id}/cancel").status == 204
    server.wait(job_id)
    assert tiles(web.page(f"/jobs/{job_id}"))[0] == "Tasks 10 to 1009: 997 cancelled, 2 succeeded, 1 failed"


def test_the_map_of_a_retry_has_only_its_tasks_each_by_its_last_attempt(server, web):
    script = "exit $((BATCH_TASK_INDEX % 3 == 1 || BATCH_TASK_RETRY_ATTEMPT == 0))"
    job_id = server.wait(server.submit(script, task_count=6, retries=1, retry_delay={"nanos": 1000})).job_id
    assert [tile.endswith("failed") for tile in tiles(web.page(f"/jobs/{job_id}"))] == [False, True, False] * 2

    retry = web.post(f"/jobs/{job_id}/retry").headers["location"]
    server.wait(int(retry.rpartition("/")[2]))
    assert tiles(web.page(retry)) == ["Task 1: failed", "Task 4: failed"]
    assert re.findall(r'<tr id="task-(\d+)"', web.page(f"/jobs/{job_id}/tasks?state=failed").html) == ["1", "4"]


def test_durations_memory_phases_and_events_are_those_of_the_attempts(server, web):
    script = "[ $BATCH_TASK_INDEX != 1 ] || { head -c 60M /dev/zero | tail -c 60M >/dev/null; sleep 0.5; }"
    job_id = server.wait(server.submit(script, setup="true", task_count=3, resources={"memory": 2**28})).job_id
    peak = server.attempts(job_id)[1].peak_memory

    page = web.page(f"/jobs/{job_id}")
    assert "Largest: task 1 " in page.text
    assert f"used {round(100 * peak / 2**28)}% of the request" in page.text
    assert sum(map(int, re.findall(r"s: (\d+) attempts?</title>", page.html))) == 3
    timeline = web.page(f"/jobs/{job_id}/timeline").text
    assert len(re.findall(r"attempt 0: succeeded; assigned \S+; setup \S+; run ", timeline)) == 3
    events = web.page(f"/jobs/{job_id}/events")
    assert re.findall(r"the job (started|ended|check)", events.text) == ["ended", "started"]
    shown = re.findall(r'<tr id="event-(\d+)"', events.html)
    assert shown == [str(event.sequence) for event in reversed(server.events(job_id))]


def test_the_nodes_page_says_who_holds_what_and_what_was_held(serve, gate):
    server = serve("--cpus", 4, "--gpu-ids", "0,5,7")
    web = Dashboard(server)
    job_id = server.submit(gate, name="trainer", task_count=2, resources={"gpus": 1, "cpus": 1.5})
    waiting = server.submit("true", resources={"gpus": 3})
    gate.wait_until_reached(2)

    assert "needs 3 GPUs; 1 of 3 is free" in web.page(f"/jobs/{waiting}").text
    for path in ("/nodes", f"/nodes/{server.nodes()[0].name}"):
        text = web.page(path).text
        assert "CPUs3 of 4 held" in text
        assert f"GPU 0 {job_id} trainer GPU 5 {job_id} trainer GPU 7 free" in text

    def heights():
        cpus = re.search(r'<polygon points="([^"]*)"', web.page("/nodes?span=10m").html)[1]
        return [1 - float(point.partition(",")[2]) for point in cpus.split()]

    assert 0 < until(lambda: max(heights())) <= 0.75
    assert heights()[1] == 0


@pytest.mark.parametrize("piece", [60 * 1024, 64 * 1024, 120 * 1024, 256 * 1024])
def test_search_finds_each_match_once_wherever_the_windows_of_a_log_are_cut(server, web, piece):
    filler = f"head -c {piece - 3} /dev/zero | tr '\\0' ."
    job_id = server.submit(f"{filler}; printf 'NEEDLE\\n'; yes needle | head -150; {filler}; printf '\\033[1mneedle'")
    server.wait(job_id)
    found, offset = [], 0
    while offset is not None:
        reply = json.loads(web.get(f"/jobs/{job_id}/tasks/0/log/search?q=Needle&offset={offset}").data)
        found, offset = found + reply["lines"], reply["resumeAt"]
    assert [line["text"].lstrip(".") for line in found] == ["NEEDLE", *["needle"] * 151]
    assert found[1]["offset"] == piece + 4


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/jobs/999999999999999999", 404, "there is no job"),
        ("/jobs/99999999999999999999", 400, "not a whole number"),
        ("/jobs/-1", 400, "not a whole number"),
        ("/?state=%ff", 400, "is not one of"),
        ("/?q=" + "x" * 5000, 400, "q: "),
        ("/?q=" + "x" * 40_000, 414, "limited to 32,768 bytes"),
        ("/?" + "a=b&" * 100, 414, "and 16 parameters"),
        ("/login", 200, "Log in"),
        ("/nodes/a/%3Cb", 404, "there is no node"),
        ("/nodes?from=999999999999999999", 200, "Nodes"),
        ("/static/../../etc", 404, "no such page"),
        ("/nodes?state=gone", 400, "is not one of"),
        ("/pools/none", 404, "there is no pool"),
        ("/pools/none/log", 404, "there is no pool"),
        ("JOB/pipeline", 404, "is in no pipeline"),
        ("JOB/artifacts", 200, "There are none."),
        ("JOB/artifacts?after=1.2", 400, "no place in the list"),
        ("JOB/tasks/0/artifact?path=../../batchctl.db", 404, "has no artifact"),
        ("JOB/tasks/2", 404, "has no task 2"),
        ("JOB/tasks/0?attempt=1", 404, "has no attempt 1"),
        ("JOB/tasks?from=999999999999999999", 200, "No task matches"),
        ("JOB?from=9&to=1", 200, "Job"),
        ("JOB/timeline?to=999999999999999999", 200, "2 attempts"),
        ("JOB/events?before=0", 200, "Events"),
        ("JOB/tasks/0/log?offset=999999999999999999", 200, ""),
        ("JOB/tasks/0/log/window?offset=999999999999999999&wait=1", 200, ""),
        ("JOB/tasks/0/log/window?before=999999999999999999", 200, "hi"),
        ("JOB/tasks/0/log/search?q=hi&offset=999999999999999999", 200, '"lines":[]'),
        ("JOB/tasks/0/log/search", 400, "q: is empty"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_odd_url_gets_a_plain_answer(server, web, path, status, words):
    job_id = server.wait(server.submit("echo hi", task_count=2)).job_id
    reply = web.get(path.replace("JOB", f"/jobs/{job_id}"))
    assert (reply.status, words in reply.text) == (status, True), reply.text


def test_what_retention_has_removed_is_said_to_be_gone(serve):
    server = serve("--set", "keep_logs_for=1ms", "--set", "keep_events_for=1ms")
    web, job_id = Dashboard(server), server.submit("echo sorry; exit 1", task_count=2)
    until(lambda: [web.get(f"/jobs/{job_id}/{path}").status for path in ("events", "tasks/0/log")] == [410, 410])
    assert "Retention has removed the logs" in web.page(f"/jobs/{job_id}/tasks/1").text
    assert "exited with code 1 in tasks 0, 1" in web.page(f"/jobs/{job_id}").text


def test_a_job_that_was_never_queued_or_has_odd_bytes_has_all_its_pages(server, web):
    added, odd = server.add(), server.cli.submit("--env", "X=\udcff", "--", "/no/such\udcff")
    server.wait(odd)
    for job_id in (added, odd):
        for tab in ("", "/tasks", "/tasks/0", "/timeline", "/spec", "/events"):
            assert f"Job {job_id}" in web.page(f"/jobs/{job_id}{tab}").text
    server.cancel(added)
    assert "never queued" in web.post(f"/jobs/{added}/retry").text


def test_artifacts_are_listed_in_pages_and_only_ever_downloaded(server, web, tmp_path):
    script = "mkdir -p out; touch $(seq -f out/%03.0f 100); echo '<script>' > 'out/é \"&#.html '"
    job_id = server.wait(server.submit(script, artifacts=["out", "none*"], workdir=str(tmp_path))).job_id
    first = web.page(f"/jobs/{job_id}/artifacts")
    assert "Left out: the pattern 'none*' matches no file out/001 0B" in first.text
    second = web.page(f"/jobs/{job_id}/artifacts" + re.search(r'href="([^"]*)">Next', first.html)[1])
    links = [re.findall(r'href="([^"]*/artifact\?[^"]*)"', page.html) for page in (first, second)]
    assert list(map(len, links)) == [99, 2]

    reply = web.get(links[1][1].replace("&amp;", "&"))
    assert (reply.data, reply.headers["content-type"]) == (b"<script>\n", "application/octet-stream")
    assert reply.headers["content-disposition"] == "attachment; filename*=UTF-8''%C3%A9%20%22%26%23.html%20"
    assert reply.headers["x-content-type-options"] == "nosniff"


def test_an_artifact_whose_name_is_not_utf8_is_listed_and_downloaded(server, web, tmp_path):
    job_id = server.wait(server.submit(r"echo hi > $'caf\xe9'", artifacts=["."], workdir=str(tmp_path))).job_id
    [link] = re.findall(r'href="([^"]*/artifact\?[^"]*)"', web.page(f"/jobs/{job_id}/artifacts").html)
    assert web.get(link.replace("&amp;", "&")).data == b"hi\n"


def test_the_retry_of_a_job_that_no_longer_fits_is_refused_with_the_reason(server, web):
    server.admin.SetResource(SetResourceRequest(name="lathes", total=1))
    job_id = server.wait(server.submit("false", resources={"named": {"lathes": 1}})).job_id
    server.admin.DeleteResource(DeleteResourceRequest(name="lathes"))
    reply = web.post(f"/jobs/{job_id}/retry")
    assert (reply.status, "there is no such resource" in reply.text) == (400, True)


def test_a_pipeline_counts_apart_the_jobs_that_were_not_needed(web, client):
    pipeline = client.submit_pipeline({"work": {"run": "true"}, "alert": {"run": "true", "after": ("work", "failed")}})
    pipeline.wait()
    assert "1 of 1 job succeeded, 1 not needed" in web.page(f"/jobs/{pipeline.job_id('work')}/pipeline").text


def test_a_long_pipeline_opens_at_the_part_that_has_the_job(server, web, client):
    jobs = {f"step{n}": {"run": "true", "after": f"step{n - 1}"} for n in range(1, 103)}
    pipeline = client.submit_pipeline({"step0": {"run": "true", "hold": True}, **jobs})
    path = f"/jobs/{pipeline.job_id('step101')}/pipeline"
    assert web.post(f"{path}/cancel").status == 204
    assert re.findall(r"(step\d+) cancelled", web.page(path).text.partition("jobs succeeded")[2]) == [*jobs][-3:]
    assert web.page(f"{path}?from=0").html.count("<foreignObject") == 100


def test_failures_with_many_errors_are_not_passed_off_as_one(server, web):
    script = "echo $BATCH_INPUT; exit 1"
    inputs = [*["HTTP error 404"] * 3, *["HTTP error 500"] * 2, *(f"{letter} is wrong" for letter in "abcdefghijk")]
    job_id = server.wait(server.submit(script, inputs=inputs)).job_id
    groups = server.jobs.ListFailures(pb.ListFailuresRequest(job_id=job_id)).groups
    assert [(list(group.task_indexes), group.mixed_errors) for group in groups[:3]] == [
        ([0, 1, 2], False),
        ([13, 14, 15], True),
        ([3, 4], False),
    ]
    assert sum(group.task_count for group in groups) == len(inputs)
    assert "with various errors, in tasks 13, 14, 15 Sample from the log of task 13" in web.page(f"/jobs/{job_id}").text


def test_a_log_that_is_missing_is_said_to_be(server, web):
    job_id = server.wait(server.submit("seq 2000; exit 1", task_count=2)).job_id
    shutil.rmtree(server.home / "logs" / str(job_id))
    assert "missing" in web.page(f"/jobs/{job_id}/tasks/1").text
    assert "The log of task 0 is no longer there" in web.page(f"/jobs/{job_id}").text
    assert web.get(f"/jobs/{job_id}/tasks/1/log").status == 410


def test_a_stale_page_does_not_retry_a_pipeline_again(web, client):
    pipeline = client.submit_pipeline({"only": {"run": "false"}})
    pipeline.wait()
    path = f"/jobs/{pipeline.job_id('only')}/pipeline"
    [action] = re.findall(r'action="([^"]*/pipeline/retry[^"]*)"', web.page(path).html)
    first = web.post(action)
    pipeline.wait()
    second = web.post(action)
    assert (first.status, second.status, second.headers["location"]) == (201, 200, first.headers["location"])


def test_a_deleted_stage_still_counts_in_its_pipeline(server, web, client):
    pipeline = client.submit_pipeline({"build": {"run": "true"}, "test": {"run": "true", "after": "build"}})
    pipeline.wait()
    build, test = pipeline.job_id("build"), pipeline.job_id("test")
    server.cli("rm", build)
    text = web.page(f"/jobs/{test}/pipeline").text
    assert "2 of 2 jobs succeeded" in text
    assert f"Job {build} (build) was deleted. Its outcome: succeeded" in text
