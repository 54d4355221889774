"""What Slurm says of a job, an array's element and a step: its state, reason, times and sizes."""

from __future__ import annotations

import grp
import math
import os
import pwd
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from batchctl.compat.slurm import values
from batchctl.v1 import job_pb2
from batchctl.wire_text import from_wire

if TYPE_CHECKING:
    from batchctl.compat.slurm.jobs import Job
    from batchctl.v1.exec_group_service_pb2 import ExecGroup

# Every state that a user may ask for, with its short form. Those from SUSPENDED on never occur here.
STATES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "NODE_FAIL": "NF",
    "OUT_OF_MEMORY": "OOM",
    "SUSPENDED": "S",
    "PREEMPTED": "PR",
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
    "CONFIGURING": "CF",
    "RESIZING": "RS",
    "REQUEUED": "RQ",
    "REQUEUE_HOLD": "RH",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STOPPED": "ST",
}
ACTIVE = ("PENDING", "RUNNING", "COMPLETING")
NOT_ELIGIBLE = ("JobHeldUser", "BeginTime", "Dependency", "DependencyNeverSatisfied")  # reasons
ENDED = (job_pb2.TASK_STATE_SUCCEEDED, job_pb2.TASK_STATE_FAILED, job_pb2.TASK_STATE_CANCELLED)
# By the native names, without their prefixes.
_STATE_OF = {"CREATED": "PENDING", "QUEUED": "PENDING", "ASSIGNED": "RUNNING", "SUCCEEDED": "COMPLETED"}
_STATE_OF_FAILURE = {
    **dict.fromkeys(("TIMEOUT", "JOB_TIMEOUT", "STALLED"), "TIMEOUT"),
    "MEMORY_LIMIT": "OUT_OF_MEMORY",
    "LOST": "NODE_FAIL",
    "DEPENDENCY": "CANCELLED",
}
_REASON_TO_WAIT = {
    **dict.fromkeys(("HELD", "NOT_QUEUED"), "JobHeldUser"),
    **dict.fromkeys(("DEPENDENCY", "SERVICE", "SCHEDULE"), "Dependency"),
    **dict.fromkeys(("START_AFTER", "BACKOFF"), "BeginTime"),
    **dict.fromkeys(("DRAINING", "ENGINE"), "ReqNodeNotAvail"),
    "DEPENDENCY_UNMET": "DependencyNeverSatisfied",
    "MAX_PARALLEL": "JobArrayTaskLimit",
    "QUEUE": "Priority",
    "LIMIT": "QOSResourceLimit",
    "NO_NODE": "PartitionConfig",
    "UNSPECIFIED": "None",
}
_REASON_OF_FAILURE = {
    **dict.fromkeys(("TIMEOUT", "JOB_TIMEOUT", "STALLED"), "TimeLimit"),
    **dict.fromkeys(("SIGNAL", "COULD_NOT_START"), "JobLaunchFailure"),
    "MEMORY_LIMIT": "OutOfMemory",
    "LOST": "NodeDown",
    "DEPENDENCY": "DependencyNeverSatisfied",
    "UNSPECIFIED": "None",
}
_TOP_PRIORITY = 4_294_901_760  # Slurm's first job gets this, and each later one less.


class Owner(NamedTuple):
    uid: int
    gid: int
    group: str


