"""The real Podman pulls, creates, inspects and removes. Only `start` is held back, as not every machine allows it."""

import json
import os
import shlex
import signal
import subprocess
import tarfile

import pytest
from google.protobuf.duration_pb2 import Duration

from batchctl.v1.spec_pb2 import Resources, Volume
from harness import outside, runtimes
from harness.conditions import pids_running, until
from harness.registry import PASSWORD, USERNAME, archive
from harness.runtimes import runner_of, sandbox_directories, step
from harness.server import cause_of


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("podman")
    real = shlex.quote(outside.program("podman"))
    held = f'echo held; while {real} container exists "$3"; do sleep 0.5; done; exit 137'
    (directory / "podman").write_text(f'#!/bin/sh\nif [ "$1" = start ]; then {held}; fi\nexec {real} "$@"\n')
    (directory / "podman").chmod(0o755)
    with (
        runtimes.short_directory() as storage,
        runtimes.server_with(directory / "podman", directory, runtimes.podman_env(storage), "--gpu-ids", "4") as server,
    ):
        yield server


def podman(server, *arguments):
    return subprocess.check_output([outside.program("podman"), *arguments], env=server.cli.env, text=True)


def containers(server):
    return podman(server, "ps", "--all", "--quiet").split()


def created(server, **spec):
    job_id = server.submit(grace=Duration(), **spec)
    until(lambda: server.log(job_id) or server.job(job_id).HasField("end_time"))
    assert server.log(job_id) == b"held\n", server.job(job_id).failure
    return job_id


def test_podman_makes_the_container_that_the_step_says_and_a_cancel_removes_it(server, registry, tmp_path):
    (source := tmp_path / 'a,b:"c"').mkdir()
    env = {"LINES": "a\nb,$(c)", "HOME": "/h o", "a.b": "1"}
    inner = {"entrypoint": "a tool", "workdir": "/w", "no_network": True, "options": ["--shm-size=1g"]}
    job_id = created(
        server,
        steps=[step(registry.image("private"), "x y", username=USERNAME, password=PASSWORD, **inner)],
        env=env,
        secrets={"TOKEN": "hush"},
        volumes=[Volume(source=str(source), mount_path="/data", read_only=True)],
        resources=Resources(cpus=0.5, memory=2**28, gpus=1),
    )
    [found] = json.loads(podman(server, "inspect", *containers(server)))
    server.cancel(job_id)
    assert (server.outcome(job_id), containers(server), sandbox_directories(server)) == ("CANCELLED", [], [])

    config, host = found["Config"], found["HostConfig"]
    assert (found["Args"][-2:], config["WorkingDir"]) == (["a tool", "x y"], "/w")
    assert dict(entry.split("=", 1) for entry in config["Env"]).items() >= {**env, "TOKEN": "hush"}.items()
    assert "hush" not in " ".join(config["CreateCommand"])
    assert "--device=nvidia.com/gpu=4" in config["CreateCommand"]
    mounts = {one["Destination"]: (one["Source"], one["RW"]) for one in found["Mounts"]}
    assert (mounts.keys(), mounts["/data"]) == ({"/data", "/.batchctl/result"}, (str(source), False))
    assert (host["Memory"], host["NanoCpus"], host["ShmSize"]) == (2**28, 5 * 10**8, 2**30)
    assert (host["NetworkMode"], host["Init"]) == ("none", True)


def test_podman_makes_a_missing_working_directory_and_takes_a_label(server, registry, tmp_path):
    job_id = created(server, steps=[step(registry.image(), workdir="/no/such/place", volumes=[f"{tmp_path}:/a:z"])])
    [name] = containers(server)
    podman(server, "export", f"--output={tmp_path}/files.tar", name)
    [found] = json.loads(podman(server, "inspect", name))
    server.cancel(job_id)
    server.wait(job_id)
    with tarfile.open(tmp_path / "files.tar") as files:
        assert (files.getmember("no/such/place").isdir(), files.getmember("no").mode & 0o777) == (True, 0o755)
    assert f"--volume={tmp_path}:/a:rw,z" in found["Config"]["CreateCommand"]


def test_a_podman_that_is_too_old_is_refused_with_the_version_that_it_takes(serve, tmp_path):
    (tmp_path / "podman").write_text("""#!/bin/sh\necho '{"host": {}, "version": {"Version": "3.4.4"}}'""")
    (tmp_path / "podman").chmod(0o755)
    server = serve(env={"BATCHCTL_CONTAINER_RUNTIME": f"{tmp_path}/podman"})
    job = server.wait(server.submit(image="a"))
    assert (cause_of(job), "is 3.4.4, and batchctl needs Podman 4.3" in job.failure.message) == ("NO_RUNTIME", True)


def test_a_dead_runner_leaves_no_container(server, tmp_path):
    (tmp_path / "image.tar").write_bytes(archive())
    job_id = created(server, image=f"docker-archive:{tmp_path}/image.tar")
    assert containers(server)
    os.kill(runner_of(server), signal.SIGKILL)
    assert (cause_of(server.wait(job_id)), containers(server), sandbox_directories(server)) == ("LOST", [], [])
    until(lambda: not pids_running(server.cli.directory / "podman", "--attach"))


@pytest.mark.parametrize(
    ("repository", "password", "cause"),
    [
        ("missing", "", "IMAGE_NOT_FOUND"),
        ("limited", "", "REGISTRY_RATE_LIMIT"),
        ("private-too", "wrong", "IMAGE_PULL"),
    ],
)
def test_each_failure_of_a_pull_has_its_own_cause(server, registry, repository, password, cause):
    login = {"username": USERNAME, "password": password} if password else {}
    job = server.wait(server.submit(steps=[step(registry.image(repository), **login)]))
    assert cause_of(job) == cause, job.failure
