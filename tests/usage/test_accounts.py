"""`usage`, `top`, what `status` says of a request, and the stall timeout."""

import csv
import shutil
import sys
import time
import uuid
from datetime import datetime, timedelta
from pathlib import Path

import pytest

import batchctl
from batchctl.core.accounting import HOUR, Usage
from batchctl.v1 import usage_service_pb2 as pb
from batchctl.v1.usage_service_pb2_grpc import UsageServiceStub
from harness.conditions import until
from harness.dashboard import Dashboard
from harness.server import cause_of, refused, state_of

MIB = 1024**2
BURN = [sys.executable, "-c", "import time\nheld = b'x' * 2**26\nwhile time.process_time() < 0.1: pass"]


def hours_of(job):
    return sum((one.end_time.ToDatetime() - one.start_time.ToDatetime()) / timedelta(hours=1) for one in job.attempts())


def group_of(client, key, **query):
    return next((group for group in client.usage(**query) if group.key == key), None)


def test_usage_is_summed_by_name_and_label_and_outlives_the_jobs(server, client):
    name = f'=1+1,"<b>{uuid.uuid4()}'
    jobs = [
        client.submit(BURN, name=name, cpus=2, labels={"a.b": name}),
        client.submit("exit 1", name=name, array=2, retries=1, retry_delay=0),
    ]
    waits = [one.start_time.ToDatetime() - one.create_time.ToDatetime() for one in (job.wait() for job in jobs)]
    granted = [2 * hours_of(jobs[0]), hours_of(jobs[1])]
    for job in jobs:
        job.delete()

    both = group_of(client, name, by="name")
    assert (both.jobs, both.attempts) == (2, 5)
    assert both.cpu_hours_granted == pytest.approx(sum(granted), rel=0.01)
    assert both.cpu_hours_used >= 0.1 / HOUR
    assert both.peak_memory > 64 * MIB
    assert abs(both.wait_time.ToTimedelta() - sum(waits, timedelta())) < timedelta(milliseconds=1)
    assert group_of(client, name, by="label:a.b").cpu_hours_granted == pytest.approx(granted[0], rel=0.01)
    assert not group_of(client, name, by="name", since="2d", until="1d")

    rows = csv.DictReader(server.cli("usage", "--since", "1h", "--by", "name", "--csv").stdout.splitlines())
    assert [row["attempts"] for row in rows if row["name"] == f"'{name}"] == ["5"]
    page = Dashboard(server).page("/usage?since=24h&label=a.b")
    assert name in page.text
    assert 'class="granted"' in page.html


def test_only_the_part_of_an_attempt_within_the_span_counts(client, gate):
    job = client.submit(str(gate), name=(name := str(uuid.uuid4())), cpus=4)
    start = until(lambda: job.get().start_time.ToMicroseconds() / 1e6)
    assert group_of(client, name, by="name").jobs == 1
    until(lambda: time.time() > start + 0.2)
    span = {"since": datetime.fromtimestamp(start + 0.05), "until": datetime.fromtimestamp(start + 0.15), "by": "name"}
    running = group_of(client, name, **span)
    gate.open()
    job.wait()
    for group in (running, group_of(client, name, **span)):
        assert group.cpu_hours_granted == pytest.approx(4 * 0.1 / HOUR, rel=0.01)


def test_a_long_attempt_is_divided_among_periods_and_counted_once():
    whole, first, second = Usage(0, 40, attempts=1, cpus_granted=80, peak_memory=5), Usage(), Usage()
    first.add(whole, 0, 10)
    second.add(whole, 10, 50)
    assert (first.cpus_granted, first.attempts, second.cpus_granted, second.attempts) == (20, 0, 60, 1)
    assert Usage.total([first, second]) == whole


@pytest.mark.parametrize("query", [{"by": "label:"}, {"by": "user:x"}, {"since": "soon"}, {"since": "2999-01-01"}])
def test_a_bad_query_is_refused_by_name(client, query):
    with pytest.raises(batchctl.InvalidRequest) as caught:
        client.usage(**query)
    assert caught.value.field in query


