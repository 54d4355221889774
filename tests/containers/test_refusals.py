"""What cannot run is refused by name: at submission, by `--dry-run`, or on the node."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchctl.spec import docker_options
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.spec_pb2 import JobSpec, Step, Volume
from harness import runtimes
from harness.registry import archive
from harness.runtimes import step
from harness.server import cause_of, refused


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with runtimes.server_with(runtimes.apptainer(), tmp_path_factory.mktemp("refusals"), {}) as server:
        yield server


def one_step(*command, **fields):
    return {"steps": [step("a", *command, **fields)]}


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"image": "Ubuntu"}, "image: 'Ubuntu' is not an image"),
        ({"image": "--privileged"}, "is not an image"),
        ({"image": "${IMAGE}"}, "is not an image"),
        ({"steps": [step("")]}, "steps[0].container: has no image"),
        (one_step(volumes=["/a:b"]), "container.volumes[0]: '/a:b' is not a volume"),
        (one_step(volumes=["/a:/b:fast"]), "is not a volume"),
        (one_step(options=["-itd"]), "options: --detach would end the step"),
        (one_step(options=["--restart=always"]), "options: --restart would run the step twice"),
        (one_step(options=["--privileged", "other"]), "'other' is not a flag"),
        (one_step(options=["--shm-size"]), "'--shm-size' has no value"),
        (one_step(options=["--net=host"], no_network=True), "conflicts with no_network"),
        (one_step(options=["--net=host"], internal_network=True), "conflicts with internal_network"),
        (one_step(no_network=True, internal_network=True), "has both no_network and internal_network"),
        (one_step(run="a", entrypoint="b"), "entrypoint: a script takes"),
        (one_step(username="a", username_ref="b"), "has both username and username_ref"),
        (one_step(username="a", password_ref="b"), "container.password_ref: the server holds no secret 'b'"),
        ({"run": "a", "volumes": [Volume(mount_path="/")]}, "volumes[0]: would hide every file"),
        ({"run": "a", "volumes": [Volume(mount_path="/a"), Volume(mount_path="/a/")]}, "volumes[1]: another volume"),
        ({"run": "a", "volumes": [Volume(source="gs://a/../b", mount_path="/a")]}, "names no storage"),
        ({"run": "a", "env": {"A": "1"}, "secret_refs": {"A": "a"}}, "secret_refs: 'A' is given a value too"),
    ],
)
def test_the_server_refuses(server, spec, words):
    with refused("INVALID_ARGUMENT", words):
        server.submit(hold=True, **spec)


@given(
    st.lists(st.text("-=:/vetdx", max_size=6) | st.sampled_from(["--env", "--volume", "--pull", "--rm"]), max_size=4)
)
def test_any_options_are_read_or_refused_and_none_can_pass_for_the_image(words):
    try:
        others = docker_options.parse(words).others
    except ValueError:
        return
    assert all(name[:1].isalpha() and value is not None for name, value in others)


@pytest.mark.parametrize(
    "spec",
    [
        {"image": "a:1", "setup": "b", "run": "c", "volumes": [Volume(source="/a", mount_path="~/b", copy=True)]},
        {"image": "ghcr.io/a/b@sha256:" + "0" * 64},
        {"steps": [Step(run="a"), step("b.sif", "", volumes=["/a:/b"], options=["-u", "1"], no_network=True)]},
    ],
)
def test_a_spec_comes_back_as_it_was_given(server, spec):
    back = server.job(server.submit(hold=True, **spec)).spec
    assert JobSpec(**{name: getattr(back, name) for name in spec}) == JobSpec(**spec)


def test_what_will_have_no_effect_is_warned_of(server):
    spec = JobSpec(hold=True, **one_step(options=["--gpus", "all", "--name=a"], username="me"))
    name, gpus, login = server.jobs.CreateJob(pb.CreateJobRequest(spec=spec)).warnings
    assert "--name has no effect" in name
    assert "asks for none" in gpus
    assert "there is no login" in login


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"options": ["--privileged"]}, "apptainer has nothing like the option '--privileged'"),
        ({"env": {"a.b": "1"}}, "apptainer cannot pass the variable 'a.b'"),
        ({"env": {"UID": "1"}}, "apptainer cannot pass the variable 'UID'"),
        ({"env": {"A": "\U0010feff"}}, "the variable 'A' is not UTF-8"),
        ({"workdir": "/no/such"}, "apptainer cannot start its container"),
    ],
)
def test_what_apptainer_cannot_do_fails_by_name(server, fields, words):
    if not (path := server.cli.directory / "image.tar").exists():
        path.write_bytes(archive())
    job = server.wait(server.submit(steps=[step(f"docker-archive:{path}", **fields)]))
    assert (cause_of(job), words in job.failure.message) == ("COULD_NOT_START", True), job.failure


def test_apptainer_runs_its_own_files_with_the_options_that_it_has(server, tmp_path):
    (tmp_path / "image.tar").write_bytes(archive())
    build = [runtimes.apptainer(), "--quiet", "build", "image.sif", "docker-archive:image.tar"]
    subprocess.run(
        build, cwd=tmp_path, env=server.cli.env | {"PATH": f"{Path(build[0]).parent}:/usr/bin:/bin"}, check=True
    )
    options = ["--hostname", "inside", "--ipc=host", "--user=root"]
    steps = [step("image.sif", run="hostname; pwd; id -u", options=options)]
    assert server.output_of(steps=steps, workdir=str(tmp_path)) == "inside\n/srv\n0\n"


def test_a_missing_file_and_a_forbidden_pull_are_missing_images(server, registry):
    for steps in ([step("none.sif")], [step(registry.image(), options=["--pull=never"])]):
        assert cause_of(server.wait(server.submit(steps=steps))) == "IMAGE_NOT_FOUND"
    assert not registry.requests


def test_a_missing_runtime_has_its_own_cause_and_containers_can_be_turned_off(serve, tmp_path):
    server = serve(env={"BATCHCTL_CONTAINER_RUNTIME": f"{tmp_path}/podman"})
    job = server.wait(server.submit(image="a"))
    assert (cause_of(job), "container_runtime" in job.failure.message) == ("NO_RUNTIME", True)
    server.stop()
    server.start("--set", "container_runtime=off")
    with refused("INVALID_ARGUMENT", "this server runs no containers"):
        server.submit(image="a")


def test_a_dry_run_says_what_this_machine_lacks_and_pulls_nothing(server, registry):
    (server.cli.directory / "job.yaml").write_text(
        f"run: a\nimage: {registry.image()}\nsecret_refs: {{A: key}}\n"
        "volumes:\n- {source: 'gs://b/c', mount_path: /a}\n- {source: /no/such, mount_path: /b}\n"
    )
    warnings = server.cli("submit", "--dry-run", "-f", "job.yaml").stderr
    assert f"line 2: image: apptainer does not have '{registry.image()}' yet" in warnings
    assert "line 3: secret_refs: the server holds no secret 'key'" in warnings
    assert 'add the line: "gs://b" = ' in warnings
    assert "line 6: volumes[1]: this machine has no '/no/such'" in warnings
    assert not registry.requests


def test_a_dry_run_only_warns_of_an_image_that_is_a_placeholder(server):
    file = '{"taskGroups": [{"taskSpec": {"runnables": [{"container": {"imageUri": "${IMAGE}"}}]}}]}'
    assert "cannot run until" in server.cli("submit", "--dry-run", "-f", "-", input=file).stderr
    assert "'${IMAGE}' is not an image" in server.cli("submit", "-f", "-", input=file, code=125).stderr
