"""The RPCs as JSON on the web port, called with curl."""

import base64
import gzip
import json
import struct
import subprocess
from typing import NamedTuple

import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from google.rpc.error_details_pb2 import BadRequest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from batchctl.v1 import job_service_pb2 as pb
from harness import outside
from harness.conditions import until
from harness.dashboard import Dashboard

JSON, STREAM = "application/json", "application/connect+json"


class Reply(NamedTuple):
    status: int
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def messages(self):
        """Those of a stream, and last its end."""
        found, rest = [], self.body
        while rest:
            flags, size = struct.unpack_from("!BI", rest)
            found.append(json.loads(rest[5 : 5 + size]))
            rest = rest[5 + size :]
            assert flags == (0 if rest else 2)
        return found


def command(server, method, kind, *headers):
    service = method if "." in method else f"batchctl.v1.{method}"
    options = [word for header in (f"content-type: {kind}", *headers) for word in ("-H", header)]
    url = f"{Dashboard(server).url}/{service}"
    return [outside.program("curl"), "-sSN", "--noproxy", "*", "--data-binary", "@-", *options, url]


def call(server, method, request, *headers, kind=JSON):
    body = request if isinstance(request, bytes) else json.dumps(request).encode()
    line = [*command(server, method, kind, *headers), "-w", "%{http_code}"]
    output = subprocess.run(line, input=body, capture_output=True, check=True).stdout
    return Reply(int(output[-3:]), output[:-3])


def framed(*requests):
    return b"".join(struct.pack("!BI", 0, len(text := json.dumps(one).encode())) + text for one in requests)


def stream(server, method, *requests):
    return call(server, method, framed(*requests), kind=STREAM).messages


def test_curl_submits_a_job_waits_for_it_and_reads_its_log(server):
    job = call(server, "JobService/CreateJob", {"spec": {"run": "echo hé"}}).json["job"]
    which = {"job_id": job["jobId"]}
    assert call(server, "JobService/WaitJob", which).json["job"]["state"] == "JOB_STATE_SUCCEEDED"
    *pieces, end = stream(server, "JobService/ReadLog", which)
    assert (b"".join(base64.b64decode(piece.get("data", "")) for piece in pieces), end) == ("hé\n".encode(), {})


def test_curl_sends_a_stream(server):
    parts = {"job": {"spec": {"run": "echo $BATCH_INPUT"}}}, {"inputs": ["a", "b"]}, {"last": True}
    created, end = stream(server, "JobService/CreateLargeJob", *parts)
    assert (server.wait(int(created["job"]["jobId"])).tasks.succeeded, end) == (2, {})
    [end] = stream(server, "JobService/CreateLargeJob", *parts[:2])
    assert end["error"]["code"] == "invalid_argument"


def test_a_connect_client_reads_streams_and_errors(server):
    def buf(method, request):
        url = f"{Dashboard(server).url}/batchctl.v1.JobService/{method}"
        line = [outside.program("buf"), "curl", "--schema", outside.ROOT, "-d", json.dumps(request), url]
        return subprocess.run(line, capture_output=True, text=True, check=False)

    log = buf("ReadLog", {"job_id": server.submit("echo hi"), "follow": True})
    assert (log.returncode, '"aGkK"' in log.stdout) == (0, True)
    assert json.loads(buf("GetJob", {"job_id": 10**9}).stderr)["code"] == "not_found"


def test_protobuf_and_gzip_are_taken_too(server):
    job_id = server.submit("true")
    request = gzip.compress(pb.WaitJobRequest(job_id=job_id).SerializeToString())
    reply = call(server, "JobService/WaitJob", request, "content-encoding: gzip", kind="application/proto")
    assert pb.WaitJobResponse.FromString(reply.body).job.job_id == job_id


