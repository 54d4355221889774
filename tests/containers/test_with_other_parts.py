"""Containers together with gangs, artifacts and Google's client."""

import json

import pytest
from google.cloud import batch_v1

from batchctl import Client
from batchctl.v1.spec_pb2 import Resources
from harness import runtimes
from harness.cloud_batch import CloudBatch, job_of, number_of
from harness.registry import PASSWORD, USERNAME

HOSTS = "/etc/cloudbatch-taskgroup-hosts"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with runtimes.server_with(runtimes.apptainer(), tmp_path_factory.mktemp("apptainer"), {}) as server:
        yield server


@pytest.fixture
def batch(server):
    return CloudBatch(server)


def shell(image, line, **fields):
    return {"container": {"image_uri": image, "entrypoint": "/bin/sh", "commands": ["-c", line], **fields}}


def test_the_containers_of_a_gang_find_each_other(server, registry):
    line = """
        wc -l < $BATCH_HOSTS_FILE
        if [ $NODE_RANK = 0 ]; then nc -l -p $MASTER_PORT -e echo from the first; exit; fi
        until nc $MASTER_ADDR $MASTER_PORT </dev/null 2>/dev/null; do sleep 0.05; done
    """
    job_id = server.submit(steps=[{"barrier": {}}, {"run": line}], image=registry.image(), gang=2)
    assert server.outcome(job_id) == "SUCCEEDED", server.log(job_id)
    assert server.log(job_id, task_index=1) == b"2\nfrom the first\n"


def test_a_job_written_for_mpi_on_cloud_batch_runs(batch, server, registry):
    daemon = shell(registry.image(), "sleep 600", options="-td --network host --uts=host") | {"background": True}
    counter = shell(registry.image(), f"wc -l < {HOSTS}", volumes=[f"{HOSTS}:{HOSTS}"])
    runnables = [daemon, {"barrier": {"name": "ready"}}, counter, {"barrier": {"name": "done"}}]
    job = batch.run(job_of(task={"runnables": runnables}, group={"task_count": 2, "require_hosts_file": True}))
    assert job.status.state.name == "SUCCEEDED", job.status
    assert [server.log(number_of(job), task_index=index) for index in (0, 1)] == [b"2\n"] * 2


def test_googles_client_gives_logins_and_buckets_and_no_password_comes_back(batch, server, registry, tmp_path):
    config = f'[volumes]\n"gs://data" = "{tmp_path}"\n[secrets]\nlogin = {json.dumps(PASSWORD)}\n'
    (server.home / "config.toml").write_text(config)
    passwords = {"private-a": PASSWORD, "private-b": "projects/p/secrets/login/versions/1"}
    runnables = [
        shell(registry.image(name), f"echo {name} >> /mnt/data/out", username=USERNAME, password=password)
        for name, password in passwords.items()
    ]
    volume = {"gcs": {"remote_path": "data/run"}, "mount_path": "/mnt/data"}
    created = batch.create(job_of(task={"runnables": runnables, "volumes": [volume]}))
    number = number_of(ended := batch.wait(created))
    assert (tmp_path / "run/out").read_text() == "private-a\nprivate-b\n"

    google = [created, ended, *batch.client.list_jobs(parent=batch.parent), *batch.tasks(ended)]
    ours = [server.job(number), server.events(number), server.attempts(number), server.log(number), server.output]
    assert "hush" not in f"{google}{ours}{server.cli('status', number).stdout}"
    assert ended.task_groups[0].task_spec.runnables[1].container.password == passwords["private-b"]


def test_an_image_that_is_not_there_has_dockers_code_and_its_cause(batch, registry):
    [task] = batch.tasks(batch.run(job_of(task={"runnables": [shell(registry.image("missing"), "true")]})))
    last = task.status.status_events[-1]
    assert (last.task_execution.exit_code, registry.image("missing") in last.description) == (125, True)


def test_a_native_job_with_an_image_is_shown_to_google_as_a_container(batch, server):
    job_id = server.submit("echo hi", image="./none.sif", hold=True)
    job = batch.client.get_job(name=f"projects/batchctl/locations/local/jobs/job-{job_id}")
    [runnable] = job.task_groups[0].task_spec.runnables
    server.cancel(job_id)
    assert runnable.container == batch_v1.Runnable(shell("./none.sif", "echo hi")).container


def test_artifacts_are_collected_from_a_container(server, registry, tmp_path):
    (work := tmp_path / "work").mkdir()
    result = server.cli("submit", "--image", registry.image(), "--artifact", "out", "-c", "echo 1 > out", cwd=work)
    assert "warning" not in result.stderr
    server.wait(int(result.stdout))
    server.cli("download", int(result.stdout), tmp_path)
    assert (tmp_path / "out").read_text() == "1\n"


def test_soft_memory_does_not_limit_a_container(server, registry):
    hungry = 'awk \'BEGIN { s = "x"; for (i = 0; i < 25; i++) s = s s; system("sleep 0.5"); print length(s) }\''
    shape = Resources(memory=8 * 1024**2)
    assert server.output_of(hungry, image=registry.image(), resources=shape, soft_memory=True) == f"{2**25}\n"


def test_a_skypilot_gang_sets_up_in_a_private_image_and_runs_there(server, registry, tmp_path):
    (tmp_path / "task.yaml").write_text(f"""
        num_nodes: 2
        resources: {{image_id: 'docker:{registry.image("private-c")}'}}
        envs: {{SKYPILOT_DOCKER_USERNAME: {USERNAME}, SKYPILOT_DOCKER_PASSWORD: "{PASSWORD}"}}
        setup: echo set up $SKYPILOT_SETUP_NODE_RANK > /state
        run: cat /state; echo "$SKYPILOT_NODE_IPS" | wc -l
    """)
    dry = server.cli("submit", "--dry-run", "-f", "task.yaml", cwd=tmp_path, env={"BATCHCTL_SERVER": server.address})
    job_id = server.cli.submit("-f", "task.yaml", cwd=tmp_path)
    assert server.outcome(job_id) == "SUCCEEDED", server.log(job_id)
    assert server.log(job_id, task_index=1) == b"set up 1\n2\n"
    assert "hush" not in f"{dry.stdout}{dry.stderr}{server.job(job_id)}"


def test_a_container_gets_uploaded_code_and_inputs_and_its_output_is_stored(server, registry, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, text in {"code/head": "code ", "in/a": "input"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    places = {"upload": tmp_path / "code", "each_file": f"{tmp_path}/in/*", "output_dir": tmp_path / "out"}
    with Client(server.address, token=server.new_token("laptop")) as client:
        job = client.submit('cat head "$BATCH_INPUT" > "$BATCH_OUTPUT"', image=registry.image(), **places)
        assert [path.read_text() for path in job.download_outputs(follow=True)] == ["code input"], server.log(job.id)
