"""Jobs run as their submitters, and root touches nothing on their behalf."""

import json
import os
import shutil
import signal
from contextlib import closing
from pathlib import Path

import pytest

from batchctl.engines.local import untrusted
from batchctl.runner.ipc.json_lines import Garbled
from batchctl.v1 import artifact_service_pb2 as artifacts
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.artifact_service_pb2_grpc import ArtifactServiceStub
from harness import outside, runtimes
from harness.conditions import until
from harness.docker_engine import Engine
from harness.server import cause_of, refused
from harness.users import GROUPS, UIDS, Relay, TeamServer


@pytest.fixture(scope="module")
def ann(team):
    return team.as_user("ann")


@pytest.fixture(scope="module")
def bob(team):
    return team.as_user("bob")


def test_a_job_runs_as_it_would_in_its_users_shell(team):
    probe = "id; pwd; umask; echo $COLOUR $HOME"
    setting = "umask 027; export COLOUR=red; mkdir -p project; cd project"

    lines = team.shell("ann", f"{setting}; {probe}; batchctl run -c '{probe}'").stdout.splitlines()

    assert lines[4:] == lines[:4]
    assert "(ml)" in lines[0]


def test_a_job_without_a_directory_gets_one_that_only_its_user_can_enter(ann, bob, team):
    job = ann.wait(ann.submit("touch mine; pwd"))
    scratch = Path(ann.log(job.job_id).decode().strip())

    assert (job.user, (scratch / "mine").stat().st_uid) == ("ann", UIDS["ann"])
    assert bob.outcome(bob.submit(f"ls {scratch}")) == "FAILED"
    ann.jobs.DeleteJob(pb.DeleteJobRequest(job_id=job.job_id))
    until(lambda: not scratch.exists())


def test_a_task_reaches_neither_the_home_nor_the_logs_of_others(ann, bob, team):
    private, small = ann.wait(ann.submit("seq 2000")).job_id, ann.wait(ann.submit("echo private")).job_id
    until(lambda: not (team.home / f"logs/{small}").exists())
    places = f"{team.home}/batchctl.db /proc/$PPID/fd/*/{{{private}/run.log,segments/1,../batchctl.db}}"

    assert bob.output_of(f"cat {places} 2>/dev/null; grep ^Cap[EP] /proc/self/status | tr -dc 1-9") == ""


def test_outputs_artifacts_and_volumes_get_only_the_users_rights(ann, machine):
    own, foreign = machine.home_of("ann"), machine.home_of("bob")
    (foreign / "private").write_text("private")
    before = set(foreign.iterdir())
    line = f"echo 1 > $BATCH_OUTPUT; echo 2 > kept; ln -sf {foreign}/private linked"

    job = ann.wait(ann.submit(line, workdir=str(own), output_dir="out", artifacts=["kept", "linked"]))

    assert {path.stat().st_uid for path in (own / "out", own / "out/0")} == {UIDS["ann"]}
    listed = ArtifactServiceStub(ann.channel).ListArtifacts(artifacts.ListArtifactsRequest(job_id=job.job_id))
    assert [one.path for one in listed.artifacts] == ["kept"]
    copy = {"source": str(foreign), "mount_path": "data", "copy": True}
    for spec in ({"workdir": str(foreign)}, {"output_dir": f"{foreign}/out"}, {"volumes": [copy]}):
        assert ann.outcome(ann.submit("echo 1 > ${BATCH_OUTPUT:-/dev/null}", **spec)) == "FAILED"
    assert set(foreign.iterdir()) == before


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_in_the_place_of_a_log_shows_nothing(ann, bob, team, link):
    private, own = ann.wait(ann.submit("seq 2000")).job_id, bob.wait(bob.submit("seq 2000")).job_id
    (team.home / f"logs/{own}/run.log").unlink()
    link(team.home / f"logs/{private}/run.log", team.home / f"logs/{own}/run.log")

    assert bob.log(own) == b""
    bob.jobs.DeleteJob(pb.DeleteJobRequest(job_id=own))
    assert ann.log(private).endswith(b"2000\n")


def test_a_dead_runner_speaks_only_for_its_user_and_leaves_no_process(ann, bob, team):
    lost, spared = ann.submit("echo $PPID $$; exec sleep 600"), bob.submit("exec sleep 600")
    runner, task = map(int, until(lambda: ann.log(lost)).split())
    bob.wait_until_running(spared)
    assert os.stat(f"/proc/{runner}").st_uid == UIDS["ann"]

    [journal] = [path for path in team.home.glob("users/runners/*/journal") if f'"{lost}.0.0"' in path.read_text()]
    began = {"type": "began", "id": f"{spared}.0.0", "stamp": 1, "scratch": None}
    spawned = {"type": "spawned", "id": f"{spared}.0.0", "pid": bob.attempts(spared)[0].pid, "time": 1, "tick": 2**62}
    with journal.open("a") as file:
        file.write(f"{json.dumps(began)}\n{json.dumps(spawned)}\n")

    os.kill(runner, signal.SIGKILL)

    assert cause_of(ann.wait(lost)) == "LOST"
    until(lambda: not os.path.exists(f"/proc/{task}/cwd"))
    assert (bob.state(spared), ann.output_of("id -un")) == ("RUNNING", "ann\n")
    bob.cancel(spared)