def test_every_native_rpc_is_served_and_checks_the_token(server):
    described = ProtoReflectionDescriptorDatabase(server.channel)
    pool, names = DescriptorPool(described), [name for name in described.get_services() if "batchctl" in name]
    for method in (method for name in names for method in pool.FindServiceByName(name).methods):
        is_stream = method.client_streaming or method.server_streaming
        path = f"{method.containing_service.full_name}/{method.name}"
        kind = STREAM if is_stream else JSON
        body = Dashboard(server).get(f"/{path}", "POST", content_type=kind, authorization="Bearer wrong").data
        expected = b'"unimplemented"' if method.client_streaming and method.server_streaming else b'"unauthenticated"'
        assert expected in body, path


def test_roles_and_errors_are_those_of_grpc(server):
    reader = f"authorization: Bearer {server.new_token('connect-reader', 'READ_ONLY')}"
    assert call(server, "JobService/ListJobs", {}, reader).status == 200
    refused = call(server, "JobService/CreateJob", {"spec": {"run": "true"}}, reader)
    assert (refused.status, refused.json["code"]) == (403, "permission_denied")
    invalid = call(server, "JobService/CreateJob", {"spec": {"run": "true", "priority": 100}})
    assert (invalid.status, invalid.json["details"][0]["type"]) == (400, "google.rpc.BadRequest")
    detail = BadRequest.FromString(base64.b64decode(invalid.json["details"][0]["value"] + "=="))
    assert detail.field_violations[0].field == "priority"
    assert stream(server, "JobService/ReadLog", {"job_id": 10**9})[-1]["error"]["code"] == "not_found"


@pytest.mark.parametrize(
    ("method", "body", "kind", "status", "words"),
    [
        ("JobService/GetJob", b'{"job": 1}', JSON, 400, b"no field named"),
        ("JobService/GetJob", b"{\xff", JSON, 400, b"in JSON"),
        ("JobService/GetJob", b"[]", JSON, 400, b"JSON object"),
        pytest.param("JobService/GetJob", b'{"a":' * 50_000, JSON, 400, b"in JSON", id="deep"),
        pytest.param("JobService/GetJob", b" " * 4_000_000, JSON, 429, b"max_request_size", id="large"),
        ("JobService/GetJob", b"{}", "text/plain", 415, b"application/json"),
        ("JobService/Nothing", b"{}", JSON, 404, b"no RPC"),
        ("JobService/ReadLog", b"{}", JSON, 415, b"application/connect+json"),
        ("JobService/ReadLog", b'{"job_id": 1}', STREAM, 200, b"zero byte"),
        ("JobService/ReadLog", b"\0\0\0\0\x09{}", STREAM, 200, b"shorter"),
    ],
)
def test_a_malformed_request_is_told_what_is_wrong(server, method, body, kind, status, words):
    reply = call(server, method, body, kind=kind)
    assert (reply.status, words in reply.body) == (status, True), reply.body


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ("origin: http://other.example", 403),
        ("origin: null", 403),
        ("sec-fetch-site: same-site", 403),
        ("host: rebound.example", 401),
        ("x-forwarded-for: 127.0.0.1", 401),
    ],
)
def test_neither_a_web_page_nor_a_proxy_calls_as_the_servers_user(server, header, status):
    assert call(server, "JobService/ListJobs", {}, header).status == status


def test_a_call_ends_at_its_deadline(server):
    job_id = server.submit("true", hold=True)
    reply = call(server, "JobService/WaitJob", {"job_id": job_id}, "connect-timeout-ms: 20")
    server.cancel(job_id)
    assert (reply.status, reply.json["code"]) == (504, "deadline_exceeded")


def test_a_stream_arrives_as_it_goes_and_ends_when_its_caller_leaves(serve):
    server = serve("--set", "max_streams=1")
    which = {"job_id": server.submit("true", hold=True)}
    line = command(server, "JobService/WatchEvents", STREAM)
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as curl:
        curl.stdin.write(framed(which | {"follow": True}))
        curl.stdin.close()
        assert curl.stdout.read(1) == b"\0"
        assert stream(server, "JobService/WatchEvents", which)[-1]["error"]["code"] == "resource_exhausted"
        curl.kill()
    until(lambda: stream(server, "JobService/WatchEvents", which)[-1] == {})
    assert call(server, "AdminService/StopServer", {}) == (200, b"{}")
    assert server.process.wait() == 0
