"""Reads native jobs, and splits them into Slurm's entries: a job, an array's element, or its waiting elements.

A job's spec and tasks are fetched only when a column needs them, so the default `squeue` makes one call for a queue.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from google.protobuf.timestamp_pb2 import Timestamp

from batchctl.client.errors import NotFound
from batchctl.client.wire.connection import DEFAULT_TIMEOUT, Connection, Reply, Request, Unary
from batchctl.client.wire.endpoint import Endpoint
from batchctl.client.wire.transports import BlockingTransport, run_blocking
from batchctl.compat.slurm import values
from batchctl.compat.slurm.entries import ACTIVE, ENDED, Entry
from batchctl.compat.slurm.values import JobId
from batchctl.spec.indexes import IndexSet
from batchctl.v1 import job_pb2, spec_pb2
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.admin_service_pb2 import GetServerRequest
from batchctl.wire_text import from_wire, to_wire

if TYPE_CHECKING:
    from batchctl.v1.exec_group_service_pb2 import ExecGroup
    from batchctl.v1.node_service_pb2 import Node

    _TaskState: TypeAlias = job_pb2.TaskState.ValueType

MIN_JOB_AGE = 300  # how long squeue and scontrol list a job that has ended
MAX_ARRAY_SIZE = 1001  # Slurm's. Larger arrays work too, and clients only split theirs by it.
_PAGE = 1000
_LISTENING = "0A"  # a state in /proc/net/tcp
_LARGEST_ID = 2**63 - 1
_UNFINISHED = (
    job_pb2.JOB_STATE_CREATED,
    job_pb2.JOB_STATE_QUEUED,
    job_pb2.JOB_STATE_RUNNING,
    job_pb2.JOB_STATE_CANCELLING,
)
_CANCELLED = (job_pb2.JOB_STATE_CANCELLING, job_pb2.JOB_STATE_CANCELLED)
_ON_A_NODE = (job_pb2.TASK_STATE_ASSIGNED, job_pb2.TASK_STATE_RUNNING)


class Server:
    """The commands' blocking connection to the server."""

    def __init__(self) -> None:
        # A job on another node must not start a second server there, for the home that it has inherited.
        here = os.uname().nodename
        is_on_another_node = os.environ.get("SLURM_SUBMIT_HOST", here) != here
        self.connection = Connection(Endpoint.locate(), BlockingTransport(), DEFAULT_TIMEOUT, not is_on_another_node)

    def call(self, method: Unary[Request, Reply], request: Request) -> Reply:
        return run_blocking(self.connection.call(method, request))

    def call_once(self, method: Unary[Request, Reply], request: Request) -> Reply:
        """Makes a call that must not be repeated. It starts no server, so some other call has to come first."""
        return run_blocking(self.connection.call_once(method, request, DEFAULT_TIMEOUT))

    def listed(self, method: Unary[Any, Any], request: Any, field: str) -> Iterator[Any]:
        """The items in `field` of every page of a listing."""
        request.page_size = _PAGE
        while True:
            page = self.call(method, request)
            yield from getattr(page, field)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    @cached_property
    def user(self) -> str:
        return self.call(lambda stubs: stubs.admin.GetServer, GetServerRequest()).user

    def runs_jobs_as_us(self) -> bool:
        """Whether the kernel shows that the server is on this machine and ours. A tunnel or a proxy does not count."""
        if run_blocking(self.connection.is_local()):
            return True
        if not (endpoint := self.connection.endpoint).may_run_jobs_as_us:
            return False
        pid = self.call(lambda stubs: stubs.admin.GetServer, GetServerRequest()).pid
        port = int(str(endpoint.address).rpartition(":")[2])
        return _is_our_server(pid, port, endpoint.home.server_lock.name)

    def nodes(self) -> Sequence[Node]:
        from batchctl.v1.node_service_pb2 import ListNodesRequest

        nodes = self.call(lambda stubs: stubs.nodes.ListNodes, ListNodesRequest()).nodes
        return [node for node in nodes if node.total.cpus]  # Ray's head may offer none.

    def find(self, wanted: JobId) -> Job | None:
        for one in filter(None, (wanted, wanted.as_element())):
            with suppress(NotFound):
                request = pb.GetJobRequest(job_id=min(one.number, _LARGEST_ID))
                job = Job(self, self.call(lambda stubs: stubs.jobs.GetJob, request).job, one)
                return job if job.is_array or not one.indexes else None
        return None

    def jobs(self, ended_since: float | None = None, users: Sequence[str] = (), names: Sequence[str] = ()) -> list[Job]:
        """The unfinished jobs and those that ended since that time, oldest first.

        `users` and `names` narrow the request where the server can do so. The caller must still filter by them.
        """
        filters = [pb.JobFilter(states=_UNFINISHED)]
        if ended_since is not None:  # Second, so that a job which ends in between is found.
            filters.append(pb.JobFilter(ended_since=Timestamp(seconds=max(int(ended_since), 0))))
        found: dict[int, job_pb2.Job] = {}
        for wanted in filters:
            wanted.user = to_wire(users[0]) if len(users) == 1 else ""
            wanted.name = names[0] if len(names) == 1 and re.fullmatch(r"[\w.-]{1,200}", names[0], re.ASCII) else ""
            listed = self.listed(lambda stubs: stubs.jobs.ListJobs, pb.ListJobsRequest(filter=wanted), "jobs")
            found |= {job.job_id: job for job in listed}
        return [Job(self, found[job_id], JobId(job_id)) for job_id in sorted(found)]


