"""A cluster of two hosts that share no files. The tests at the end break it for good, so their order matters."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

from batchctl import Client
from harness.cli import Cli
from harness.conditions import proc_file, until
from harness.gate import Gate
from harness.hosts import FAR, NEAR, RAY_ADDRESS, RAY_SETTINGS, TwoHosts
from harness.server import Server, cause_of
from harness.users import UIDS

OPTIONS = ("--engine", "ray", "--ray-address", RAY_ADDRESS, "--run-as", "submitter")
ON_FAR = {"require": ["host=far"]}
SEGMENT = """import socket, sys
open(sys.argv[2], "wb").write(socket.gethostname().encode() + b" " + open(sys.argv[1], "rb").read())
"""
PIPELINE = """
{name: write, require: [host=far], output_dir: middle, run: echo new > $BATCH_OUTPUT}
---
{name: read, require: [host=far], after: [write], run: cat middle/0}
"""
MEET = """import os, socket
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["NODE_RANK"] == "0":
    print(address[0], socket.create_server(address).accept()[1][0])
else:
    while socket.socket().connect_ex(address):
        os.sched_yield()
"""


@pytest.fixture(scope="module")
def hosts(machine):
    with TwoHosts(machine) as hosts:
        hosts.start_ray()
        yield hosts


@pytest.fixture(scope="module")
def server(machine, hosts, tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("near"))
    settings = ("--set", f"users_directory={machine.directory}/two-hosts")
    server = Server(cli, *OPTIONS, *settings, under=hosts.near.enter, is_open=False, env=RAY_SETTINGS)
    until(lambda: len(server.nodes()) == 2)
    yield server
    server.stop(kill=True)
    cli.clean_up()


@pytest.fixture
def client(server):
    with Client(home=server.home) as client:
        yield client


@pytest.fixture
def gate(hosts, request):
    gate = Gate(hosts.mounted / request.node.name)
    yield gate
    gate.remove()


def node_on(server, host):
    return next(node.name for node in server.nodes() if node.labels["host"] == host)


def contents_of(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_gang_meets_at_master_addr(server, tmp_path):
    (tmp_path / "meet.py").write_text(MEET)
    met = server.output_of("python meet.py", gang=2, max_per_node=1, workdir=str(tmp_path))
    assert sorted(met.split()) == [NEAR, FAR]


def test_folder_to_folder_runs_as_in_the_readme(server, tmp_path):
    photos = {"cat.jpg": b"cat", "2026/a dog.jpg": b"dog", "2026/large.jpg": os.urandom(9_000_000)}
    (tmp_path / "photos/2026").mkdir(parents=True)
    for name, data in photos.items():
        (tmp_path / "photos" / name).write_bytes(data)
    (tmp_path / "segment.py").write_text(SEGMENT)
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    command = re.search(r"batchctl run --each-file(?:.*\\\n)*.*", readme)[0]

    server.cli.shell(command, cwd=tmp_path)  # Only the far host has a GPU.

    assert contents_of(tmp_path / "masks") == {name: b"far " + data for name, data in photos.items()}
    assert (tmp_path / "masks/2026").stat().st_mode == (tmp_path / "photos/2026").stat().st_mode
    assert "nothing to do" in server.cli.shell(command.replace(" run ", " run --skip-existing "), cwd=tmp_path).stderr


def test_each_task_gets_its_own_input_though_both_hosts_fetch_ahead(client, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    inputs = {str(number): os.urandom(8).hex().encode() for number in range(16)}
    for directory in ("code", "in"):
        (tmp_path / directory).mkdir()
    for name, data in inputs.items():
        (tmp_path / "in" / name).write_bytes(data)
    # Tasks of different lengths make the hosts guess wrong.
    line = 'sleep 0.$((BATCH_TASK_INDEX % 3)); { hostname; cat "$BATCH_INPUT"; } > "$BATCH_OUTPUT"'
    paths = {"upload": tmp_path / "code", "each_file": f"{tmp_path}/in/*", "output_dir": tmp_path / "out"}

    client.submit(line, cpus=2, **paths).wait(check=True)

    outputs = {name: data.split() for name, data in contents_of(tmp_path / "out").items()}
    assert {name: data for name, (_, data) in outputs.items()} == inputs
    assert {host for host, _ in outputs.values()} == {b"near", b"far"}


def test_directories_and_artifacts_come_back_and_what_is_dropped_is_named(server, tmp_path):
    line = 'mkdir -p "$BATCH_OUTPUT/sub"; hostname | tee "$BATCH_OUTPUT/sub/host" kept > "stray$BATCH_TASK_INDEX"'
    options = ("--require", "host=far", "--array", "2", "--output-dir", "out", "--artifact", "kept", "--in-order")

    said = server.cli("run", *options, "-c", line, cwd=tmp_path).stderr

    assert contents_of(tmp_path) == {"out/0/sub/host": b"far\n", "out/1/sub/host": b"far\n"}
    job = said.split()[1]
    for text in (said, server.cli("status", job).stdout):
        assert ("'stray0'" in text, "'kept'" in text) == (True, False)
    server.cli("download", job, "--task", "1", tmp_path / "artifacts")
    assert list(contents_of(tmp_path / "artifacts").values()) == [b"far\n"]


def test_what_is_written_beside_an_input_or_left_unfinished_is_named(server, tmp_path):
    (tmp_path / "input").write_text("input")
    beside = server.submit('touch "$BATCH_INPUT.done"', inputs=[f"{tmp_path}/input"], **ON_FAR)
    killed = server.submit('echo half > "$BATCH_OUTPUT"; echo; sleep 600', output_dir=f"{tmp_path}/out", **ON_FAR)
    until(lambda: server.log(killed))
    server.cancel(killed)
    assert "beside the copy of an input: 'input.done'" in server.wait(beside).warning
    assert "drops the unfinished output" in server.wait(killed).warning


def test_a_pipeline_reads_what_its_earlier_jobs_have_published(server, tmp_path):
    (tmp_path / "middle").mkdir()
    (tmp_path / "middle/0").write_text("of an earlier run\n")
    (tmp_path / "jobs.yaml").write_text(PIPELINE)
    assert server.cli("run", "-f", "jobs.yaml", cwd=tmp_path).stdout == "new\n"


def test_a_job_fails_if_what_earlier_jobs_have_published_cannot_travel(server, tmp_path):
    first = server.submit("true", hold=True)
    second = server.submit("true", workdir=str(tmp_path), after=[{"job_id": first}], **ON_FAR)
    with open(tmp_path / "large", "wb") as file:
        file.truncate(65 * 1024**2)
    server.cli("release", first)
    assert "max_snapshot_size" in server.wait(second).failure.message


def test_a_pools_tasks_get_their_inputs_and_give_their_outputs(client, tmp_path):
    (tmp_path / "word").write_text("word")
    loop = "for task in batchctl.worker.tasks(): open(task.output, 'w').write(open(task.input).read().upper())"
    (work := tmp_path / "worker").mkdir()
    (work / "serve.py").write_text(f"import batchctl.worker\n{loop}; open('stray', 'w')")
    pool = client.create_pool("far", ["python", "serve.py"], size=1, workdir=work, **ON_FAR)

    ended = client.submit(pool="far", inputs=[tmp_path / "word"], output_dir=tmp_path / "words").wait(check=True)

    pool.delete()
    assert contents_of(tmp_path / "words") == {"0": b"WORD"}
    assert "working directory: 'stray'" in ended.warning


def test_exec_runs_beside_the_task_on_its_host(server, gate, tmp_path):
    (tmp_path / "code").write_text("code\n")
    job = server.submit(gate, workdir=str(tmp_path), **ON_FAR)
    server.wait_until_running(job)
    done = server.cli("exec", job, "--", "sh", "-c", "hostname; cat code -; exit 3", input="typed\n", code=3)
    assert done.stdout == "far\ncode\ntyped\n"
    gate.open()
    assert server.outcome(job) == "SUCCEEDED"


def test_a_job_reaches_a_service_on_the_other_host(server, client, tmp_path):
    (tmp_path / "page").write_text("served")
    line = "python -m http.server --bind $BATCH_HOST $BATCH_PORT"
    service = client.create_service("files", line, ready_http="/page", workdir=tmp_path, **ON_FAR)

    line = 'echo "${BATCH_SERVICE_FILES%:*}"; curl -s "http://$BATCH_SERVICE_FILES/page"'
    assert server.output_of(line, needs=["files"], require=["host=near"]) == f"{FAR}\nserved"
    service.delete()


def test_a_job_runs_as_its_submitter_with_only_their_files(server, machine, hosts):
    (own := machine.home_of("ann") / "two-hosts").mkdir()
    (own / "job.sh").write_text('id -Gn; hostname; cp "$BATCH_INPUT" "$BATCH_OUTPUT"; echo 2 > kept')
    (given := own.with_name("given")).write_text("given")
    for path in (own, own / "job.sh", given):
        os.chown(path, UIDS["ann"], UIDS["ann"])
    (secret := machine.home_of("bob") / "secret").write_text("secret")
    with Client(home=server.home, token=server.new_token("ann", os_user="ann")) as ann:
        job = ann.submit(
            "sh -e job.sh", workdir=own, inputs=[given], output_dir=own / "out", artifacts=["kept"], **ON_FAR
        )
        assert not job.wait().failure.message
        assert (b"".join(job.logs()), [one.path for one in job.artifacts()]) == (b"ann ml\nfar\n", ["kept"])
        assert (contents_of(own / "out"), (own / "out/0").stat().st_uid) == ({"0": b"given"}, UIDS["ann"])
        assert ann.submit('cat "$BATCH_INPUT"', workdir=own, inputs=[secret], **ON_FAR).wait().failure.message

        (shared := hosts.mounted / "ann").mkdir()
        os.chown(shared, UIDS["ann"], UIDS["ann"])
        ann.submit('id -un > "$BATCH_OUTPUT"', workdir=shared, output_dir=shared, **ON_FAR).wait(check=True)
        assert contents_of(shared) == {"0": b"ann\n"}

        job, before = ann.submit("true", workdir=own, hold=True, **ON_FAR), machine.passwd.read_text()
        machine.passwd.write_text(before.replace("ann:x", "anne:x"))
        try:
            job.release()
            assert f"the node {node_on(server, 'far')} cannot run jobs as ann" in job.wait().failure.message
        finally:
            machine.passwd.write_text(before)


def test_nothing_is_lost_while_the_link_is_down_for_five_seconds(server, hosts, gate, tmp_path):
    line = f'echo before; {gate}; echo after; hostname > "$BATCH_OUTPUT"'
    places = (tmp_path / "out", hosts.mounted / "blip")
    jobs = [server.submit(line, output_dir=str(place), **ON_FAR) for place in places]
    cancelled = server.submit("sleep 600", **ON_FAR)
    gate.wait_until_reached(2)
    server.wait_until_running(cancelled)

    hosts.set_link("down")
    down_at = time.monotonic()
    try:
        gate.open()
        jobs.append(server.submit(line, output_dir=str(tmp_path / "late"), **ON_FAR))
        server.cancel(cancelled)
        time.sleep(max(down_at + 5 - time.monotonic(), 0))
    finally:
        hosts.set_link("up")

    assert server.outcome(cancelled) == "CANCELLED"
    for job, place in zip(jobs, (*places, tmp_path / "late"), strict=True):
        assert (server.outcome(job), len(server.attempts(job))) == ("SUCCEEDED", 1)
        assert (server.log(job), contents_of(place)) == (b"before\nafter\n", {"0": b"far\n"})


def test_work_leaves_a_host_that_is_cut_off_which_can_never_publish(server, hosts, gate, tmp_path):
    line = f'{gate}; hostname > "$BATCH_OUTPUT.$(hostname)"'
    places = (tmp_path / "out", hosts.mounted / "cut")
    server.drain(near := node_on(server, "near"))
    jobs = [server.submit(line, output_dir=str(place), retries=1, retry_delay={"seconds": 0}) for place in places]
    unretried = server.submit(line, output_dir=str(hosts.mounted / "never"), lost_retries=0)
    cancelled = server.submit(line, output_dir=str(hosts.mounted / "never"))
    gate.wait_until_reached(4)
    server.undrain(near)

    hosts.set_link("down")
    gate.open()
    server.cancel(cancelled)
    until(lambda: f"{node_on(server, 'far')} does not answer" in server.why(cancelled)[1])
    assert [server.outcome(job) for job in (*jobs, cancelled)] == ["SUCCEEDED", "SUCCEEDED", "CANCELLED"]
    assert [cause_of(server.attempts(job)[0]) for job in (*jobs, unretried)] == ["LOST"] * 3
    hosts.set_link("up")
    until(lambda: not any(b"batchctl.runner" in proc_file(pid, "cmdline") for pid in hosts.far.pids()))

    for place in places:
        assert [path.name for path in place.glob("[!.]*")] == ["0.near"]
    assert not list(hosts.mounted.glob("never/[!.]*"))


def test_cancel_and_stop_say_that_they_wait_for_ray(server, machine, hosts, gate):
    cancelled, left = (server.submit(gate, require=["host=near"]) for _ in range(2))
    for job in (cancelled, left):
        server.wait_until_running(job)
    for pid in hosts.near.pids():
        if proc_file(pid, "comm") == b"gcs_server\n":
            os.kill(pid, signal.SIGKILL)
    server.kill()  # A new one finds at once that the head is down.
    server.start()
    down = f"Ray's head at {RAY_ADDRESS} is down"
    until(lambda: down in server.output)

    assert down in server.cli("cancel", cancelled).stderr
    stopping = server.cli.start("stop", "--kill")
    assert down in stopping.stderr.readline()

    stopping.kill()
    server.kill()
    server.start(*OPTIONS, "--set", f"users_directory={machine.directory}/two-hosts", "--set", "ray_timeout=0.1s")
    assert server.outcome(left) == "CANCELLED"
    assert "Ray was out of reach" in server.attempts(left)[0].failure.message
