"""The promises. Each check yields the ways in which the evidence breaks one."""

import re
from collections import Counter, defaultdict

from batchctl.client.calls import has_ended
from batchctl.v1 import event_pb2 as kinds
from batchctl.v1 import job_pb2
from faults.workloads import PLANNED_EXIT_CODE
from harness.server import cause_of, state_of

_END_EVENTS = {
    job_pb2.TASK_STATE_SUCCEEDED: kinds.TASK_EVENT_TYPE_FINISHED,
    job_pb2.TASK_STATE_FAILED: kinds.TASK_EVENT_TYPE_FAILED,
    job_pb2.TASK_STATE_CANCELLED: kinds.TASK_EVENT_TYPE_CLEANUP,
}
_FINAL = {job_pb2.JOB_STATE_SUCCEEDED, job_pb2.JOB_STATE_FAILED, job_pb2.JOB_STATE_CANCELLED}


def every_acknowledged_job_exists_once(evidence):
    deletable = _deletable(evidence)
    for job_id, name in evidence.observed.names.items():
        if evidence.jobs[job_id].name != name if job_id in evidence.jobs else job_id not in deletable:
            yield f"job {job_id} is gone"
    yield from (f"job {job_id} is back" for job_id in evidence.observed.removed & evidence.jobs.keys())
    for name, count in Counter(job.name for job in evidence.jobs.values() if job.summary and not job.schedule).items():
        if count > 1:
            yield f"{name} was made {count} times"


def every_job_has_ended(evidence):
    yield from (f"job {job.job_id} is {state_of(job)}" for job in evidence.jobs.values() if not has_ended(job))
    yield from (f"{key} goes on" for key, attempt in evidence.attempts.items() if attempt.state not in _END_EVENTS)


def no_attempt_ran_twice(evidence):
    yield from (f"{key} ran {count} times" for key, count in evidence.runs.items() if count > 1)


def every_result_is_true(evidence):
    deleted = _deletable(evidence) - evidence.jobs.keys()
    unrecorded = evidence.runs.keys() - evidence.attempts.keys()
    yield from (f"{key} ran unrecorded" for key in unrecorded if key[0] not in deleted)
    successes = Counter()
    for key, attempt in evidence.attempts.items():
        has_succeeded, cause = attempt.state == job_pb2.TASK_STATE_SUCCEEDED, cause_of(attempt)
        is_in_a_gang, is_retried = (
            attempt.job_id in evidence.observed.gangs,
            (*key[:2], key[2] + 1) in evidence.attempts,
        )
        successes[attempt.job_id] += has_succeeded and not (is_in_a_gang and is_retried)  # A gang starts over whole.
        if has_succeeded and key not in evidence.runs:
            yield f"{key} succeeded, and never ran"
        if key in evidence.runs and not attempt.HasField("start_time") and cause != "LOST":
            yield f"{key} ran, and is said not to have"
        is_planned = attempt.exit_code == PLANNED_EXIT_CODE or (is_in_a_gang and cause == "GANG")
        if cause not in ("UNSPECIFIED", "LOST", "PREEMPTED") and not is_planned:
            yield f"{key} failed by no fault of its own: {attempt.failure.message}"
    for job_id, job in evidence.jobs.items():
        if job.tasks.succeeded != successes[job_id]:
            yield f"job {job_id} counts {job.tasks.succeeded} successes, and has {successes[job_id]}"
        if state_of(job) == "SUCCEEDED" and successes[job_id] != job.tasks.total:
            yield f"job {job_id} succeeded without all of its tasks"


def no_final_state_changed(evidence):
    seen = {(event.job_id, event.job_state) for event in evidence.observed.events if event.job_state in _FINAL}
    named = [(job_id, state_of(job_pb2.Job(state=state))) for job_id, state in seen]
    for job_id, outcome in [*evidence.observed.outcomes.items(), *named]:
        if job_id in evidence.jobs and (state := state_of(evidence.jobs[job_id])) != outcome:
            yield f"job {job_id} was {outcome}, and is {state}"


def no_event_is_missing(evidence):
    seen, deleted = evidence.observed.events, _deletable(evidence) - evidence.jobs.keys()
    if [event.sequence for event in seen] != list(range(1, len(seen) + 1)):
        yield "the sequence has a gap"
    pruned = deleted if evidence.kept_jobs else set()
    if [one for one in seen if one.job_id not in pruned] != [
        one for one in evidence.events if one.job_id not in pruned
    ]:
        yield "the watcher saw other events than are stored"
    if sorted(event.job_id for event in seen if event.final) != sorted([*evidence.jobs, *deleted]):
        yield "not every job has exactly one final event"
    of_jobs, of_attempts = defaultdict(list), defaultdict(list)
    for event in seen:
        if event.HasField("job"):
            of_jobs[event.job_id].append(event.job.type)
        elif event.HasField("task"):
            of_attempts[event.job_id, int(event.task.task_id), event.attempt].append(event.task.type)
    for job_id in evidence.jobs:
        ends = [kinds.JOB_EVENT_TYPE_COMMITTED, kinds.JOB_EVENT_TYPE_CLEANUP]
        history = of_jobs[job_id]
        if history[:1] + history[-1:] != ends or set(history[1:-1]) & set(ends):
            yield f"job {job_id} has the events {history}"
    for key, attempt in evidence.attempts.items():
        expected = [kinds.TASK_EVENT_TYPE_RUNNING] * attempt.HasField("start_time") + [_END_EVENTS.get(attempt.state)]
        repeatable = (kinds.TASK_EVENT_TYPE_START, kinds.TASK_EVENT_TYPE_CHECK_STATUS)
        if [kind for kind in of_attempts[key] if kind not in repeatable] != expected:
            yield f"{key} has the events {of_attempts[key]}"


def no_process_is_left(evidence):
    yield from (f"process {pid} lives" for pid in evidence.processes)


def the_database_is_sound(evidence):
    if evidence.integrity != "ok":
        yield evidence.integrity


def nothing_failed_unexpectedly(evidence):
    yield from evidence.observed.errors
    yield from re.findall(r"Traceback.*\n(?: .*\n)*.*", evidence.output)


def _deletable(evidence):
    """The jobs that `rm` was given, and those that retention was free to take."""
    ended = [event.job_id for event in evidence.observed.events if event.final]
    return evidence.observed.removed.union(ended[: -evidence.kept_jobs] if evidence.kept_jobs else [])


CHECKS = [
    every_acknowledged_job_exists_once,
    every_job_has_ended,
    no_attempt_ran_twice,
    every_result_is_true,
    no_final_state_changed,
    no_event_is_missing,
    no_process_is_left,
    the_database_is_sound,
    nothing_failed_unexpectedly,
]


def violations(evidence):
    """By promise, for those that are broken."""
    return {check.__name__: found for check in CHECKS if (found := list(check(evidence)))}
