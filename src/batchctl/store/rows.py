"""Turns `core`'s records into rows, and back. A column has the name of its field."""

import json
from functools import lru_cache
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from batchctl.core.model.records import Attempt, AttemptId, Failure, Job, JobKind, Slot, StopReason
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.serialization import from_json, to_json
from batchctl.spec.indexes import IndexSet
from batchctl.spec.spec import JobSpec, Policy, Submission, command_summary
from batchctl.store.prepared import Row, Values

LARGEST_INTEGER = 2**63 - 1
_JOB_WIDTH = len(Job.__struct_fields__)
_JOB_STATES = {state.value: state for state in JobState}
_JOB_KINDS = {kind.value: kind for kind in JobKind}
# The fields that go into their columns as they are.
_PLAIN_IN_JOB = [name for name in Job.__struct_fields__ if name not in ("state", "kind", "policy", "failure")]
_PLAIN_IN_ATTEMPT = [name for name in Attempt.__struct_fields__ if name not in ("id", "state", "failure", "slot")]
_plain_in_job = attrgetter(*_PLAIN_IN_JOB)
_plain_in_attempt = attrgetter(*_PLAIN_IN_ATTEMPT)
_PLACE = ("slot", "node", "gpus", "worker")
JOB_COLUMNS = ("state", "kind", "policy", "failure", *_PLAIN_IN_JOB)
ATTEMPT_COLUMNS = ("job_id", "task_index", "number", "state", "failure", *_PLACE, *_PLAIN_IN_ATTEMPT)


@lru_cache(maxsize=1024)
def _shared_json(value: Policy | Failure | None) -> str | None:
    """For values that many rows have in common."""
    return None if value is None else to_json(value)


@lru_cache(maxsize=1024)
def _policy_from(text: str) -> Policy:
    return from_json(text, Policy)


@lru_cache(maxsize=1024)
def failure_from(text: str | None) -> Failure | None:
    return None if text is None else from_json(text, Failure)


def job_row(job: Job) -> Row:
    """The values of JOB_COLUMNS."""
    failure = job.failure and _shared_json(job.failure)
    return str(job.state), str(job.kind), _shared_json(job.policy), failure, *_plain_in_job(job)


def job_from(row: Any) -> Job:
    """The row starts with the columns of `jobs`, which are in the order of the fields."""
    job_id, user, state, policy, *rest, kind, owner, replicas = row[:_JOB_WIDTH]
    job = Job(job_id, user, _JOB_STATES[state], _policy_from(policy), *rest, _JOB_KINDS[kind], owner, replicas)  # type: ignore[call-arg]
    return replace(job, failure=failure_from(row.failure)) if job.failure else job


def spec_values(spec: JobSpec) -> Values:
    pipeline_id = spec.policy.membership.pipeline_id if spec.policy.membership else None
    return {"pipeline_id": pipeline_id, "name": spec.name, "summary": command_summary(spec), "spec": to_json(spec)}


def submission_values(job_id: int, submission: Submission, inheritance_hash: str | None) -> Values:
    return {
        "job_id": job_id,
        "request_id": submission.request_id,
        "requested_by": submission.requested_by,
        "inheritance_hash": inheritance_hash,
        "annotations": to_json(submission.annotations) if submission.annotations else None,
        "subset": to_json(submission.subset.ranges) if submission.subset else None,
        **spec_values(submission.spec),
    }


def subset_from(text: str | None) -> IndexSet | None:
    return IndexSet(json.loads(text)) if text else None


def attempt_row(attempt: Attempt) -> Row:
    """The values of ATTEMPT_COLUMNS."""
    slot = attempt.slot
    failure = attempt.failure and _shared_json(attempt.failure)
    place = (slot.number, slot.node, ",".join(slot.gpus), slot.worker) if slot else (None,) * 4
    return *attempt.id, str(attempt.state), failure, *place, *_plain_in_attempt(attempt)


def attempt_from(row: Any) -> Attempt:
    values = row._asdict()
    attempt_id = AttemptId(values.pop("job_id"), values.pop("task_index"), values.pop("number"))
    node, gpus, worker = values.pop("node"), values.pop("gpus"), values.pop("worker")
    values.update(
        state=TaskState(row.state),
        failure=failure_from(row.failure),
        is_retried=bool(row.is_retried),
        is_prefetched=bool(row.is_prefetched),
        stop_reason=row.stop_reason and StopReason(row.stop_reason),
        slot=None if node is None else Slot(row.slot, node, tuple(gpus.split(",")) if gpus else (), worker),
    )
    return Attempt(attempt_id, **values)