@pytest.mark.parametrize(
    "change",
    [{"time": float("nan")}, {"time": 1e18}, {"pid": 2**31}, {"pid": "1"}, {"id": "1.2"}, {"type": "stop"}],
    ids=str,
)
def test_a_value_that_could_not_be_stored_ends_a_users_runner(change):
    message = {"type": "started", "id": "1.0.0", "time": 1.5, "pid": 7}
    assert untrusted.checked(message) == message
    with pytest.raises(Garbled):
        untrusted.checked(message | change)


def test_a_container_has_the_rights_of_its_user_and_no_more(machine, tmp_path):
    image, foreign = machine.directory / "image", machine.home_of("bob")
    for directory in ("bin", "dev", "etc", "proc", "tmp"):
        (image / directory).mkdir(parents=True)
    for program in ("sh", "touch"):
        shutil.copy(outside.program("busybox"), image / "bin" / program)
    server = TeamServer(machine, tmp_path, "--set", f"container_runtime={runtimes.apptainer()}")
    ann, own = server.as_user("ann"), machine.home_of("ann")
    try:
        ann.output_of("touch from-a-container", image=str(image), workdir=str(own))
        volume = {"source": str(foreign), "mount_path": "/data"}
        assert ann.outcome(ann.submit("touch /data/a", image=str(image), volumes=[volume])) == "FAILED"
    finally:
        server.close()
    assert ((own / "from-a-container").stat().st_uid, (foreign / "a").exists()) == (UIDS["ann"], False)


def test_docker_serves_only_those_who_may_use_it_anyway(machine, tmp_path):
    path, runtime = machine.directory / "docker.sock", f"container_runtime={outside.program('docker')}"
    with closing(Engine(path)) as engine, closing(TeamServer(machine, tmp_path, "--set", runtime)) as server:
        os.chown(path, 0, GROUPS["ml"][0])
        path.chmod(0o660)
        spec = {"run": "true", "image": "registry.test/tool:1"}
        request = pb.CreateJobRequest(spec=spec, inheritance={"env": {"DOCKER_HOST": engine.host}})

        bobs = server.as_user("bob").jobs.CreateJob(request).job.job_id
        assert "permission denied" in server.wait(bobs).failure.message.lower()
        anns = server.as_user("ann").jobs.CreateJob(request).job.job_id
        engine.running().end()
        assert server.outcome(anns) == "SUCCEEDED"


def test_a_new_group_counts_for_the_next_job(bob, machine):
    before = machine.group.read_text()
    bob.output_of("true")
    machine.group.write_text(f"{before}late:x:61200:bob\n")

    assert bob.output_of("id -Gn") == "bob late\n"
    machine.group.write_text(before)


def test_the_environment_does_not_go_through_a_tunnel(team):
    tunnel = Relay(team.address, UIDS["ann"])

    done = team.shell("ann", f"PRIVATE=hunter2 BATCHCTL_SERVER={tunnel.address} batchctl run -c 'echo $USER $PRIVATE'")

    assert done.stdout == "ann\n"
    assert b"echo $USER" in tunnel.sent
    assert b"hunter2" not in tunnel.sent
    tunnel.close()


@pytest.mark.parametrize("header", ["x-forwarded-for", "forwarded", "x-real-ip", "via"])
def test_a_forwarded_call_gets_no_os_users_identity(ann, team, header):
    for caller in (ann, team):
        with refused("UNAUTHENTICATED"):
            caller.jobs.ListJobs(pb.ListJobsRequest(), metadata=[(header, "192.0.2.1")])


def test_settings_say_who_may_submit(team):
    cat = team.as_user("cat")
    cat.jobs.ListJobs(pb.ListJobsRequest())
    with refused("PERMISSION_DENIED", "submitters"):
        cat.submit("true")


def test_a_secret_of_the_server_goes_only_to_the_users_that_it_names(ann, bob, team):
    (team.home / "config.toml").write_text('[secrets]\nroots = "a"\nmodels = { value = "b", users = ["@ml"] }\n')

    assert ann.output_of("echo $KEY", secret_refs={"KEY": "models"}) == "b\n"
    assert team.output_of("echo $KEY", secret_refs={"KEY": "roots"}) == "a\n"
    for caller, name in ((bob, "models"), (ann, "roots"), (ann, "unknown")):
        with refused("INVALID_ARGUMENT", f"holds no secret '{name}' for"):
            caller.submit("true", secret_refs={"KEY": name})