class Entry:
    """One row of Slurm's listings: a job, one element of an array, or all its elements that have not started."""

    def __init__(self, job: Job, element: job_pb2.Task | None = None, folded: Sequence[int] = ()) -> None:
        """`folded` are the indexes of elements that have never started, of which `element` is the first."""
        self.job = job
        self.element = element
        self.folded = folded
        self.name = printable(from_wire(job.native.name or job.native.summary))
        self.user = job.native.user
        self.partition = job.label("partition", values.PARTITION).partition(",")[0]
        self.account = job.label("account", self.user)
        self.qos = job.label("qos", values.QOS)

    @cached_property
    def task(self) -> job_pb2.Task | None:
        return self.element or next(iter(self.job.gang), None)

    @property
    def attempt(self) -> job_pb2.Attempt:
        return self.task.latest_attempt if self.task else job_pb2.Attempt()

    @property
    def index(self) -> str:
        """Empty for a job that is no array."""
        if not self.folded:
            return str(self.element.task_index) if self.element else ""
        indexes, limit = values.show_indexes(self.folded), self.job.spec.max_parallel
        return f"{indexes}%{limit}" if limit else indexes

    @property
    def id(self) -> str:
        if self.folded:
            return f"{self.job.id}_[{self.index}]"
        return f"{self.job.id}_{self.index}" if self.element else str(self.job.id)

    @property
    def raw_id(self) -> int:
        if self.folded or not self.element:
            return self.job.id
        return values.element_id(self.job.id, self.element.task_index, self.job.indexes)

    @property
    def _failure(self) -> str:
        # In a gang, the first task may have been stopped for another's failure, which is then the job's.
        failure = self.attempt.failure if self.element else self.job.native.failure
        return job_pb2.FailureKind.Name(failure.kind).removeprefix("FAILURE_KIND_")

    @cached_property
    def state(self) -> str:
        native = self.job.native
        name = job_pb2.JobState.Name(native.state).removeprefix("JOB_STATE_")
        if self.task and (self.element or name in ("QUEUED", "RUNNING")):
            name = job_pb2.TaskState.Name(self.task.state).removeprefix("TASK_STATE_")
            if not self.element and self.task.state in ENDED:
                name = "RUNNING"  # Other tasks of its gang still run, or the job has only just ended.
        if name == "CANCELLING" or (native.state == job_pb2.JOB_STATE_CANCELLING and name in ("ASSIGNED", "RUNNING")):
            return "COMPLETING"
        if name == "FAILED":
            return _STATE_OF_FAILURE.get(self._failure, name)
        return _STATE_OF.get(name, name)

    @property
    def reason(self) -> str:
        if self.state == "PENDING":
            kind = job_pb2.WaitKind.Name(self.job.native.wait_reason.kind).removeprefix("WAIT_KIND_")
            return _REASON_TO_WAIT.get(kind, "Resources")
        return "None" if self.state in ACTIVE else _REASON_OF_FAILURE.get(self._failure, "NonZeroExitCode")

    @property
    def exit_code(self) -> str:
        if self.state == "OUT_OF_MEMORY":
            return "0:125"
        if self.state != "FAILED" or self.job.native.redacted:
            return "0:0"
        return f"{self.attempt.exit_code or int(not self.attempt.signal)}:{self.attempt.signal}"

    @property
    def derived_exit_code(self) -> str:
        """The highest exit code of its steps."""
        codes = (step.exit_code for step in self.steps() if step.id != "batch")
        return max(codes, key=lambda code: [*map(int, code.split(":"))], default="0:0")

    @property
    def hosts(self) -> list[str]:
        if self.state == "PENDING":
            return []
        tasks = [self.element] if self.element else self.job.gang
        return [task.latest_attempt.node for task in tasks if task.latest_attempt.node]

    @property
    def submit_time(self) -> int:
        return self.job.native.create_time.seconds

    @property
    def eligible_time(self) -> int:
        return 0 if self.reason in NOT_ELIGIBLE else max(self.submit_time, self.job.spec.start_after.seconds)

    @property
    def start_time(self) -> int:
        """0 if it has not started, as with `end_time`."""
        if self.job.native.redacted:
            return self.job.native.start_time.seconds
        return 0 if self.state == "PENDING" else self.attempt.start_time.seconds or self.attempt.assign_time.seconds

    @property
    def end_time(self) -> int:
        if self.state in ACTIVE:
            return 0
        return (self.attempt.end_time.seconds if self.element else 0) or self.job.native.end_time.seconds

    @property
    def elapsed(self) -> int:
        return (self.end_time or int(time.time())) - self.start_time if self.start_time else 0

    @property
    def limit(self) -> int:
        return self.job.spec.timeout.seconds

    @property
    def expected_start(self) -> int:
        return self.start_time or (self.job.spec.start_after.seconds if self.reason == "BeginTime" else 0)

    @property
    def expected_end(self) -> int:
        if self.end_time:
            return self.end_time
        return self.expected_start + self.limit if self.expected_start and self.limit else 0

    @property
    def cpus(self) -> int:
        return math.ceil(self.job.spec.resources.cpus) * self.job.node_count

    @property
    def memory(self) -> int:
        """Mebibytes on each node."""
        return self.job.spec.resources.memory // values.MIB

    @property
    def min_memory(self) -> str:
        per_cpu = self.job.label("mem-per-cpu")
        return values.show_memory(values.mebibytes(per_cpu, "mem-per-cpu") if per_cpu else self.memory)

    @property
    def may_requeue(self) -> bool:
        return self.job.spec.lost_retries > 0 or "SLURM_JOB_NAME" not in self.job.spec.env

    @property
    def gres(self) -> str:
        """The GPUs on each node, in Slurm's notation."""
        shape = self.job.spec.resources
        return ":".join(filter(None, ("gres:gpu", shape.gpu_type, f"{shape.gpus:g}"))) if shape.gpus else ""

    @property
    def licenses(self) -> str:
        return ",".join(f"{name}:{amount}" for name, amount in sorted(self.job.spec.resources.named.items()))

    @property
    def tres(self) -> dict[str, str]:
        nodes = self.job.node_count
        amounts = {
            "cpu": self.cpus,
            "mem": values.show_memory(self.memory * nodes),
            "node": nodes,
            "billing": self.cpus,
            "gres/gpu": f"{self.job.spec.resources.gpus * nodes:g}",
        }
        return {name: str(amount) for name, amount in amounts.items() if amount != "0"}

    @property
    def priority(self) -> int:
        given = self.job.label("nice")
        nice = int(given) if re.fullmatch(r"-?\d{1,9}", given) else 0
        return 0 if self.job.native.held else max(_TOP_PRIORITY - self.job.id - nice, 1)

    @property
    def dependency(self) -> str:
        state = {"Dependency": "unfulfilled", "DependencyNeverSatisfied": "failed"}.get(self.reason)
        if not (state and (given := self.job.label("dependency"))):
            return ""
        waits = []
        for kind, *ids in (part.split(":") for part in re.findall("[^,?]+", given)):
            waits += [f"{kind}:{one}" for one in ids] or [f"afterany:{kind}" if kind[0].isdigit() else kind]
        return ("?" if "?" in given else ",").join(f"{one}({state})" for one in waits)

    def file(self, *, of_errors: bool = False) -> str:
        """The path of its stdout or stderr, with the variables in the native pattern filled in."""
        spec = self.job.spec
        index = self.element.task_index if self.element and not self.folded else values.NO_INDEX
        known = {"BATCH_JOB_ID": self.job.id, "BATCH_TASK_INDEX": index, "BATCH_NODE": [*self.hosts, "%N"][0], "$": "$"}
        name = re.sub(
            r"\$(?:\$|\{(\w+)(?::0(\d+)d)?\})",
            lambda match: str(known.get(match[1] or "$", match[0])).zfill(int(match[2] or 0)),
            (of_errors and spec.stderr_file) or spec.stdout_file,
        )
        return from_wire(os.path.join(spec.workdir, name)) if name else ""

    def steps(self) -> list[Step]:
        """The steps of its latest attempt: the batch script, if it has one, and each that `srun` has started."""
        if not self.hosts:
            return []
        found = [] if self.job.spec.stdin else [self._batch_step()]
        found += map(self._step_of, self.job.steps.get((self.attempt.task_index, self.attempt.attempt), ()))
        return [step for step in found if self.job.wanted.step in ("", step.id)]

    def _batch_step(self) -> Step:
        attempt, state, code = self.attempt, self.state, self.exit_code
        if state in ACTIVE:
            state = "RUNNING"
        elif state != "OUT_OF_MEMORY" and (attempt.signal or state in ("CANCELLED", "TIMEOUT")):
            state, code = "CANCELLED", f"{attempt.exit_code}:{attempt.signal}"
        return Step(
            entry=self,
            id="batch",
            name="batch",
            state=state,
            exit_code=code,
            start_time=self.start_time,
            end_time=self.end_time,
            size=1,
            cpus=self.cpus // self.job.node_count,
            hosts=self.hosts[:1],
        )

    def _step_of(self, group: ExecGroup) -> Step:
        if not (end := group.end_time.seconds or self.end_time):
            state = "RUNNING"
        elif group.signal or not group.HasField("end_time"):
            state = "CANCELLED"
        else:
            state = "FAILED" if group.exit_code else "COMPLETED"
        return Step(
            entry=self,
            id=str(group.number),
            name=from_wire(group.name),
            state=state,
            exit_code=f"{group.exit_code}:{group.signal}",
            start_time=group.start_time.seconds,
            end_time=end,
            size=group.size,
            cpus=int(group.cpus),
            hosts=[self.hosts[n % len(self.hosts)] for n in group.gang_tasks] or self.hosts,
        )

    @cached_property
    def owner(self) -> Owner:
        """A user who is unknown on this machine counts as nobody."""
        with suppress(KeyError):
            user = pwd.getpwnam(self.user)
            return Owner(user.pw_uid, user.pw_gid, grp.getgrgid(user.pw_gid).gr_name)
        return Owner(65534, 65534, "nobody")