def _is_our_server(pid: int, port: int, lock_name: str) -> bool:
    """Whether that process is ours, has the lock of a home open, and is alone in listening on the port."""
    with suppress(OSError):
        files = set()
        for entry in os.scandir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                files.add(os.path.basename(os.readlink(entry.path)))
        listeners = set()
        for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
            with open(table) as lines:
                rows = (row for row in map(str.split, lines) if row[3] == _LISTENING)
                listeners |= {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{port:04X}")}
        return os.stat(f"/proc/{pid}").st_uid == os.geteuid() and bool(listeners) and files >= {lock_name, *listeners}
    return False


class Job:
    """A native job. It fetches its spec, tasks and steps on first use."""

    def __init__(self, server: Server, native: job_pb2.Job, wanted: JobId) -> None:
        """`wanted` is the id as the user gave it, which may name only some elements, or one step."""
        self.server = server
        self.native = native
        self.wanted = wanted
        self.id = native.job_id

    def label(self, name: str, default: str = "") -> str:
        return from_wire(self.native.labels.get(values.LABEL + name) or default)

    @cached_property
    def spec(self) -> spec_pb2.JobSpec:
        if not self.native.HasField("spec"):
            with suppress(NotFound):  # It has just been deleted.
                return self.server.call(lambda stubs: stubs.jobs.GetJob, pb.GetJobRequest(job_id=self.id)).job.spec
        return self.native.spec

    @cached_property
    def is_array(self) -> bool:
        """Another user's array counts as one job, since its tasks are hidden."""
        if self.label("array") or self.label("nodes") or self.native.redacted:
            return bool(self.label("array"))
        return self.native.tasks.total > 1 and not self.spec.gang

    @property
    def node_count(self) -> int:
        return 1 if self.is_array or self.native.redacted else self.native.tasks.total or 1

    @cached_property
    def indexes(self) -> IndexSet:
        if self.native.HasField("retry_of"):
            return IndexSet.parse(values.show_ranges(task.task_index for task in self._tasks(())))
        first = self.spec.first_task_index
        return IndexSet.parse(self.spec.task_indexes or f"{first}-{first + max(self.native.tasks.total, 1) - 1}")

    @cached_property
    def gang(self) -> list[job_pb2.Task]:
        """The tasks of a job that is no array."""
        is_waiting = self.native.state == job_pb2.JOB_STATE_QUEUED and self.native.HasField("wait_reason")
        return [] if self.native.redacted or is_waiting else self._tasks(())

    @cached_property
    def steps(self) -> dict[tuple[int, int], list[ExecGroup]]:
        """By task and attempt."""
        from batchctl.v1.exec_group_service_pb2 import ListExecGroupsRequest

        found: dict[tuple[int, int], list[ExecGroup]] = {}
        request = ListExecGroupsRequest(job_id=self.id)
        for group in self.server.listed(lambda stubs: stubs.exec_groups.ListExecGroups, request, "groups"):
            found.setdefault((group.task_index, group.attempt), []).append(group)
        return found

    def entries(self, *, with_ended: bool = True, unfolds: bool = False) -> list[Entry]:
        """With `unfolds`, each element of an array that has not started is an entry too."""
        only = self.wanted.indexes
        if not self.is_array:
            found = [Entry(self)]
        elif only and len(only) == 1:
            found = [Entry(self, task) for task in self._tasks((), only.start)]
        else:
            started, unstarted = self._elements(with_ended)
            found = [Entry(self, task) for task in started if not only or task.task_index in only]
            for state, indexes in unstarted.items():
                if wanted := [index for index in indexes if not only or index in only]:
                    found += self._unstarted_entries(state, wanted, unfolds)
        return [entry for entry in found if with_ended or entry.state in ACTIVE]

    def _elements(self, with_ended: bool) -> tuple[list[job_pb2.Task], dict[_TaskState, list[int]]]:
        """The tasks that have been on a node, and the indexes of the others by their state."""
        counts = self.native.tasks
        started, unstarted = [], {}
        if counts.waiting > counts.total / 2 and not counts.retried:  # Avoids listing a million tasks that only wait.
            tasks = self._tasks((*_ON_A_NODE, *ENDED))
            listed = {task.task_index for task in tasks}
            unstarted[job_pb2.TASK_STATE_PENDING] = [n for n in self.indexes.all_from(0) if n not in listed]
        else:
            tasks = self._tasks(() if with_ended else (job_pb2.TASK_STATE_PENDING, *_ON_A_NODE))
        for task in tasks:
            if task.latest_attempt.attempt or task.latest_attempt.node:
                started.append(task)
            else:
                unstarted.setdefault(task.state, []).append(task.task_index)
        return started, unstarted

    def _unstarted_entries(self, state: _TaskState, indexes: list[int], unfolds: bool) -> list[Entry]:
        """Slurm keeps elements in one row if they wait, or if they were cancelled with their whole array."""
        has_ended_alone = state in ENDED and (len(indexes) == 1 or self.native.state not in _CANCELLED)
        if unfolds or (has_ended_alone and len(indexes) <= MAX_ARRAY_SIZE):
            return [Entry(self, job_pb2.Task(task_index=index, state=state)) for index in indexes]
        return [Entry(self, job_pb2.Task(task_index=indexes[0], state=state), indexes)]

    def _tasks(self, states: Sequence[_TaskState], index: int | None = None) -> list[job_pb2.Task]:
        request = pb.ListTasksRequest(job_id=self.id, states=states, task_index=index)
        try:
            return list(self.server.listed(lambda stubs: stubs.jobs.ListTasks, request, "tasks"))
        except NotFound:
            return []
