"""Follows jobs and pipelines to their end, for `run`, `wait` and `logs -f`."""

import itertools
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from batchctl import units
from batchctl.cli import exit_codes
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display import formatting, tables
from batchctl.cli.display.output import local_time, print_json, say
from batchctl.cli.progress import Progress
from batchctl.cli.transfers import downloading_outputs
from batchctl.client.calls import has_ended
from batchctl.client.errors import BatchctlError, NotFound
from batchctl.client.pipelines import unfinished_jobs
from batchctl.errors import quoted
from batchctl.v1 import job_pb2
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.job_pb2 import Job
from batchctl.v1.pipeline_service_pb2 import GetPipelineResponse, Pipeline

_OTHERS_PER_POLL = 16
_TIMEOUT_AFTER_INTERRUPT = 1.0


def follow(client: CommandClient, job: Job, can_detach: Callable[[], bool] = lambda: True) -> int:
    """Follows a new job to its end, or its whole pipeline, and returns the exit code of `run`.

    After Ctrl-C, `can_detach` says whether the job goes on without this command.
    """
    try:
        client.connect_to_watch()
        if job.pipeline_id:
            return _follow_pipeline(client, job.pipeline_id)
        with downloading_outputs(client, job.job_id):
            return _follow_job(client, job)
    except KeyboardInterrupt:
        if sys.stderr.isatty():
            say("")  # The terminal has echoed ^C.
        if can_detach():
            say(_detached_message(job))
        else:
            say(f"job {job.job_id} fails, as its input is cut short.")
        raise


def _follow_job(client: CommandClient, job: Job) -> int:
    if job.awaits_inputs:  # The number of its tasks decides how it is followed.
        wait_for_start(client, job)
        job = client.poll(job.job_id, 0)
    if job.tasks.total == 1:
        _follow_first_task(client, job)
        return wait_for_only_task(client, job.job_id)
    if not job.tasks.total:
        say(formatting.describe_outcome(job))
        return exit_codes.for_job(job)
    size = f"job {job.job_id} has {units.count(job.tasks.total, 'task')}"
    if client.job(job.job_id).get().spec.gang:
        say(f"{size}. This is the output of the first")
        _follow_first_task(client, job)
    else:
        say(size)
    return wait_and_report(client, [job.job_id])


def _follow_first_task(client: CommandClient, job: Job) -> None:
    wait_for_start(client, job)
    print_log(client, pb.ReadLogRequest(job_id=job.job_id, attempt=0, follow=True, through_retries=True))


def wait_for_only_task(client: CommandClient, job_id: int) -> int:
    """Waits for the job, says how it ended unless it succeeded, and returns the exit code of `run`."""
    job = client.job(job_id).wait()
    if job.state != job_pb2.JOB_STATE_SUCCEEDED:
        say(formatting.describe_outcome(job))
    return exit_codes.for_only_task(job)


def _follow_pipeline(client: CommandClient, pipeline_id: int) -> int:
    """Follows one job after another, so that the output of concurrent jobs is not mixed."""
    members = client.pipeline(pipeline_id).get().members
    say(f"pipeline {pipeline_id} has {units.count(len(members), 'job')}")
    for member in members:
        with suppress(NotFound):  # It was deleted, and the others go on.
            job = client.poll(member.job.job_id, 0)
            if has_ended(job) and not job.HasField("start_time"):
                continue
            name = f" {quoted(job.name)}" if job.name else ""
            say(f"==> job {job.job_id}{name} <==")
            with downloading_outputs(client, job.job_id):
                _follow_job(client, job)
    return wait_for_pipelines(client, [client.pipeline(pipeline_id).get()])


def _detached_message(job: Job) -> str:
    """What to tell a user who has pressed Ctrl-C: how far the job is, and how to follow or cancel it."""
    if job.pipeline_id:
        whole = f"--pipeline {job.pipeline_id}"
        advice = f"`batchctl wait {whole}` follows it, `batchctl cancel {whole}` ends it."
        return f"pipeline {job.pipeline_id} goes on. {advice}"
    job_id = job.job_id
    so_far = ""
    client = CommandClient(timeout=_TIMEOUT_AFTER_INTERRUPT, start_server=False)
    with client, suppress(BatchctlError, KeyboardInterrupt):
        job = client.job(job_id).get()
        so_far = f" ({formatting.task_counts(job.tasks)})" if job.tasks.total > 1 else ""
    if has_ended(job) or job.state == job_pb2.JOB_STATE_CANCELLING:
        return formatting.describe_job(job)
    command = f"wait {job_id}" if job.tasks.total > 1 else f"logs -f {job_id}"
    return f"job {job_id} goes on{so_far}. `batchctl {command}` follows it, `batchctl cancel {job_id}` ends it."


