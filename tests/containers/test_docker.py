"""The real `docker` client, against an engine that the tests play. It shows what a real engine would be asked."""

import json
import os
import shutil
import signal

import pytest
from google.protobuf.duration_pb2 import Duration

from batchctl.engines.local.machine import installed_memory
from batchctl.v1 import event_pb2
from batchctl.v1.spec_pb2 import Resources, Step, Volume
from harness import outside, runtimes
from harness.conditions import pids_running, until
from harness.docker_engine import Engine
from harness.runtimes import runner_of, sandbox_directories, step
from harness.server import cause_of

IMAGE = "registry.test/tool:1"
NO_GRACE = Duration(nanos=200_000_000)


@pytest.fixture(scope="module")
def engine_and_server(tmp_path_factory):
    with runtimes.short_directory() as directory:
        engine = Engine(directory / "docker.sock")
        program, env = outside.program("docker"), {"DOCKER_HOST": engine.host}
        with runtimes.server_with(program, tmp_path_factory.mktemp("docker"), env, "--gpu-ids", "4,5") as server:
            yield engine, server
        engine.close()


@pytest.fixture
def server(engine_and_server):
    return engine_and_server[1]


@pytest.fixture
def engine(engine_and_server, server):
    """Nothing may be left in it."""
    engine = engine_and_server[0]
    yield engine
    assert (engine.containers, engine.networks, sandbox_directories(server)) == ({}, {}, [])
    assert not [image for image in engine.images if image.startswith("batchctl-")]


def qwak_code_of(server, job_id):
    tasks = (event.task for event in server.events(job_id))
    return next(task.failure_reason.code for task in tasks if task.type == event_pb2.TASK_EVENT_TYPE_FAILED)


def test_the_engine_is_asked_for_all_that_the_step_says(server, engine, tmp_path):
    (source := tmp_path / 'a,b:"c"').mkdir()
    env = {"LINES": "a\nb,$(c)", "PATH": "/opt/bin", "DOCKER_HOST": "for the task", "a.b": "1"}
    job_id = server.submit(
        steps=[step(IMAGE, "a b", entrypoint="tool", workdir="/w", no_network=True, options=["--shm-size", "1g"])],
        env=env,
        secrets={"TOKEN": "hush-of-docker"},
        volumes=[Volume(source=str(source), mount_path="/data", read_only=True)],
        resources=Resources(cpus=0.5, memory=2**28, gpus=2),
    )
    container = engine.running()
    request, host = container.request, container.request["HostConfig"]
    is_on_a_command_line = pids_running("hush-of-docker")
    container.end(3, b"its output\n")

    assert (server.wait(job_id).exit_code, server.log(job_id), is_on_a_command_line) == (3, b"its output\n", [])
    assert (request["Entrypoint"], request["Cmd"], request["WorkingDir"]) == (["tool"], ["a b"], "/w")
    given = container.env
    assert given.items() >= {**env, "TOKEN": "hush-of-docker", "CUDA_VISIBLE_DEVICES": "0,1"}.items()
    assert "HOME" not in given
    volume, for_result = host["Mounts"]
    assert volume == {"Type": "bind", "Source": str(source), "Target": "/data", "ReadOnly": True}
    assert given["BATCH_RESULT"] == f"{for_result['Target']}/result.json"
    assert (host["NanoCpus"], host["Memory"], host["MemorySwap"], host["ShmSize"]) == (5 * 10**8, 2**28, 2**28, 2**30)
    assert (host["NetworkMode"], host["Init"], host["DeviceRequests"][0]["DeviceIDs"]) == ("none", True, ["4", "5"])


def created(server, engine, *steps, **spec):
    """The containers of a job whose steps all succeed."""
    job_id, containers = server.submit(steps=steps, **spec), []
    for _ in steps:
        containers.append(engine.running())
        containers[-1].end()
    assert server.outcome(job_id) == "SUCCEEDED"
    return containers


