"""Formats the state of jobs and tasks as text."""

import time
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from batchctl import units
from batchctl.cli.display.output import seconds_of
from batchctl.client.calls import has_ended
from batchctl.spec.fields import short_names
from batchctl.v1 import job_pb2, spec_pb2
from batchctl.v1.job_pb2 import Attempt, Job, TaskCounts

# Causes of failure that belong to the whole job. Any other is one task's, and may not be true of the others.
_STOPS_A_JOB = (
    job_pb2.FAILURE_KIND_UNSCHEDULABLE,
    job_pb2.FAILURE_KIND_NEVER_QUEUED,
    job_pb2.FAILURE_KIND_ABORTED,
    job_pb2.FAILURE_KIND_JOB_TIMEOUT,
    job_pb2.FAILURE_KIND_MAX_FAILURES,
    job_pb2.FAILURE_KIND_DEPENDENCY,
    job_pb2.FAILURE_KIND_CRASH_LOOP,
    job_pb2.FAILURE_KIND_POOL_DELETED,
    job_pb2.FAILURE_KIND_DISCONNECTED,
    job_pb2.FAILURE_KIND_SERVICE_DELETED,
)


def enum_name(message: Any, field: str = "state") -> str:
    """The short name of a field's enum value, such as RUNNING. A newer server may send one that has no name here."""
    value = getattr(message, field)
    return short_names(message.DESCRIPTOR.fields_by_name[field].enum_type).get(value, str(value))


def enum_words(message: Message, field: str) -> str:
    """`enum_name`, as a word in a sentence."""
    return enum_name(message, field).lower().replace("_", " ")


def state_label(job: Job, *, is_unneeded: bool = False) -> str:
    """The job's state for a table, where a job that was not needed must not look like one that went wrong."""
    return f"{enum_name(job)} (not needed)" if job.unneeded or is_unneeded else enum_name(job)


def dependency(one: spec_pb2.Dependency) -> str:
    """The dependency as `--after` takes it."""
    task = f".{one.task_index}" if one.HasField("task_index") else ""
    delay = f"+{units.duration(seconds_of(one.delay))}" if one.HasField("delay") else ""
    return f"{one.job_id}{task}:{condition_name(one)}{delay}"


def condition_name(dependency: spec_pb2.Dependency) -> str:
    return enum_name(dependency, "condition").lower() if dependency.condition else "succeeded"


def describe_job(job: Job) -> str:
    """One sentence on what the job waits for, what it is doing, or how it ended."""
    subject, tasks = f"job {job.job_id}", job.tasks
    if has_ended(job):
        return describe_outcome(job) + (f"; retried by job {job.retried_by}" if job.retried_by else "")
    if job.state == job_pb2.JOB_STATE_CANCELLING:
        return f"{subject} was cancelled, and {job.wait_reason.message or 'waits for its processes to end'}"
    if job.failure.kind in _STOPS_A_JOB:
        return f"{subject} is being stopped: {job.failure.message}"
    so_far = f" ({task_counts(tasks)})" if tasks.total > 1 and job.HasField("start_time") else ""
    if job.HasField("wait_reason"):
        return f"{subject} {job.wait_reason.message}{so_far}"
    if job.redacted and not job.HasField("start_time"):
        return f"{subject} waits. Only {job.user} or an administrator sees why"
    if not job.HasField("start_time"):
        return f"{subject} is starting"
    return f"{subject} has been running for {run_time(job)}{so_far}"


def describe_outcome(job: Job) -> str:
    """One sentence on how a finished job ended."""
    if job.unneeded:
        return f"job {job.job_id} was not needed: {job.failure.message}"
    if not job.tasks.total:
        return f"job {job.job_id} had nothing to do: it found no input without an output"
    verb = "was cancelled" if job.state == job_pb2.JOB_STATE_CANCELLED else enum_name(job).lower()
    sentence = f"job {job.job_id} {verb}"
    if job.tasks.total > 1 and job.HasField("start_time"):
        sentence += f" after {run_time(job)} ({task_counts(job.tasks)})"
    elif job.tasks.total > 1 and job.tasks.failed:
        return f"{sentence} ({task_counts(job.tasks)}): {job.failure.message}"
    return f"{sentence}: {reason}" if (reason := failure_reason(job)) else sentence


def failure_reason(job: Job) -> str:
    """Why the job failed. Empty for an array whose tasks failed by themselves, as their causes may differ."""
    return job.failure.message if job.tasks.total <= 1 or job.failure.kind in _STOPS_A_JOB else ""


def next_step(job: Job) -> str:
    """Suggests the next command for a finished job of many tasks. `job` has its spec."""
    job_id, left = job.job_id, job.tasks.total - job.tasks.succeeded
    if not left:
        return f"`batchctl logs {job_id} --all` prints what the tasks wrote."
    if job.retried_by:
        return f"`batchctl status {job.retried_by}` shows how the retry went."
    if job.has_calls:
        return f"`batchctl status {job_id}` shows how its calls ended."
    again = f"`batchctl retry {job_id}` runs {'the gang' if job.spec.gang else units.count(left, 'task')} again."
    return f"`batchctl status {job_id}` shows why, {again}" if job.tasks.failed else again


def task_counts(tasks: TaskCounts) -> str:
    others = {name: getattr(tasks, name) for name in ("failed", "cancelled", "running", "waiting")}
    parts = [f"{tasks.succeeded:,} of {units.count(tasks.total, 'task')} succeeded"]
    return ", ".join(parts + [f"{number:,} {name}" for name, number in others.items() if number])


def shape(resources: spec_pb2.Resources) -> str:
    parts = [
        "a whole node" if resources.whole_node else "",
        units.count(resources.cpus, "CPU"),
        f"{units.size(resources.memory)} of memory" if resources.memory else "",
        units.count(resources.gpus, f"{resources.gpu_type} GPU".lstrip()) if resources.gpus else "",
        f"{units.size(resources.gpu_memory)} of GPU memory" if resources.gpu_memory else "",
        *(f"{amount} of {name}" for name, amount in sorted(resources.named.items())),
    ]
    return ", ".join(filter(None, parts))


def exit_status(attempt: Attempt) -> str:
    if attempt.HasField("signal"):
        return f"signal {attempt.signal}"
    return str(attempt.exit_code) if attempt.HasField("exit_code") else ""


def run_time(run: Job | Attempt | job_pb2.Phase) -> str:
    if not run.HasField("start_time"):
        return ""
    end = seconds_of(run.end_time) if run.HasField("end_time") else time.time()
    return elapsed(end - seconds_of(run.start_time))


def elapsed(seconds: float) -> str:
    """A measured time, in two units at most."""
    if seconds < 59.95:
        return f"{max(seconds, 0):.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d{hours % 24:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def task_input(task: job_pb2.Task) -> str:
    """The task's input, and then its parameters."""
    return " ".join(filter(None, [task.input, *(f"{name}={value}" for name, value in sorted(task.env.items()))]))


def some_jobs(job_ids: Sequence[int]) -> str:
    return f"job {job_ids[0]}" if len(job_ids) == 1 else units.count(len(job_ids), "job")
