"""Jobs on a real Ray cluster of several nodes: where they land, and what travels."""

import io
import os
import re
import resource
import signal
import sqlite3
import sys
import tarfile
from contextlib import closing
from functools import partial

import pytest

from batchctl.v1 import spec_pb2
from batchctl.v1.job_service_pb2 import CreateJobRequest, ReadLogRequest
from harness.cli import Cli
from harness.clusters import RayCluster
from harness.conditions import is_alive, until
from harness.server import Server, cause_of, refused
from harness.slurm import Slurm

PACK, SPREAD = spec_pb2.PLACEMENT_PACK, spec_pb2.PLACEMENT_SPREAD


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A directory that only the server's machine has."""
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module")
def cluster(network, private):
    with RayCluster(network, hidden=[private]) as cluster:
        cluster.start_head()
        cluster.add_node(cpus=4, labels={"zone": "a"})
        cluster.add_node(cpus=4, gpus=["5", "7"], labels={"zone": "b"})
        yield cluster


@pytest.fixture(scope="module")
def server(cluster, private):
    (private / "server").mkdir()
    cli = Cli(private / "server")
    settings = ["max_snapshot_size=1M", "max_log_size=1M", f"shared_paths={private}/not-mounted"]
    server = cluster.serve(partial(Server, cli), *(word for setting in settings for word in ("--set", setting)))
    until(lambda: len(server.nodes()) == 3)
    yield server
    server.stop(kill=True)
    cli.clean_up()


def zones_of(server, job_id):
    zones = {node.name: node.labels.get("zone") for node in server.nodes()}
    return sorted(zones[attempt.node] for attempt in server.attempts(job_id))


@pytest.mark.parametrize(
    ("fields", "zones"),
    [
        ({"require": ["zone=b"]}, [["b", "b"]]),
        ({"require": ["zone!=b"]}, [["a", "a"]]),
        ({"placement": SPREAD}, [["a", "b"]]),
        ({"placement": PACK}, [["a", "a"], ["b", "b"]]),
        ({"max_per_node": 1}, [["a", "b"]]),
    ],
)
def test_tasks_land_where_their_job_says(server, gate, fields, zones):
    job = server.submit(gate, task_count=2, **fields)
    gate.wait_until_reached(2)
    gate.open()
    assert server.outcome(job) == "SUCCEEDED"
    assert zones_of(server, job) in zones


def test_srun_spreads_its_ranks_over_the_nodes_that_they_need(server, tmp_path):
    line = "srun -n5 sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $WORLD_SIZE$BATCH_NODE' | sort"
    ranks = [rank.split() for rank in Slurm(server, tmp_path)(line).stdout.splitlines()]
    assert ["".join(rank[:3]) for rank in ranks] == ["000", "110", "220", "301", "411"]
    assert {rank[3] for rank in ranks} == {node.name for node in server.nodes() if node.total.cpus}


def test_a_barrier_holds_across_nodes(server, tmp_path):
    steps = [{"run": f"sleep 0.$NODE_RANK; echo >> {tmp_path}/n"}, {"barrier": {}}, {"run": f"wc -l < {tmp_path}/n"}]
    job = server.submit(steps=steps, gang=6)
    assert server.outcome(job) == "SUCCEEDED"
    assert {server.log(job, task_index=rank) for rank in range(6)} == {b"6\n"}
    assert set(zones_of(server, job)) == {"a", "b"}


def test_gpus_are_those_that_ray_hands_out(server, cluster, gate):
    job = server.submit(f"echo $CUDA_VISIBLE_DEVICES; {gate}", task_count=2, resources={"gpus": 1, "cpus": 1.5})
    gate.wait_until_reached(2)
    until(lambda: cluster.usage().items() >= {"CPU": 3, "GPU": 2}.items())
    waiting = server.submit("echo $CUDA_VISIBLE_DEVICES", resources={"gpus": 0.5})
    assert server.why(waiting)[0] == "RESOURCES"
    gate.open()
    assert server.outcome(job) == server.outcome(waiting) == "SUCCEEDED"
    seen = [server.log(job, task_index=index).decode().strip() for index in range(2)]
    assert sorted(seen) == ["5", "7"]
    assert [list(attempt.gpu_ids) for attempt in server.attempts(job)] == [[gpu] for gpu in seen]
    assert server.output_of("echo ${CUDA_VISIBLE_DEVICES-unset}.", require=["zone=b"]) == ".\n"


def test_other_work_on_ray_keeps_its_capacity(server, cluster):
    cluster.occupy(cpus=8)
    until(lambda: sum(node.used.cpus for node in server.nodes()) == 8)
    job = server.submit("true")
    assert "all 2 nodes that could hold it are busy" in server.why(job)[1]
    cluster.occupy(cpus=0)
    assert server.outcome(job) == "SUCCEEDED"