def test_only_a_job_that_names_its_cpus_has_a_quota_and_any_has_enough_shared_memory(server, engine):
    [container] = created(server, engine, step(IMAGE), resources=Resources(gpus=1))
    host = container.request["HostConfig"]
    assert (host["NanoCpus"], host["CpuShares"], host["ShmSize"]) == (0, 1024, installed_memory() // 2)
    [container] = created(server, engine, step(IMAGE), resources=Resources(gpus=1, cpus=1))
    assert container.request["HostConfig"]["NanoCpus"] == 10**9


def test_a_container_is_kept_to_its_own_gpus(server, engine, gate):
    holder = server.submit(gate, resources=Resources(gpus=1))
    gate.wait_until_reached()
    steps = [
        step(IMAGE, options=["--privileged", "--env=HIP_VISIBLE_DEVICES=4", "--env=CUDA_DEVICE_ORDER=FASTEST_FIRST"]),
        step(IMAGE, options=["--privileged=false", "--device=/dev/nvidia4"]),
    ]
    privileged, plain = created(server, engine, *steps, resources=Resources(gpus=1))
    [without] = created(server, engine, step(IMAGE))
    gate.open()
    server.wait(holder)

    assert (privileged.env["CUDA_VISIBLE_DEVICES"], privileged.env["CUDA_DEVICE_ORDER"]) == ("5", "PCI_BUS_ID")
    assert "HIP_VISIBLE_DEVICES" not in privileged.env
    assert (plain.env["CUDA_VISIBLE_DEVICES"], plain.request["HostConfig"]["Devices"]) == ("0", [])
    assert (without.env["CUDA_VISIBLE_DEVICES"], without.env["NVIDIA_VISIBLE_DEVICES"]) == ("", "void")


def test_a_setup_leaves_its_files_to_later_steps_and_not_its_variables_or_user(server, engine):
    setup = step(IMAGE, setup=True, env={"OWN": "a", "EITHER": "setup"}, options=["--user=7"])
    _, run = created(server, engine, setup, step(IMAGE), secrets={"TOKEN": "hush"})
    assert set(engine.changes) >= {"ENV TOKEN=", "ENV OWN=", "ENV EITHER=", "USER 0"}
    assert (run.env["TOKEN"], run.env["OWN"], run.env["EITHER"]) == ("hush", None, "image")


def test_the_jobs_proxies_win_over_those_in_dockers_configuration(server, engine):
    (config := server.cli.directory / ".docker/config.json").parent.mkdir()
    config.write_text(json.dumps({"proxies": {"default": {"httpsProxy": "http://docker.test", "noProxy": "a.test"}}}))
    [container] = created(server, engine, step(IMAGE), env={"https_proxy": "http://job.test"})
    config.unlink()
    proxies = {name: value for name, value in container.env.items() if name.lower().endswith("_proxy")}
    assert proxies == {"https_proxy": "http://job.test", "no_proxy": "a.test", "NO_PROXY": "a.test"}


def test_volumes_are_relabelled_as_asked_and_our_own_where_there_is_selinux(server, engine, tmp_path, monkeypatch):
    monkeypatch.setitem(engine.info, "SecurityOptions", ["name=selinux"])
    volumes = [f"{tmp_path}:/a:ro,z", f"{tmp_path}:/b", "new:/c"]
    [container] = created(server, engine, step(IMAGE, volumes=volumes, options=["-v", f"{tmp_path}:/d:Z"]))
    host = container.request["HostConfig"]
    assert sorted(bind.partition(":")[2] for bind in host["Binds"]) == [
        "/.batchctl/result:rw,z",
        "/a:ro,z",
        "/c:rw,z",
        "/d:rw,Z",
    ]
    assert [mount["Target"] for mount in host["Mounts"]] == ["/b"]


def test_containers_with_an_internal_network_share_one_and_a_lone_one_needs_none(server, engine):
    named = step(IMAGE, internal_network=True, options=["--name=db"])
    job_id = server.submit(steps=[named, step(IMAGE, internal_network=True)])
    first = engine.running()
    [(name, network)] = engine.networks.items()
    first.end()
    (second := engine.running()).end()
    assert (server.outcome(job_id), network["Internal"]) == ("SUCCEEDED", True)
    assert [one.request["HostConfig"]["NetworkMode"] for one in (first, second)] == [name, name]
    assert first.request["NetworkingConfig"]["EndpointsConfig"][name]["Aliases"] == ["db"]
    assert created(server, engine, named)[0].request["HostConfig"]["NetworkMode"] == "none"


def test_a_gang_has_its_nodes_network_and_its_hosts_file(server, engine):
    job_id = server.submit(steps=[step(IMAGE, "train")], gang=1, resources=Resources(memory=2**28), soft_memory=True)
    container = engine.running()
    given, host = container.env, container.request["HostConfig"]
    container.end()

    assert server.outcome(job_id) == "SUCCEEDED"
    assert (host["NetworkMode"], given["MASTER_ADDR"], host["Memory"]) == ("host", "127.0.0.1", 0)
    assert [mount["Target"] for mount in host["Mounts"]] == ["/.batchctl/result", given["BATCH_HOSTS_FILE"]]


def test_a_login_goes_with_its_own_pull_alone(server, engine):
    (server.home / "config.toml").write_text('[secrets]\npassword = "hush"')
    for image, login in (
        ("registry.test/a:1", {"username": "me", "password_ref": "password"}),
        ("registry.test/b:1", {}),
    ):
        job_id = server.submit(steps=[step(image, **login)])
        engine.running().end()
        assert server.outcome(job_id) == "SUCCEEDED"
    assert [(login.get("username"), login.get("password")) for login in engine.logins[-2:]] == [
        ("me", "hush"),
        (None, None),
    ]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("missing", "IMAGE_NOT_FOUND"), ("hidden", "IMAGE_NOT_FOUND"), ("limited", "REGISTRY_RATE_LIMIT")],
)
def test_each_failure_of_a_pull_has_its_own_cause(server, engine, name, cause):
    assert cause_of(server.wait(server.submit(image=f"registry.test/{name}:1"))) == cause


