"""GPUs that others use, and GPUs chosen by model and memory, on a simulated driver."""

import getpass
import os

import pytest

from batchctl.spec import gpu_types
from harness.cli import Cli
from harness.conditions import until
from harness.dashboard import Dashboard
from harness.nvml import HOST_PID, Gpus, hold
from harness.server import Server, refused

GIB = 1024**3
SHOW = "echo $CUDA_VISIBLE_DEVICES"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("gpus"))
    models = [("NVIDIA A100-SXM4-40GB", 40), ("NVIDIA A100-SXM4-40GB", 40), ("Tesla T4", 16), ("A30 MIG 1g.6gb", 6)]
    gpus = Gpus(cli.directory / "gpus", *models)
    server = Server(cli, "--cpus", "16", "--gpu-ids", "0,1,2,MIG-3", env=gpus.env)
    yield server, gpus
    server.stop(kill=True)
    cli.clean_up()


@pytest.fixture
def server(machine):
    return machine[0]


@pytest.fixture
def gpus(machine):
    yield machine[1]
    until(lambda: machine[1].calls[-1] == "close")
    machine[1].reset()


def test_a_gpu_on_which_somebody_else_computes_is_granted_only_when_they_stop(server, gpus):
    gpus.occupy(0, os.getpid())
    gpus.occupy(1, HOST_PID)
    assert server.output_of(SHOW, resources={"gpus": 1}) == "2\n"

    job = server.submit(SHOW, resources={"gpu_type": "A100"})
    ours = f"pid {os.getpid()} of {getpass.getuser()}"
    until(lambda: f"GPU 0 is in use outside the queue, by {ours}; GPU 1 is in use" in server.why(job)[1])
    assert ours in server.cli("nodes").stdout
    assert ours in Dashboard(server).page("/nodes").text
    assert server.output_of("echo not held up", resources={"gpu_type": "t4"})

    gpus.reset()
    assert server.outcome(job) == "SUCCEEDED"


def test_an_idle_server_leaves_the_driver_alone_until_it_is_asked(server, gpus):
    until(lambda: gpus.calls[-1] == "close")
    before = gpus.calls
    server.output_of("true")
    assert gpus.calls == before
    gpus.occupy(2, os.getpid(), mib=1024)
    t4 = server.nodes()[0].gpus[2]
    assert (t4.model, t4.free_memory, [one.pid for one in t4.outside_processes]) == (
        "Tesla T4",
        15 * GIB,
        [os.getpid()],
    )


def test_a_job_gets_a_gpu_with_as_much_free_as_it_asks_for(server, gpus, client):
    gpus.set(0, drawing=30 * 1024)
    assert server.output_of(SHOW, resources={"gpu_memory": 20 * GIB}) == "1\n"
    job = client.submit(SHOW, gpus=2, gpu_memory="20G")
    until(lambda: "needs 2 GPUs with 20GiB free; 1 of 4 is free; GPU 0 has 10GiB free" in server.why(job.id)[1])
    job.cancel()


def test_tasks_that_share_a_gpu_get_the_memory_that_they_ask_for_or_hold(server, gpus, gate):
    small = {"gpus": 0.1, "gpu_type": "T4"}
    asking = server.submit(gate, resources=small | {"gpu_memory": 6 * GIB}, task_count=3)
    gate.wait_until_reached(2)
    assert "GPU 2 has 4GiB free" in server.why(asking)[1]
    gpus.occupy(2, gate.pids[0], mib=15 * 1024)
    until(lambda: "GPU 2 has 1GiB free" in server.why(asking)[1])
    assert not server.nodes()[0].gpus[2].outside_processes
    gate.open()
    assert server.outcome(asking) == "SUCCEEDED"


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ({"gpu_type": "A10"}, ["resources.gpu_type", "2 NVIDIA A100-SXM4-40GB (40GiB), 1 Tesla T4 (16GiB)"]),
        ({"gpu_type": "T4", "gpus": 2}, ["resources.gpu_type", "2 GPUs of the type T4"]),
        ({"gpu_memory": 41 * GIB}, ["resources.gpu_memory", "41GiB free"]),
        ({"gpu_memory": -1}, ["resources.gpu_memory", "counts bytes"]),
        ({"gpu_memory": GIB, "gpus": 0}, ["resources.gpu_memory", "is 0"]),
        ({"gpu_type": "A100,,\x1b"}, ["resources.gpu_type", "is not a GPU's model"]),
    ],
)
def test_what_no_gpu_can_give_is_refused(server, resources, words):
    with refused("INVALID_ARGUMENT", *words):
        server.submit("true", resources=resources)