def test_a_job_that_no_node_holds_waits_and_its_demand_goes_with_it(server, cluster):
    created = server.jobs.CreateJob(CreateJobRequest(spec={"run": "true", "resources": {"cpus": 9}}))
    [warning], job = created.warnings, created.job.job_id
    assert warning == "resources.cpus: job needs 9 CPUs, but the largest node has 4. It waits until other nodes join."
    assert server.why(job) == (
        "NO_NODE",
        "needs 9 CPUs, but the largest node has 4; no node can hold this until another joins",
    )
    until(lambda: cluster.usage().get("asked"))
    server.cancel(job)
    assert server.outcome(job) == "CANCELLED"
    until(lambda: not cluster.usage().get("asked"))


def test_the_largest_requests_do_not_upset_ray(server, cluster):
    domain = ".".join(["a" * 63] * 3)
    shapes = [{"resources": {"memory": 1024**5}}, {"require": [f"{domain}/key=value"]}, {"gang": 1024}]
    jobs = [server.submit("true", **shape) for shape in shapes]
    until(lambda: cluster.usage().get("asked", 0) > 1000)
    assert server.output_of("echo fine") == "fine\n"
    assert {server.why(job)[0] for job in jobs} == {"NO_NODE"}
    for job in jobs:
        server.cancel(job)
    with refused("INVALID_ARGUMENT", "require"):
        server.submit("true", require=[f"{'a' * 64}/key=value"])


def test_what_is_shipped_to_a_node_needs_the_standard_library_only(server):
    """These nodes cannot see batchctl. But they have the packages that it needs, which `-S` takes away."""
    program = """if True:
        import importlib, os, pkgutil, sys
        environment = dict(one.partition("=")[::2] for one in open(f"/proc/{sys.argv[1]}/environ").read().split("\\0"))
        sys.path.append(environment["PYTHONPATH"].split(":")[0])
        for package in map(importlib.import_module, ("batchctl.runner", "batchctl.engines.ray.node")):
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                print(importlib.import_module(module.name).__name__)"""
    imported = server.output_of(f"{sys.executable} -I -S -c '{program}' $PPID").split()
    assert {"batchctl.engines.ray.node.agent", "batchctl.runner.__main__"} <= set(imported)


def test_a_runner_that_is_killed_loses_its_attempt_and_is_replaced(server, gate):
    job = server.submit(f"echo $PPID; {gate}", lost_retries=1, retry_delay={"seconds": 0})
    [first] = gate.wait_until_reached()
    os.kill(int(until(lambda: server.log(job))), signal.SIGKILL)
    gate.wait_until_reached(2)
    assert not is_alive(first)
    gate.open()
    assert server.outcome(job) == "SUCCEEDED"
    assert "its runner died" in server.attempts(job)[0].failure.message


def test_the_working_directory_travels_as_it_was(server, private):
    project = private / "project"
    (project / "sub/build").mkdir(parents=True)
    (project / ".git").mkdir()
    files = {".gitignore": "*.log\r\nbuild/\r\n", "sub/.gitignore": "!keep.log", "run.sh": "#!/bin/sh\necho first"}
    for name, text in (files | dict.fromkeys(("a.log", "sub/keep.log", "sub/build/x", "\udcff"), "")).items():
        (project / name).write_text(text)
    (project / "run.sh").chmod(0o755)
    (project / "link").symlink_to("/nowhere")
    os.mkfifo(project / "fifo")

    job = server.submit("./run.sh; find . ! -type d | LC_ALL=C sort", workdir=str(project), hold=True)
    (project / "run.sh").write_text("#!/bin/sh\necho second")
    server.cli("release", job)
    assert server.outcome(job) == "SUCCEEDED"
    assert (
        server.log(job).split() == b"first ./.gitignore ./link ./run.sh ./sub/.gitignore ./sub/keep.log ./\xff".split()
    )
    follower = server.submit("./run.sh", workdir=str(project), after=[{"job_id": job}], hold=True)
    assert server.output_of("./run.sh", workdir=str(project)) == "second\n"

    (project / "run.sh").write_text("#!/bin/sh\necho third")  # A job that follows another sees what that one left.
    server.cli("release", follower)
    assert (server.outcome(follower), server.log(follower)) == ("SUCCEEDED", b"third\n")


