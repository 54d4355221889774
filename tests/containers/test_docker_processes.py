"""What Docker is asked to run is run as root, for a server that is not, as on most machines with Docker."""

import io
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from batchctl.v1 import job_service_pb2 as pb
from harness import outside, registry, runtimes
from harness.docker_engine import Engine
from harness.runtimes import sandbox_directories, step

IMAGE = "registry.test/tool:1"
USER = 65534


def as_user(directory):
    """A command prefix. Python or the checkout may lie in a private directory, such as root's home. The command then
    gets a mount namespace in which that directory holds only those."""
    needed = sorted({Path(path).resolve() for path in (sys.base_prefix, sys.prefix, outside.ROOT)})
    private = {parent for path in needed for parent in path.parents if not parent.stat().st_mode & stat.S_IXOTH}
    hidden = {directory / f"mount{n}": path for n, path in enumerate(needed) if private.intersection(path.parents)}
    commands = [
        *(["mount", "--mkdir", "--bind", path, aside] for aside, path in hidden.items()),
        *(["mount", "--mkdir", "-t", "tmpfs", "-o", "mode=755", "none", path] for path in sorted(private)),
        *(["mount", "--mkdir", "--move", aside, path] for aside, path in hidden.items()),
        ["exec", "setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"],
    ]
    script = " && ".join(shlex.join(map(str, command)) for command in commands)
    return ["unshare", "--mount", "sh", "-c", f'{script} "$@"', "sh"]


@pytest.fixture(scope="module")
def engine_and_server():
    if subprocess.run(["unshare", "--pid", "--fork", "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs root")
    with runtimes.short_directory() as directory:
        engine = Engine(directory / "docker.sock")
        for path in (directory, directory / "docker.sock"):
            os.chown(path, USER, USER)
        program, env = outside.program("docker"), {"DOCKER_HOST": engine.host}
        with runtimes.server_with(program, directory, env, under=as_user(directory), is_open=False) as server:
            yield engine, server
        engine.close()


@pytest.fixture
def root(tmp_path):
    """The files of the image."""
    with tarfile.open(fileobj=io.BytesIO(registry.archive())) as archive:
        (tmp_path / "root").mkdir()
        subprocess.run(["tar", "-xC", tmp_path / "root"], input=archive.extractfile("layer.tar").read(), check=True)
    return tmp_path / "root"


def install(root, name, as_name):
    program = outside.program(name)
    libraries = [word for word in subprocess.check_output(["ldd", program], text=True).split() if word.startswith("/")]
    (root / "bin" / as_name).unlink(missing_ok=True)
    for source, target in {program: f"/bin/{as_name}", **{path: path for path in libraries}}.items():
        os.makedirs(os.path.dirname(f"{root}{target}"), exist_ok=True)
        shutil.copy(source, f"{root}{target}")


def test_what_root_wrote_is_published_collected_and_removed(engine_and_server, root, tmp_path):
    engine, server = engine_and_server
    (workdir := server.cli.directory / "work").mkdir()
    os.chown(workdir, USER, USER)
    (workdir / "database").mkdir(0o700)
    line = f"""umask 077; mkdir -p "$BATCH_OUTPUT/sub" /new/sub; echo a > "$BATCH_OUTPUT/sub/file"; touch /new/sub/file
        cd {workdir}; mkdir models; echo b > models/best; echo c > weights; echo d > other; touch database/log"""
    steps = [step(IMAGE, run=line, workdir=".", volumes=["new:/new"])]
    job_id = server.submit(steps=steps, workdir=str(workdir), output_dir="out", artifacts=["weights", "*/best"])
    for image in (root, *(tmp_path / f"empty-image-{n}" for n in range(3))):  # the step, and then each chown
        (container := engine.running()).start_in(image)
        assert container.end_with_its_process() == ""

    assert server.outcome(job_id) == "SUCCEEDED"
    owners = {"out/0/sub/file": USER, "weights": USER, "models/best": USER, "other": 0, "database": 0}
    assert {name: (workdir / name).stat().st_uid for name in owners} == owners
    assert (sandbox_directories(server), engine.containers) == ([], {})


@pytest.mark.parametrize("command", [[], ["env"]])
def test_a_setup_has_its_secrets_and_the_container_that_is_committed_does_not(
    engine_and_server, root, monkeypatch, command
):
    engine, server = engine_and_server
    monkeypatch.setattr(engine, "images_have_a_shell", True)
    secret = 'it\'s $(a) \\\n"secret" é'
    steps = [step(IMAGE, *command, run="" if command else "env; exit", setup=True), step(IMAGE, "true")]
    job_id = server.submit(steps=steps, secrets={"TOKEN": secret})
    (setup := engine.running()).start_in(root)
    assert f"TOKEN={secret}\n" in setup.end_with_its_process()
    assert "secret" not in str(setup.request)
    (run := engine.running()).end()
    assert (server.outcome(job_id), run.env["TOKEN"]) == ("SUCCEEDED", secret)


@pytest.mark.parametrize(("shell", "signal"), [("busybox", "INT"), ("dash", "QUIT"), ("bash", "INT")])
def test_a_script_gets_its_signals_and_its_children_their_grace_period(engine_and_server, root, shell, signal):
    engine, server = engine_and_server
    if shell != "busybox":
        install(root, shell, as_name="sh" if shell == "dash" else shell)
    child = "(trap 'sleep 0.3; echo saved; exit' TERM; echo ready; sleep 100 & wait) &"
    job_id = server.submit(f"trap 'echo got' {signal}; trap 'exit 3' TERM; {child} while :; do wait; done", image=IMAGE)
    output = (container := engine.running()).start_in(root)
    assert output.readline() == b"ready\n"
    server.jobs.SignalJob(pb.SignalJobRequest(job_id=job_id, signal=signal))
    assert output.readline() == b"got\n"
    server.cancel(job_id)
    assert container.end_with_its_process() == "saved\n"
    assert (server.outcome(job_id), server.attempts(job_id)[0].exit_code) == ("CANCELLED", 3)