def test_a_model_in_another_systems_file_is_kept_to_where_there_is_one(server, gpus):
    (file := server.cli.directory / "task.yaml").write_text(f"resources: {{accelerators: T4}}\nrun: {SHOW}")
    assert server.cli("run", "-f", file).stdout == "2\n"
    file.write_text(f"resources: {{accelerators: 'H100:2'}}\nrun: {SHOW}")
    elsewhere = server.cli("run", "-f", file)
    assert elsewhere.stdout == "0,1\n"
    assert "enough of H100, so the job takes any model" in elsewhere.stderr


def test_an_attempt_keeps_its_peak_memory_and_mean_utilisation(server, gpus, gate, client):
    gpus.set(2, busy=60)
    # Its process on the GPU has no variables, and a session of its own.
    line = f"{hold(2048)}; {gate}".replace("$SIMULATED_GPUS", gpus.task_env["SIMULATED_GPUS"])
    job = client.submit(["setsid", "-w", "env", "-i", "CUDA_VISIBLE_DEVICES=2", "bash", "-c", line], gpu_type="T4")
    until(lambda: (found := server.attempts(job.id)) and found[0].peak_gpu_memory)
    gpus.occupy(2, gate.wait_until_reached()[0], mib=512)
    [load] = client.top()
    assert (load.gpu_memory, load.gpu_utilization, load.gpu_ids) == (GIB / 2, 0.6, ["2"])
    gate.open()
    job.wait()

    [attempt] = job.attempts()
    assert (attempt.peak_gpu_memory, attempt.gpu_utilization) == (2 * GIB, 0.6)
    usage = job.usage().usage
    assert usage.gpu_hours_used == pytest.approx(0.6 * usage.gpu_hours_granted)
    assert "60% busy peak 2GiB" in Dashboard(server).page(f"/jobs/{job.id}").text


def test_a_process_that_cannot_be_traced_counts_for_the_task_that_has_its_gpu(server, gpus, gate):
    gpus.set(3, busy=-1)  # NVML gives none for a MIG device.
    job = server.submit(gate, resources={"gpu_type": "1g.6gb"})
    gate.wait_until_reached()
    gpus.occupy(3, HOST_PID, mib=1024)
    until(lambda: server.attempts(job)[0].peak_gpu_memory == GIB)
    gate.open()
    assert server.outcome(job) == "SUCCEEDED"
    assert not server.attempts(job)[0].HasField("gpu_utilization")


@pytest.mark.parametrize(
    ("gpu_type", "model", "is_match"),
    [
        ("A100-80GB", "NVIDIA A100-SXM4-80GB", True),
        ("A100-80GB", "NVIDIA A100-SXM4-40GB", False),
        ("nvidia-h100-mega-80gb", "NVIDIA H100 80GB HBM3", True),
        ("nvidia-tesla-t4", "Tesla T4", True),
        ("rtx4090", "NVIDIA GeForce RTX 4090", True),
        ("L4", "NVIDIA L40S", False),
        ("L4,L40S", "NVIDIA L40S", True),
        ("A100", "", False),
    ],
)
def test_a_type_matches_however_its_model_is_spelled(gpu_type, model, is_match):
    assert gpu_types.matches(gpu_type, model) == is_match