@pytest.mark.parametrize(("was_killed", "cause"), [(True, "MEMORY_LIMIT"), (False, "EXIT_CODE")])
def test_only_the_engines_report_proves_a_memory_kill(server, engine, was_killed, cause):
    job_id = server.submit(image=IMAGE, resources=Resources(memory=6 * 2**20))  # less than the client takes
    engine.running().end(137, OOMKilled=was_killed)
    job = server.wait(job_id)
    assert (cause_of(job), job.exit_code) == (cause, 137)


def test_a_container_that_somebody_removes_has_vanished(server, engine):
    job_id = server.submit(image=IMAGE)
    engine.remove(engine.running().name)
    assert (cause_of(server.wait(job_id)), qwak_code_of(server, job_id)) == ("CONTAINER_GONE", 2)


def test_a_container_that_does_not_start_says_why(server, engine, monkeypatch):
    monkeypatch.setattr(engine, "start_error", 'exec: "tool": executable file not found in $PATH')
    job = server.wait(server.submit(image=IMAGE))
    assert (cause_of(job), job.exit_code, engine.start_error in job.failure.message) == ("COULD_NOT_START", 127, True)


def test_a_limit_that_the_engine_cannot_keep_is_refused(server, engine, monkeypatch):
    monkeypatch.setitem(engine.info, "MemoryLimit", False)
    job = server.wait(server.submit(image=IMAGE, resources=Resources(memory=2**28)))
    assert "docker cannot limit memory" in job.failure.message


def test_a_cancel_sends_sigterm_once_and_then_removes_the_container(server, engine):
    job_id = server.submit(image=IMAGE)
    container = engine.running()
    server.cancel(job_id)
    until(lambda: "15" in container.signals)
    container.end(143)
    assert (server.outcome(job_id), container.signals.count("15")) == ("CANCELLED", 1)


def test_a_container_that_timed_out_does_not_run_beside_the_next_step(server, engine, gate):
    steps = [step(IMAGE, timeout=Duration(seconds=1)), Step(run=str(gate), always_run=True)]
    job_id = server.submit(steps=steps, grace=NO_GRACE)
    gate.wait_until_reached()
    until(lambda: not engine.containers)
    gate.open()
    assert cause_of(server.wait(job_id)) == "TIMEOUT"


def test_a_run_starts_from_what_its_setup_left_and_a_dead_runner_leaves_neither(server, engine):
    job_id = server.submit("run", setup="install", image=IMAGE)
    setup = engine.running()
    setup.end()
    assert engine.running().request["Image"] == setup.name
    assert setup.name in engine.images
    os.kill(runner_of(server), signal.SIGKILL)
    assert cause_of(server.wait(job_id)) == "LOST"
    until(lambda: not pids_running("--attach", setup.name.rpartition("-")[0]))


def test_the_containers_of_a_dead_runner_of_format_1_are_removed(cli, serve, tmp_path):
    shutil.copytree(outside.ROOT / "tests/store/formats/1/home/runners", cli.home / "runners")
    [runner] = (cli.home / "runners").iterdir()
    (sandbox := runner / "enclosures/9.0.0").mkdir(parents=True)
    command = {"program": shutil.which("touch"), "arguments": [f"{tmp_path}/removed"], "env": {}}
    (sandbox / "container-0.undo").write_text(json.dumps(command))
    cli.home.chmod(0o700)
    serve()
    until((tmp_path / "removed").exists)


def test_an_engine_that_does_not_answer_is_no_runtime(server, engine, tmp_path):
    result = server.cli("run", "--image", IMAGE, env={"DOCKER_HOST": f"unix://{tmp_path}/none"}, code=125)
    assert "docker is installed but does not work" in result.stderr
