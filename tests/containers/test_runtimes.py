"""What a step with an image can count on, with every runtime that starts containers on this machine."""

import json
import os
import signal
import subprocess
import uuid

import pytest
from google.protobuf.duration_pb2 import Duration

from batchctl.v1 import event_pb2, job_pb2
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.spec_pb2 import Resources, Step, Volume
from harness import outside, runtimes
from harness.conditions import pids_running, until
from harness.registry import PASSWORD, USERNAME, archive
from harness.runtimes import runner_of, sandbox_directories, step
from harness.server import cause_of, state_of

NO_GRACE = Duration(nanos=200_000_000)


@pytest.fixture(scope="module", params=runtimes.working())
def runtime(request):
    return request.param


@pytest.fixture(scope="module")
def server(runtime, tmp_path_factory):
    program = runtimes.apptainer() if runtime == "apptainer" else outside.program(runtime)
    with runtimes.short_directory() as storage:
        env = runtimes.podman_env(storage)
        env |= {name: os.environ[name] for name in ("DOCKER_HOST", "XDG_RUNTIME_DIR") if name in os.environ}
        with runtimes.server_with(program, tmp_path_factory.mktemp(runtime), env) as server:
            yield server


@pytest.fixture
def image(registry):
    return registry.image()


@pytest.fixture
def sleeper(server, runtime):
    """A line that waits for ever. By the end of the test, nothing of it may be left."""
    mark = str(uuid.uuid4().int % 10**9)
    yield f"echo ready; sleep {mark} & while :; do wait; done"
    assert not pids_running(mark)
    assert not sandbox_directories(server)
    if runtime != "apptainer":
        listing = [runtime, "ps", "--all", "--quiet", "--filter=label=batchctl.attempt"]
        assert not subprocess.check_output(listing, env=os.environ | server.cli.env | {"PATH": os.environ["PATH"]})


def started(server, **spec):
    job_id = server.submit(**spec)
    until(lambda: b"ready" in server.log(job_id) or server.job(job_id).HasField("end_time"))
    assert server.state(job_id) == "RUNNING", server.job(job_id).failure
    return job_id


def phases_of(attempt):
    return [job_pb2.PhaseKind.Name(phase.kind).removeprefix("PHASE_KIND_") for phase in attempt.phases]


def test_a_command_follows_the_entrypoint_and_a_script_replaces_it(server, image):
    steps = [
        step(image),
        step(image, "sh", "-c", 'echo "$VIA" "$PWD" "$@"', "-", "$(id)", "a  'b\"", ""),
        step(image, "-c", 'echo "${VIA-none}" "$PWD"', entrypoint="sh", workdir="/tmp"),
        step(image, run='echo "${VIA-none}" | tr n N'),
        step(image, run='#!/bin/awk -f\nBEGIN { print "awk" }'),
    ]
    lines = ["its own command", "entrypoint /srv $(id) a  'b\" ", "none /tmp", "NoNe", "awk"]
    assert server.output_of(steps=steps).splitlines() == lines


def test_only_the_jobs_variables_enter_and_they_arrive_unchanged(server, image):
    odd = "a,b=c \"d\" 'e'\n$(id) `id` \\ é"
    line = 'printf "%s|" "$ODD" "$SECRET" "$EITHER" "$OF_IMAGE" "${OUTSIDE-unset}" $BATCH_TASK_INDEX $HOME $PATH'
    given = [f"ODD={odd}", "EITHER=job", "HOME=/tmp", "PATH=/bin:/more"]
    flags = [*(f"--env={one}" for one in given), "--secret", "SECRET", "--image", image, "-c", line]
    result = server.cli("run", *flags, env={"SECRET": odd, "OUTSIDE": "1"})
    assert result.stdout == f"{odd}|{odd}|job|yes|unset|0|/tmp|/bin:/more|"


def test_the_flag_runs_a_program_in_the_callers_directory_and_gives_its_exit_code(server, image, tmp_path):
    (tmp_path / "in").write_text("text")
    server.cli("run", "--image", image, "--", "sh", "-c", "cp in out; exit 7", cwd=tmp_path, code=7)
    assert (tmp_path / "out").read_text() == "text"
    assert server.cli("run", "--image", image, cwd=tmp_path).stdout == "its own command\n"


def test_inputs_and_outputs_are_reachable_inside(server, image, tmp_path):
    inputs, elsewhere = tmp_path / 'in, "a":b', tmp_path / "cwd"
    for directory in (inputs / "sub", elsewhere):
        directory.mkdir(parents=True)
    (tmp_path / "original").write_text("two")
    (inputs / "sub/one.txt").write_text("one")
    (inputs / "link.txt").symlink_to(tmp_path / "original")
    flags = ["--each-file", f"{inputs}/**/*.txt", "--output-dir", tmp_path / "out", "--image", image]
    server.cli("run", *flags, "-c", 'tr a-z A-Z < "$BATCH_INPUT" > "$BATCH_OUTPUT"', cwd=elsewhere)
    assert [(tmp_path / "out" / name).read_text() for name in ("sub/one.txt", "link.txt")] == ["ONE", "TWO"]


