"""A real `batchctl serve`, and short ways to call it."""

import re
from contextlib import contextmanager
from functools import partial

import grpc
import pytest

from batchctl.jobs.v1 import jobs_pb2 as sky
from batchctl.jobs.v1.jobs_pb2_grpc import JobsServiceStub
from batchctl.v1 import admin_service_pb2 as admin
from batchctl.v1 import job_pb2, spec_pb2
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.admin_service_pb2_grpc import AdminServiceStub
from batchctl.v1.job_service_pb2_grpc import JobServiceStub
from batchctl.v1.node_service_pb2 import DrainNodeRequest, ListNodesRequest, NodeState, UndrainNodeRequest
from batchctl.v1.node_service_pb2_grpc import NodeServiceStub
from batchctl.v1.token_service_pb2 import CreateTokenRequest
from batchctl.v1.token_service_pb2_grpc import TokenServiceStub
from harness.conditions import WAIT_TIMEOUT, until

OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


class Server:
    def __init__(self, cli, *options, is_open=True, **how):
        """Unless it `is_open` to its own user in plain text, our calls go through the socket in its home."""
        self._is_open = is_open
        self.cli = cli
        self.home = cli.home
        self._options = options
        self._how = how
        self._output = cli.directory / "serve.log"
        self.start()

    def start(self, *options):
        with open(self._output, "w") as output:
            start = partial(self.cli.start, **self._how) if self._how else self.cli.fork
            self.process = start("serve", "--listen", "127.0.0.1:0", *(options or self._options), stderr=output)
        ready = until(lambda: re.search(r"serves .* on (\S+:\d+)\D", self.output) or self.process.poll() is not None)
        assert self.process.poll() is None, self.output
        self.address = ready[1]
        self.use(self.connect(None if self._is_open else f"unix:{self.home}/server.sock"))

    def use(self, channel):
        self.channel = channel
        self.jobs, self.sky = JobServiceStub(self.channel), JobsServiceStub(self.channel)
        self.admin = AdminServiceStub(self.channel)

    def connect(self, address=None):
        return grpc.insecure_channel(address or self.address, OPTIONS)

    def new_token(self, name, role="READ_WRITE", os_user=None):
        trusted = os_user is None and role != "READ_ONLY"
        request = CreateTokenRequest(name=name, role=f"ROLE_{role}", os_user=os_user, trusted=trusted)
        return TokenServiceStub(self.channel).CreateToken(request).secret

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.channel.close()

    def stop(self, kill=False):
        if self.process.poll() is None:
            self.admin.StopServer(admin.StopServerRequest(kill=kill), timeout=WAIT_TIMEOUT)
            assert self.process.wait(WAIT_TIMEOUT) == 0
            self.channel.close()
            if kill:  # A runner that has yet to leave would make `clean_up` start another server.
                until(lambda: not self.cli.runner_pids)
        assert "Traceback" not in self.output

    @property
    def output(self):
        return self._output.read_text()

    def submit(self, run="", **spec):
        return self.jobs.CreateJob(pb.CreateJobRequest(spec=spec_pb2.JobSpec(run=str(run), **spec))).job.job_id

    def job(self, job_id):
        return self.jobs.GetJob(pb.GetJobRequest(job_id=job_id)).job

    def state(self, job_id):
        return state_of(self.job(job_id))

    def wait(self, job_id):
        return self.jobs.WaitJob(pb.WaitJobRequest(job_id=job_id), timeout=2 * WAIT_TIMEOUT).job

    def outcome(self, job_id):
        return state_of(self.wait(job_id))

    def wait_until_running(self, job_id):
        until(lambda: self.state(job_id) == "RUNNING")

    def cancel(self, job_id, **fields):
        return self.jobs.CancelJob(pb.CancelJobRequest(job_id=job_id, **fields)).job

    def log(self, job_id, **fields):
        return b"".join(piece.data for piece in self.jobs.ReadLog(pb.ReadLogRequest(job_id=job_id, **fields)))

    def output_of(self, run="", **spec):
        """Runs a job that must succeed, and returns what it printed."""
        job = self.wait(self.submit(run, **spec))
        assert state_of(job) == "SUCCEEDED", (job.failure, self.log(job.job_id))
        return self.log(job.job_id).decode()

    def attempts(self, job_id):
        return _all_pages(self.jobs.ListAttempts, pb.ListAttemptsRequest(job_id=job_id, page_size=1000), "attempts")

    def tasks(self, job_id, **fields):
        return _all_pages(self.jobs.ListTasks, pb.ListTasksRequest(job_id=job_id, **fields), "tasks")

    def nodes(self):
        return NodeServiceStub(self.channel).ListNodes(ListNodesRequest()).nodes

    def node_states(self):
        return {node.name: NodeState.Name(node.state).removeprefix("NODE_STATE_") for node in self.nodes()}

    def drain(self, name, **fields):
        return NodeServiceStub(self.channel).DrainNode(DrainNodeRequest(name=name, **fields)).node

    def undrain(self, name):
        return NodeServiceStub(self.channel).UndrainNode(UndrainNodeRequest(name=name)).node

    def why(self, job_id):
        reason = self.job(job_id).wait_reason
        return job_pb2.WaitKind.Name(reason.kind).removeprefix("WAIT_KIND_"), reason.message

    def events(self, job_id=None, **fields):
        return [reply.event for reply in self.jobs.WatchEvents(pb.WatchEventsRequest(job_id=job_id, **fields))]

    def add(self, **fields):
        return self.sky.AddJob(sky.AddJobRequest(**fields)).job_id

    def queue(self, codegen, **fields):
        """Adds and queues a job, as SkyPilot does."""
        job_id = self.add(**fields)
        self.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, codegen=str(codegen)))
        return job_id

    def status(self, job_id):
        status = self.sky.GetJobStatus(sky.GetJobStatusRequest(job_ids=[job_id])).job_statuses[job_id]
        return sky.JobStatus.Name(status).removeprefix("JOB_STATUS_")

    def tail(self, job_id, follow=True, **fields):
        """Returns the text and the exit code of TailLogs."""
        replies = list(self.sky.TailLogs(sky.TailLogsRequest(job_id=job_id, follow=follow, **fields)))
        return "".join(reply.log_line for reply in replies), replies[-1].exit_code


def _all_pages(method, request, field):
    found = []
    while True:
        page = method(request)
        found += getattr(page, field)
        if not page.next_page_token:
            return found
        request.page_token = page.next_page_token


def counts_of(job):
    """Those that are not zero."""
    return {field.name: count for field, count in job.tasks.ListFields()}


def state_of(job):
    return job_pb2.JobState.Name(job.state).removeprefix("JOB_STATE_")


def cause_of(job_or_attempt):
    return job_pb2.FailureKind.Name(job_or_attempt.failure.kind).removeprefix("FAILURE_KIND_")


@contextmanager
def refused(code, *words):
    """The call inside must fail with this status, and with all of `words` in its message."""
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert caught.value.code().name == code, caught.value.details()
    for word in words:
        assert word in caught.value.details()