def test_a_snapshot_of_format_1_still_travels(server, private):
    """That was a tar file in the database, which counts before a tree of the same hash."""
    (old := private / "old/sub").mkdir(parents=True)
    (old / "run.sh").write_text("#!/bin/sh\necho old")
    (old / "run.sh").chmod(0o755)
    (old.parent / "link").symlink_to("sub/run.sh")
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name in ("link", "sub"):
            archive.add(old.parent / name, name)
    (old / "run.sh").write_text("#!/bin/sh\necho new")
    job = server.submit("./link", workdir=str(old.parent), hold=True)
    with closing(sqlite3.connect(server.home / "batchctl.db")) as database, database:
        insert = (
            "INSERT INTO list_chunks SELECT json_extract(spec, '$.snapshot'), 0, ? FROM submissions WHERE job_id = ?"
        )
        database.execute(insert, [packed.getvalue(), job])

    server.cli("release", job)

    assert (server.outcome(job), server.log(job)) == ("SUCCEEDED", b"old\n")


def test_a_job_that_its_node_refuses_harms_no_other_there(server, private, gate):
    bystander = server.submit(gate, require=["zone=a"])
    gate.wait_until_reached()

    job = server.wait(server.submit("true", output_dir=f"{private}/not-mounted/out", require=["zone=a"]))

    assert "cannot see the output directory" in job.failure.message
    gate.open()
    assert (server.outcome(bystander), len(server.attempts(bystander))) == ("SUCCEEDED", 1)


def test_the_servers_home_never_travels(server):
    assert cause_of(server.wait(server.submit("true", workdir=str(server.home)))) == "COULD_NOT_START"


def test_a_job_with_no_directory_gets_an_empty_one_on_its_node(server, tmp_path):
    assert server.output_of("ls -A; touch left", require=["zone=a"]).startswith("batchctl: warning: the node drops")
    job = server.submit("ls -A; echo kept > result", artifacts=["result"], require=["zone=a"])
    assert (server.outcome(job), server.log(job)) == ("SUCCEEDED", b"")
    server.cli("download", job, tmp_path)
    assert (tmp_path / "result").read_text() == "kept\n"


def test_a_loud_task_keeps_the_start_and_the_end_of_its_log(server):
    job = server.submit("echo first; yes | head -c 50000000; echo last")
    assert server.outcome(job) == "SUCCEEDED"
    pieces = list(server.jobs.ReadLog(ReadLogRequest(job_id=job)))
    kept = b"".join(piece.data for piece in pieces)
    assert (kept[:6], kept[-5:], len(kept) <= 1024**2) == (b"first\n", b"last\n", True)
    assert len(kept) + sum(piece.dropped_bytes for piece in pieces) == 50_000_011


def test_a_runner_is_not_held_to_the_soft_descriptor_limit_of_its_node(server):
    """The nodes start with the usual 1,024, which is enough for a gang of only 333."""
    soft, hard = resource.prlimit(int(server.output_of("echo $PPID")), resource.RLIMIT_NOFILE)
    assert soft >= min(hard, 4096)


def test_a_working_directory_past_the_limit_is_refused(server, tmp_path):
    (tmp_path / "data.bin").write_bytes(bytes(2 * 1024**2))
    with refused("INVALID_ARGUMENT", "data.bin", ".gitignore", "shared_paths"):
        server.submit("true", workdir=str(tmp_path))


def test_artifacts_come_back_from_a_node(server, private, tmp_path):
    (work := private / "empty").mkdir()
    job = server.submit("head -c 9000000 /dev/zero > model; exit 3", workdir=str(work), artifacts=["model"])
    assert server.outcome(job) == "FAILED"
    server.cli("download", job, tmp_path)
    assert (tmp_path / "model").read_bytes() == bytes(9_000_000)
    assert not list(work.iterdir())


def test_where_a_node_sees_the_same_files_nothing_is_copied(server, tmp_path):
    (tmp_path / "input").touch()
    line = 'pwd; echo "$BATCH_INPUT"; echo "$BATCH_OUTPUT"; touch "$BATCH_OUTPUT" beside'
    fields = {"workdir": str(tmp_path), "inputs": [f"{tmp_path}/input"], "output_dir": f"{tmp_path}/new/out"}

    workdir, given, output = server.output_of(line, **fields).split()

    assert (workdir, given, output.startswith(f"{tmp_path}/new/out/")) == (str(tmp_path), f"{tmp_path}/input", True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["0", "beside", "input", "new", "out"]


def test_what_cannot_travel_is_named(server, private):
    (work := private / "inputs").mkdir()
    (work / "inside").write_text("inside")
    line = 'cat "$BATCH_INPUT"; touch dropped'
    job = server.submit(line, workdir=str(work), inputs=[f"{work}/inside", str(private / "server")], in_order=True)

    assert "only files travel" in server.wait(job).failure.message
    assert re.fullmatch(rb"inside.*drops 1 file .*'dropped'.*", server.log(job, task_index=0), re.DOTALL)

    (private / "file").touch()
    job = server.wait(server.submit('touch "$BATCH_OUTPUT"', output_dir=f"{private}/file/out"))
    assert (cause_of(job), "Not a directory" in job.failure.message) == ("OUTPUT", True)