def test_a_cloud_batch_job_shares_its_volumes_between_scripts_and_containers(server, image, tmp_path):
    (tmp_path / "bucket/in").mkdir(parents=True)
    (tmp_path / "bucket/in/file").write_text("from the bucket\n")
    (server.home / "config.toml").write_text(f'[volumes]\n"gs://data" = "{tmp_path}/bucket"\n[secrets]\nkey = "hush"\n')
    disk, bucket = f"{tmp_path}/mnt/disk", f"{tmp_path}/mnt/bucket"
    shell = {"imageUri": image, "entrypoint": "/bin/sh"}
    runnables = [
        {"script": {"text": f"echo from the script > {disk}/note"}},
        {"container": {**shell, "commands": ["-c", f"cat {disk}/note; echo $KEY > {bucket}/key"]}},
        {
            "container": {
                **shell,
                "commands": ["-c", "cat /in/file /all/bucket/key; echo $A; touch /in/new 2>/dev/null || echo no"],
                "volumes": [f"{bucket}/in:/in:ro"],
                "options": f"--rm -it -eA=1 --shm-size 1g -v {tmp_path}/mnt:/all",
            }
        },
    ]
    task = {
        "runnables": runnables,
        "volumes": [{"gcs": {"remotePath": "data"}, "mountPath": bucket}, {"deviceName": "new", "mountPath": disk}],
        "environment": {"secretVariables": {"KEY": "projects/p/secrets/key/versions/latest"}},
    }
    policy = {"instances": [{"policy": {"disks": [{"deviceName": "new", "newDisk": {"sizeGb": 1}}]}}]}
    (tmp_path / "job.json").write_text(json.dumps({"taskGroups": [{"taskSpec": task}], "allocationPolicy": policy}))
    printed = server.cli("run", "-f", tmp_path / "job.json").stdout
    assert printed.splitlines() == ["from the script", "from the bucket", "hush", "1", "no"]


def test_what_a_skypilot_setup_installs_is_there_for_its_run_and_for_no_other_job(server, image, tmp_path):
    (tmp_path / "config").write_text("mounted\n")
    (tmp_path / "task.yaml").write_text(f"""
        resources: {{image_id: 'docker:{image}'}}
        workdir: .
        envs: {{WHO: world}}
        file_mounts: {{~/.config/tool: ./config}}
        setup: printf '#!/bin/sh\\necho hello $WHO\\n' > /bin/tool; chmod +x /bin/tool; echo 'export A=1' >> ~/.bashrc
        run: tool; cat ~/.config/tool; ls task.yaml; echo $A $SKYPILOT_NODE_RANK
    """)
    job_id = server.cli.submit("-f", "task.yaml", cwd=tmp_path)
    assert server.outcome(job_id) == "SUCCEEDED", server.log(job_id)
    assert server.log(job_id).decode().splitlines() == ["hello world", "mounted", "task.yaml", "1 0"]
    assert phases_of(server.attempts(job_id)[0])[:4] == ["ASSIGNED", "PULL", "SETUP", "RUN"]
    assert server.output_of("ls /bin/tool 2>/dev/null || echo gone", image=image) == "gone\n"


def test_the_working_directory_the_outputs_and_other_volumes_can_lie_in_a_volume(server, image, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "file").write_text("text\n")
    volumes = [
        Volume(source=f"{tmp_path}/disk", mount_path="/mnt/disk"),
        Volume(source=f"{tmp_path}/file", mount_path="in/file"),
    ]
    server.output_of("cp in/file $BATCH_OUTPUT", image=image, workdir="/mnt/disk", output_dir="out", volumes=volumes)
    assert (tmp_path / "disk/out/0").read_text() == "text\n"


def test_no_network_cuts_a_container_off_from_its_node(server, registry, image):
    line = f"nc 127.0.0.1 {registry.server_port} </dev/null 2>/dev/null && echo reached || echo alone"
    assert server.output_of(steps=[step(image, run=line), step(image, run=line, no_network=True)]) == "reached\nalone\n"


def test_an_image_can_be_a_file(server, tmp_path):
    (tmp_path / "image.tar").write_bytes(archive())
    assert server.output_of(image="docker-archive:image.tar", workdir=str(tmp_path)) == "its own command\n"


