"""Google's own client on a test's server, and short ways to call it."""

import uuid
from contextlib import contextmanager

import pytest
from google.api_core import exceptions
from google.cloud import batch_v1
from google.cloud.batch_v1.services.batch_service.transports import BatchServiceGrpcTransport

from harness.conditions import until

ENDED = ("SUCCEEDED", "FAILED", "CANCELLED")


class CloudBatch:
    """It has a project of its own, so tests that share a server do not see each other's jobs."""

    def __init__(self, server):
        self.server = server
        self.project = f"projects/p-{uuid.uuid4()}"
        self.parent = f"{self.project}/locations/us-central1"
        self.reconnect()

    def reconnect(self):
        # Without a channel, the library would look for credentials at outside addresses.
        self.client = batch_v1.BatchServiceClient(transport=BatchServiceGrpcTransport(channel=self.server.channel))

    def create(self, job="true", metadata=(), **fields):
        """`job` may be just a script."""
        job = job if isinstance(job, dict | batch_v1.Job) else job_of(job)
        return self.client.create_job({"parent": self.parent, "job": job, **fields}, metadata=metadata)

    def get(self, job):
        return self.client.get_job(name=job.name)

    def wait(self, job, states=ENDED):
        return until(lambda: (now := self.get(job)).status.state.name in states and now)

    def run(self, job="true", **fields):
        return self.wait(self.create(job, **fields))

    def ids(self, **fields):
        return [last_part(job) for job in self.client.list_jobs({"parent": self.parent, **fields})]

    def tasks(self, job, **fields):
        return list(self.client.list_tasks({"parent": job.task_groups[0].name, **fields}))

    def operation(self, name):
        return self.client.get_operation({"name": name})


def job_of(script="true", task=None, group=None, **fields):
    task_spec = {"runnables": [{"script": {"text": str(script)}}], **(task or {})}
    return {"task_groups": [{"task_spec": task_spec, **(group or {})}], **fields}


def last_part(resource):
    return resource.name.rpartition("/")[2]


def number_of(job):
    """Its id in the other services."""
    return int(job.uid.removeprefix("job-"))


def counts_of(job):
    return dict(job.status.task_groups["group0"].counts)


@contextmanager
def refused(kind, *words):
    """The call inside must raise this exception of Google's, with all of `words` in its message."""
    with pytest.raises(getattr(exceptions, kind)) as caught:
        yield caught
    for word in words:
        assert word in caught.value.message
