"""`batchctl service`, and services in job files."""

import json

import pytest
import yaml

from batchctl.compat import formats
from batchctl.jobfiles import writer
from batchctl.jobfiles.job import GivenFlags
from batchctl.jobfiles.nodes import BadFile

SKYPILOT = """
service:
  readiness_probe:
    path: /v1/$ROUTE
    initial_delay_seconds: 90
    post_data: {model: $MODEL, max_tokens: 1}
    headers: {Authorization: Bearer $KEY}
  replica_policy: {min_replicas: 2, max_replicas: 5}
envs: {ROUTE: chat, MODEL: small}
resources: {ports: 8080}
run: serve --port 8080
"""


def read(text):
    return formats.read(text.encode(), "dir/chat.bot.yaml", GivenFlags())


def test_commands_create_update_and_remove_a_service(server, web_server):
    def service(*arguments, **how):
        return server.cli("service", *arguments, **how)

    made = service("create", "cli-web", "--ready-http", "/", "--wait", "--", *web_server)
    assert "it is ready at 127.0.0.1:" in made.stderr
    failed = service("update", "cli-web", "-c", r"printf 'no \033[2Jmodel\n'; exit 3", code=100)
    assert "exited with code 3" in failed.stderr
    assert "  | no model\n" in failed.stderr
    status = service("status", "cli-web").stdout
    assert "service cli-web is READY" in status
    assert "replica 0 of revision 2: exited with code 3" in status
    assert service("logs", "cli-web").stdout == "listening\n"
    assert service("exec", "cli-web", "--", "sh", "-c", "echo $BATCH_SERVICE; exit 4", code=4).stdout == "cli-web\n"
    assert "cli-web" in [one["name"] for one in json.loads(service("ls", "--json").stdout)["services"]]
    service("rm", "cli-web")
    refused = service("create", "cli-web", "--ready-http", "health", "-c", "true", code=125)
    assert refused.stderr.startswith("error: --ready-http: 'health' is not a path.")


def test_pipeline_file_runs_its_job_against_its_service(server, web_server, fetch, tmp_path):
    documents = [
        {"name": "prepare", "run": f"touch {tmp_path}/gate"},
        {"kind": "service", "name": "db", "command": web_server, "ready_tcp": True, "after": ["prepare"]},
        {"name": "use", "needs": ["db"], "run": fetch("db")},
    ]
    (tmp_path / "pipeline.yaml").write_text(yaml.safe_dump_all(documents))
    assert server.cli("run", "-f", tmp_path / "pipeline.yaml", "--env", "WORD=hi", "--retries", "1").stdout == "hi 0"


def test_followed_log_ends_with_its_replica(new_service, gate):
    service = new_service(f"echo first; {gate}; echo second; exit 1")
    gate.wait_until_reached()
    pieces = service.logs(0, follow=True)
    assert next(pieces) == b"first\n"
    gate.open()
    assert b"".join(pieces) == b"second\n"


def test_skypilots_service_keeps_its_probe_replicas_and_port():
    [job] = read(SKYPILOT)
    service = job.service
    assert (job.spec.name, service.replicas, service.port, service.ready_http) == ("chat-bot", 2, 8080, "/v1/chat")
    assert (service.start_timeout.seconds, service.ready_timeout.seconds) == (90, 15)
    assert json.loads(service.ready_body) == {"model": "$MODEL", "max_tokens": 1}
    assert service.ready_headers == {"Authorization": "Bearer $KEY"}
    assert "ignores max_replicas" in job.warnings[0]
    assert read(writer.write([job]))[0].service == service
    assert not read(SKYPILOT.replace("--port 8080", "--port $BATCH_PORT"))[0].service.port
    [job] = read(SKYPILOT.replace("--port 8080", ""))
    assert (job.service.port, "each replica gets its own in $BATCH_PORT" in job.warnings[-1]) == (0, True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("run: x\nreplicas: 2", "line 2: replicas: is a key of a service. Add `kind: service`"),
        ("kind: Deployment\nrun: x", "Give one of job, service"),
        ("kind: service\nrun: x\nport: 70000", "line 3: port: '70000' is not a whole number from 0 to 65,535"),
        ("kind: service\nrun: x\nready_http: /\nready_tcp: true", "is a probe, and so is ready_http"),
        ("kind: service\nname: db\nrun: x\n---\nrun: y\nafter: [db]", "Write `needs: [db]` instead"),
        ("service: {readiness_probe: /}\nresources: {ports: [1, 2]}\nrun: x", "a service has one port"),
    ],
)
def test_bad_file_is_refused_at_its_line(text, words):
    with pytest.raises(BadFile) as caught:
        read(text)
    assert words in str(caught.value)