class Step(NamedTuple):
    entry: Entry
    id: str  # a number, or `batch`
    name: str
    state: str
    exit_code: str
    start_time: int
    end_time: int
    size: int  # how many ranks
    cpus: int
    hosts: Sequence[str]

    @property
    def elapsed(self) -> int:
        return (self.end_time or int(time.time())) - self.start_time


def printable(text: str) -> str:
    """Another user's text must not reach a terminal as a control sequence, nor a script as a second line."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", text)


def state_named(text: str) -> str | None:
    return next((name for name, short in STATES.items() if text.upper() in (name, short)), None)


def user_names(text: str) -> list[str]:
    """The users in a list such as `ann,1001`, with each uid replaced by its name."""
    names = values.split_list(text)
    for position, name in enumerate(names):
        with suppress(KeyError, ValueError, OverflowError):
            names[position] = pwd.getpwuid(int(name)).pw_name
    return names


def unknown_users(text: str) -> list[str]:
    """The users in the list that this machine does not know. A token's user may have jobs all the same."""
    unknown = []
    for name in user_names(text):
        try:
            pwd.getpwnam(name)
        except KeyError:
            unknown.append(name)
    return unknown


def matching(entries: Iterable[Entry], **wanted: str | None) -> list[Entry]:
    """Filters entries. Each keyword names an attribute or a label, and gives its allowed values, with commas."""
    allowed = {name: set(text.split(",")) for name, text in wanted.items() if text}
    users = user_names(",".join(allowed.pop("user", ())))
    hosts = set(values.hosts(wanted.get("hosts") or "")) if allowed.pop("hosts", None) else None
    return [
        entry
        for entry in entries
        if all((getattr(entry, name, None) or entry.job.label(name)) in some for name, some in allowed.items())
        and (not users or entry.user in users)
        and (hosts is None or not hosts.isdisjoint(entry.hosts))
    ]