def test_the_pull_is_a_phase_and_is_not_repeated(server, registry):
    job_id = server.submit("echo ran", image=registry.image("slow"), task_count=3)
    until(lambda: server.attempts(job_id) and phases_of(server.attempts(job_id)[0]) == ["ASSIGNED", "PULL"])
    registry.is_open.set()
    assert (server.outcome(job_id), server.log(job_id, task_index=2)) == ("SUCCEEDED", b"ran\n")
    registry.is_open.clear()
    assert phases_of(server.attempts(job_id)[0])[:3] == ["ASSIGNED", "PULL", "RUN"]
    assert server.output_of("echo again", image=registry.image("slow")) == "again\n"


def test_a_cancel_does_not_wait_for_a_pull(server, registry):
    job_id = server.submit("echo ran", image=registry.image("slow-too"))
    until(lambda: registry.asked_for("slow-too"))
    server.cancel(job_id)
    assert (server.outcome(job_id), server.log(job_id)) == ("CANCELLED", b"")
    assert not pids_running("slow-too")


@pytest.mark.parametrize(
    ("repository", "password", "cause", "code"),
    [
        ("missing", "", "IMAGE_NOT_FOUND", 4),
        ("limited", "", "REGISTRY_RATE_LIMIT", 9),
        ("private-a", "", "IMAGE_NOT_FOUND", 4),
        ("private-a", "wrong", "IMAGE_PULL", 8),
    ],
)
def test_each_failure_of_a_pull_has_its_own_cause(server, registry, repository, password, cause, code):
    login = {"username": USERNAME, "password": password} if password else {}
    job = server.wait(server.submit(steps=[step(registry.image(repository), **login)]))
    assert (cause_of(job), registry.image(repository) in job.failure.message) == (cause, True), job.failure
    [failed] = [
        event.task for event in server.events(job.job_id) if event.task.type == event_pb2.TASK_EVENT_TYPE_FAILED
    ]
    assert failed.failure_reason.code == code


def test_a_password_and_a_secret_are_on_no_command_line_and_in_no_reply(server, registry, sleeper):
    steps = [step(registry.image("private-b"), run=sleeper, username=USERNAME, password=PASSWORD)]
    job_id = started(server, steps=steps, secrets={"TOKEN": PASSWORD}, grace=NO_GRACE)
    assert not pids_running(PASSWORD)
    server.cancel(job_id)
    server.wait(job_id)
    assert "hush" not in f"{server.job(job_id)}{server.events(job_id)}{server.output}"
    assert server.job(job_id).spec.steps[0].container.username == USERNAME


def test_signals_reach_the_program_once_and_it_keeps_its_files_in_the_grace_period(server, image, sleeper):
    traps = 'trap "echo usr1" USR1; trap "wc -c < /bin/busybox > /tmp/size; echo saved; exit 3" TERM'
    job_id = started(server, run=f"{traps}; {sleeper}", image=image)
    server.jobs.SignalJob(pb.SignalJobRequest(job_id=job_id, signal="USR1"))
    until(lambda: b"usr1" in server.log(job_id))
    server.cancel(job_id)
    assert (server.outcome(job_id), server.log(job_id)) == ("CANCELLED", b"ready\nusr1\nsaved\n")
    assert server.attempts(job_id)[0].exit_code == 3


@pytest.mark.parametrize("form", ["script", "shell", "file"])
def test_the_children_of_a_shell_get_sigterm_and_their_grace_period(server, image, sleeper, tmp_path, form):
    line = f"(trap 'sleep 0.3; echo saved; exit' TERM; {sleeper}) & wait; echo went on"
    (tmp_path / "job").write_text(f"#!/bin/sh\n{line}")
    (tmp_path / "job").chmod(0o755)
    spec = {"script": {"run": line}, "shell": {"command": ["sh", "-c", line]}, "file": {"command": ["./job"]}}[form]
    job_id = started(server, image=image, workdir=str(tmp_path), **spec)
    server.cancel(job_id)
    assert (server.outcome(job_id), server.log(job_id)) == ("CANCELLED", b"ready\nsaved\n")
    assert server.attempts(job_id)[0].exit_code == 143


def test_what_a_script_leaves_running_gets_sigterm(server, image, sleeper):
    line = f'(trap "echo saved; exit" TERM; touch /tmp/set; {sleeper}) & until [ -e /tmp/set ]; do sleep 0.1; done'
    assert server.output_of(line, image=image) == "ready\nsaved\n"


def test_what_a_script_leaves_running_may_write_the_output(server, image, tmp_path):
    server.output_of('(sleep 0.5; echo whole > "$BATCH_OUTPUT") &', image=image, output_dir=str(tmp_path))
    assert (tmp_path / "0").read_text() == "whole\n"