def wait_and_report(
    client: CommandClient, job_ids: Iterable[int], until: float | None = None, as_json: bool = False
) -> int:
    """Waits for the jobs with a progress bar, says how they ended, and returns the exit code of `wait`."""
    # Fetch all first, so that a mistyped id fails at once and not after hours of waiting for the others.
    jobs = {job_id: client.poll(job_id, 0, until) for job_id in job_ids}
    _watch(client, jobs, until)
    for job in jobs.values():
        if as_json:
            print_json(pb.WaitJobResponse(job=job), one_line=True)
        if job.warning:
            say(f"warning: job {job.job_id}: {job.warning}")
        if job.state != job_pb2.JOB_STATE_SUCCEEDED or job.tasks.total > 1:
            say(formatting.describe_job(job))
        if len(jobs) == 1 and job.tasks.total > 1 and has_ended(job):
            with suppress(NotFound):  # It has just been deleted.
                say(formatting.next_step(client.job(job.job_id).get()))
    return exit_codes.worst({exit_codes.for_job(job) for job in jobs.values()})


def wait_for_pipelines(
    client: CommandClient, pipelines: Sequence[Pipeline], until: float | None = None, as_json: bool = False
) -> int:
    """`wait_and_report` for pipelines. They are read again after each wait, as a retry may have added jobs."""
    while jobs := {job.job_id: job for pipeline in pipelines for job in unfinished_jobs(pipeline)}:
        if until is not None and time.monotonic() >= until:
            break
        with suppress(NotFound):  # One was deleted, and the others go on.
            _watch(client, jobs, until)
        pipelines = [client.pipeline(pipeline.pipeline_id).get() for pipeline in pipelines]
    for pipeline in pipelines:
        if as_json:
            print_json(GetPipelineResponse(pipeline=pipeline), one_line=True)
        say(tables.describe_pipeline(pipeline))
        if exit_codes.for_state(pipeline.state) in (exit_codes.FAILED, exit_codes.CANCELLED):
            whole = f"--pipeline {pipeline.pipeline_id}"
            say(f"`batchctl status {whole}` shows why, `batchctl retry {whole}` runs the rest again.")
    return exit_codes.worst({exit_codes.for_state(pipeline.state) for pipeline in pipelines})


def wait_for_start(client: CommandClient, job: Job) -> None:
    """Returns when the job no longer waits. It prints why the job waits, if that takes over a second."""
    with Progress() as progress:
        while job.HasField("wait_reason") and not job.HasField("start_time") and not has_ended(job):
            progress.show([job])
            job = client.poll(job.job_id, progress.poll_interval)


def _watch(client: CommandClient, jobs: dict[int, Job], until: float | None) -> None:
    """Updates `jobs` and shows their progress, until all have ended or the time is up.

    It waits on the first unfinished job, and between those waits it refreshes a few of the others in turn.
    """
    unfinished = deque(job_id for job_id, job in jobs.items() if not has_ended(job))
    in_turn = itertools.cycle(list(unfinished))
    next_poll_at = 0.0
    with Progress() as progress:
        while unfinished and (until is None or time.monotonic() < until):
            first = unfinished[0]
            if not has_ended(jobs[first]):
                jobs[first] = client.poll(first, progress.poll_interval, until)
            if has_ended(jobs[first]):
                unfinished.popleft()
            if time.monotonic() >= next_poll_at:
                others = (job_id for job_id in itertools.islice(in_turn, len(jobs)) if not has_ended(jobs[job_id]))
                for job_id in set(itertools.islice(others, _OTHERS_PER_POLL)) - {first}:
                    jobs[job_id] = client.poll(job_id, 0, until)
                # The others' wait reasons may be stale, and are often only their place in the queue.
                for job in jobs.values():
                    if job.job_id != first:
                        job.ClearField("wait_reason")
                progress.show(jobs.values())
                next_poll_at = time.monotonic() + progress.poll_interval / 2
    for job_id in unfinished:
        jobs[job_id] = client.poll(job_id, 0, until)


def print_log(client: CommandClient, request: pb.ReadLogRequest) -> None:
    pieces = _noting_retries(client, request)
    output = _with_timestamps(pieces) if request.timestamps else (piece.data for piece in pieces)
    for data in output:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def _noting_retries(client: CommandClient, request: pb.ReadLogRequest) -> Iterator[pb.ReadLogResponse]:
    """Yields the pieces of the log, and says on stderr where a new attempt begins."""
    current = None
    for piece in client.read_log(request):
        if current is not None and piece.attempt != current:
            say(f"attempt {current} {_attempt_outcome(client, request, current)}. Attempt {piece.attempt} follows.")
        current = piece.attempt
        yield piece


def _attempt_outcome(client: CommandClient, request: pb.ReadLogRequest, number: int) -> str:
    # Attempts are listed by task, so without an index the first of that number is the first task's.
    attempts = client.job(request.job_id).attempts(request.task_index if request.HasField("task_index") else None)
    cause = next((attempt.failure.message for attempt in attempts if attempt.attempt == number), "")
    return f"failed: {cause.rstrip('.')}" if cause else "has ended"


def _with_timestamps(pieces: Iterable[pb.ReadLogResponse]) -> Iterator[bytes]:
    at_line_start = True
    for piece in pieces:
        if data := piece.data:
            stamp = f"{local_time(piece.time, 'milliseconds')} ".encode()
            yield (stamp if at_line_start else b"") + data[:-1].replace(b"\n", b"\n" + stamp) + data[-1:]
            at_line_start = data.endswith(b"\n")