def test_the_jobs_of_a_home_of_format_1_are_counted(serve, cli):
    shutil.copytree(Path(__file__).parents[1] / "store/formats/1/home", cli.home)
    serve()
    with batchctl.Client(home=cli.home) as client:
        old = [
            client.job(job.job_id) for job in client.jobs(state="succeeded") if job.end_time.seconds < time.time() - 60
        ]
        assert old
        for job in old:
            usage, spec = job.usage().usage, job.get().spec
            assert (usage.jobs, usage.attempts) == (1, len(list(job.attempts())))
            assert usage.cpu_hours_granted == pytest.approx(spec.resources.cpus * hours_of(job), rel=0.01)


def test_status_says_what_a_job_asked_for_far_too_much_of(server, client):
    greedy, modest = client.submit("sleep 0.1", cpus=8, memory="1G"), client.submit(BURN, memory="256M")
    failed = client.submit("false", cpus=8, memory="1G")
    for job in (greedy, modest, failed):
        job.wait()
    status = server.cli("status", greedy.id).stdout
    assert "asked for 8 CPUs, far more than" in status
    assert "asked for 1GiB of memory, far more than" in status
    assert not modest.usage().overrequests
    assert not failed.usage().overrequests


@pytest.mark.on_both_engines
def test_top_shows_what_all_processes_of_a_task_use(server, client):
    spin = f"{sys.executable} -c \"held = b'x' * 2**26\nwhile True: pass\""
    job = client.submit(f"(setsid {spin} &); sleep 600", name="spinning", cpus=2)

    def load():
        return next((one for one in client.top() if one.job_id == job.id and one.memory > 64 * MIB and one.cpus), None)

    found = until(load)
    assert (found.name, found.granted.cpus) == ("spinning", 2)
    assert " of 2  " in server.cli("top").stdout
    job.cancel()


@pytest.mark.on_both_engines
def test_an_attempt_that_stops_printing_is_ended_and_retried(server):
    script = "echo begun; [ $BATCH_TASK_RETRY_ATTEMPT = 1 ] || sleep 600"
    job = server.wait(server.submit(script, stall_timeout={"nanos": 500_000_000}, retries=3, retry_delay={}))
    first = server.attempts(job.job_id)[0]
    assert (state_of(job), cause_of(first)) == ("SUCCEEDED", "STALLED")
    assert first.failure.message == "stalled: it printed nothing for 0.5s"


def test_output_and_barriers_keep_an_attempt_from_stalling(client):
    ticks = "[ $BATCH_TASK_INDEX = 0 ] || for n in $(seq 30); do printf .; sleep 0.05; done"
    steps = [{"run": ticks}, {"barrier": {}}, {"run": "true"}]
    assert state_of(client.submit(steps=steps, gang=2, stall_timeout=1).wait()) == "SUCCEEDED"


def test_a_pools_task_stalls_by_its_own_limit(client):
    name = uuid.uuid4().hex
    pool = client.create_pool(name, "echo next >&3; read -r task <&3 && sleep 600", size=1)
    assert cause_of(client.submit(pool=name, stall_timeout=0.1).wait()) == "STALLED"
    pool.delete()
    assert group_of(client, f"pool {name}", by="name").cpu_hours_granted


def test_users_get_only_their_own_usage_and_an_administrator_all(team):
    ann, bob, name = team.as_user("ann"), team.as_user("bob"), str(uuid.uuid4())
    job = ann.submit("sleep 600", name=name)
    ann.wait_until_running(job)

    def is_shown_to(caller):
        stub = UsageServiceStub(caller.channel)
        groups = [group for reply in stub.ReadUsage(pb.ReadUsageRequest(by="name")) for group in reply.groups]
        return any(group.key == name for group in groups)

    def loads_for(caller):
        replies = UsageServiceStub(caller.channel).ReadLoads(pb.ReadLoadsRequest())
        return [load for reply in replies for load in reply.loads if load.name == name]

    assert (loads_for(ann)[0].memory > 0, loads_for(bob)) == (True, [])
    assert list(map(is_shown_to, (ann, bob, team))) == [True, False, True]
    ann.cancel(job)
    ann.wait(job)
    assert list(map(is_shown_to, (ann, bob, team))) == [True, False, True]
    with refused("PERMISSION_DENIED", "belongs to"):
        UsageServiceStub(bob.channel).GetJobUsage(pb.GetJobUsageRequest(job_id=job))
