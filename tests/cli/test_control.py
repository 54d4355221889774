"""The commands that change jobs and named resources."""

import json

from google.protobuf import json_format

from batchctl.cli.main import app
from batchctl.v1 import job_service_pb2 as pb
from harness.conditions import until


def test_selectors_skip_jobs_to_which_an_action_does_not_apply(server, b, gate, tmp_path):
    name = tmp_path.name
    ended = server.wait(server.submit("true", name=name)).job_id
    running, waiting = server.submit(gate, name=name), server.submit("true", name=name, hold=True)
    server.wait_until_running(running)

    assert b("hold", "--name", name).stderr == f"held job {running}\n"
    assert server.job(running).held
    assert b("release", f"{ended}-{running}").stderr == f"released job {running}\n"
    assert server.job(waiting).held
    assert "deleted 2 jobs, and skipped 1" in b("rm", "--name", name).stderr
    assert [int(job["jobId"]) for job in json.loads(b("ls", "--name", name, "--json").stdout)["jobs"]] == [running]


def test_a_named_job_to_which_it_does_not_apply_is_an_error_that_spares_the_others(server, b, gate):
    ended, running = server.wait(server.submit("true")).job_id, server.submit(gate)

    error, done = b("hold", ended, running, code=125).stderr.splitlines()

    assert error.startswith(f"error: job {ended} ")
    assert done == f"held job {running}"


def test_update_signal_and_cancel_of_one_task(server, b, gate):
    job_id = server.submit(f"[ $BATCH_TASK_INDEX = 0 ] || {{ {gate}; }}", task_count=4)
    until(lambda: (server.job(job_id).tasks.running, server.job(job_id).tasks.succeeded) == (3, 1))

    b("update", job_id, "--priority", 0, "--max-parallel", 7)
    assert "to 1 task " in b("signal", job_id, "KILL", "--task", 1).stderr
    assert "cancelled task 2" in b("cancel", job_id, "--task", 2).stderr
    assert b("cancel", job_id, "--task", 0).stderr.startswith("nothing to cancel")
    gate.open()

    server.wait(job_id)
    spec = server.job(job_id).spec
    assert (spec.priority, spec.max_parallel) == (0, 7)
    states = [row.split()[1] for row in b("tasks", job_id).stdout.splitlines()[1:]]
    assert states == ["SUCCEEDED", "FAILED", "CANCELLED", "SUCCEEDED"]


def test_every_command_that_has_a_reply_takes_json():
    def without_json(group, words=""):
        for word in group.commands:
            command = group.commands[word]
            if hasattr(command, "commands"):
                yield from without_json(command, f"{words}{word} ")
            elif not any("--json" in parameter.opts for parameter in command.params):
                yield words + word

    streams = {"run", "exec", "logs", "pool logs", "service logs", "service exec", "backup"}
    assert set(without_json(app)) == streams | {"web", "serve", "restore", "slurm install"}


def test_json_is_the_reply_of_each_change(b):
    def reply(message, command, *arguments, **how):
        return json_format.Parse(b(command, "--json", *arguments, **how).stdout, message())

    job_id = reply(pb.CreateJobResponse, "submit", "--hold", "false").job.job_id
    assert reply(pb.UpdateJobResponse, "update", job_id, "--priority", 7).job.job_id == job_id
    assert not reply(pb.ReleaseJobResponse, "release", job_id).job.held
    assert reply(pb.WaitJobResponse, "wait", job_id, code=100).job.exit_code == 1
    assert reply(pb.RetryJobResponse, "retry", job_id).job.retry_of == job_id
    held = [b.submit("--hold", "true") for _ in range(2)]
    assert sorted(reply(pb.BatchCancelJobsResponse, "cancel", *held).cancelled_job_ids) == held
    assert b("rm", "--json", *held).stdout == "{}\n{}\n"


def test_a_named_resource_is_set_listed_and_deleted(server, b, gate):
    b("resource", "set", "downloads", 4)
    job_id = b.submit("--resource", "downloads=3", "-c", gate)
    gate.wait_until_reached()

    assert ["downloads", "3", "4"] in [row.split() for row in b("resource", "ls").stdout.splitlines()]
    assert b("resource", "rm", "downloads", code=125).stderr.startswith(f"error: job {job_id} needs downloads")
    gate.open()
    server.wait(job_id)
    b("resource", "rm", "downloads")
    assert "downloads" not in b("resource", "ls", "--json").stdout