@pytest.mark.parametrize(
    "line",
    [
        'exec > "$BATCH_OUTPUT"; echo part; sleep 100 &',
        'echo part > "$BATCH_OUTPUT"; (sleep 100; echo rest >> "$BATCH_OUTPUT") &',
    ],
)
def test_an_output_that_is_unfinished_after_the_grace_period_fails_its_task_and_is_kept(server, image, tmp_path, line):
    job = server.wait(server.submit(line, image=image, output_dir=str(tmp_path), grace=NO_GRACE))
    assert (cause_of(job), job.exit_code, (tmp_path / "0").exists()) == ("OUTPUT", 0, False)
    [kept] = (path for path in tmp_path.rglob("0*") if path.is_file())
    assert (kept.read_text(), str(kept.parent) in job.failure.message) == ("part\n", True)


def test_an_idle_helper_does_not_fail_a_task_with_an_output(server, image, tmp_path):
    server.output_of('sleep 100 & echo whole > "$BATCH_OUTPUT"', image=image, output_dir=str(tmp_path), grace=NO_GRACE)
    assert (tmp_path / "0").read_text() == "whole\n"


def test_containers_on_an_internal_network_reach_each_other_and_not_their_node(server, registry, image):
    listener = step(image, run="echo hello | nc -l -p 7000", background=True, options=["--name=db"])
    outside_line = f"nc 127.0.0.1 {registry.server_port} </dev/null 2>/dev/null || echo alone"
    caller = step(image, run=f"until nc db 7000 </dev/null 2>/dev/null; do sleep 0.1; done; {outside_line}")
    listener.container.internal_network = caller.container.internal_network = True
    assert server.output_of(steps=[listener, caller]) == "hello\nalone\n"


def test_a_timeout_ends_a_container_that_ignores_sigterm(server, image, sleeper):
    stubborn = step(image, run=f"trap '' TERM; {sleeper}", timeout=Duration(seconds=1))
    job = server.wait(server.submit(steps=[stubborn, Step(run="echo after", always_run=True)], grace=NO_GRACE))
    assert (cause_of(job), server.log(job.job_id).endswith(b"after\n")) == ("TIMEOUT", True)


def test_a_container_in_the_background_is_ended_after_the_last_step(server, image, sleeper, gate):
    job_id = started(server, steps=[step(image, run=sleeper, background=True), Step(run=str(gate))])
    gate.open()
    assert server.outcome(job_id) == "SUCCEEDED"


def test_a_container_outlives_the_server_but_not_the_runner(server, image, sleeper):
    job_id = started(server, run=sleeper, image=image)
    runner = runner_of(server)
    server.kill()
    server.start()
    assert server.state(job_id) == "RUNNING"
    os.kill(runner, signal.SIGKILL)
    assert cause_of(server.wait(job_id)) == "LOST"


def test_a_container_is_killed_at_its_memory_limit(server, image):
    hungry = 'awk \'BEGIN { s = "x"; for (i = 0; i < 28; i++) s = s s; system("sleep 100") }\''
    job = server.wait(server.submit(hungry, image=image, resources=Resources(memory=128 * 1024**2)))
    assert cause_of(job) == "MEMORY_LIMIT", job.failure


def test_the_runtime_does_not_count_towards_the_memory_limit(server, image):
    assert server.output_of("sleep 0.5; echo ran", image=image, resources=Resources(memory=8 * 1024**2)) == "ran\n"


def test_what_cannot_start_says_why(server, image):
    job = server.wait(server.submit(steps=[step(image, entrypoint="nowhere")]))
    assert (state_of(job), job.exit_code) == ("FAILED", 127)
    assert cause_of(server.wait(server.submit("echo 'ERROR: its own'; exit 255", image=image))) == "EXIT_CODE"
    assert "nowhere" in f"{job.failure.message}{server.log(job.job_id)}"
    job = server.wait(server.submit("true", image=image, volumes=[Volume(source="/no/such", mount_path="/a")]))
    assert (cause_of(job), "'/no/such' is not on its node" in job.failure.message) == ("COULD_NOT_START", True)


def test_a_task_gets_its_parameters_and_gives_a_result(server, image):
    line = 'umask 077; echo "{\\"n\\": $n}" > "$BATCH_RESULT.new" && mv "$BATCH_RESULT.new" "$BATCH_RESULT"'
    job_id = server.submit(run=line, image=image, grid=[{"name": "n", "values": ["7"]}])
    assert server.outcome(job_id) == "SUCCEEDED", server.log(job_id)
    [attempt] = server.jobs.ListAttempts(pb.ListAttemptsRequest(job_id=job_id)).attempts
    assert (attempt.result, sandbox_directories(server)) == ('{"n":7}', [])
