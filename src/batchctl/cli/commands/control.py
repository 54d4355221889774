"""The commands that change jobs: `cancel`, `hold`, `release`, `requeue`, `rm`, `update` and `signal`."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, NamedTuple

import click
from google.protobuf.message import Message

from batchctl import units
from batchctl.cli import exit_codes
from batchctl.cli.arguments.job_flags import flag_for
from batchctl.cli.arguments.parsing import Json, JsonLines
from batchctl.cli.arguments.selection import (
    JobId,
    Selection,
    TaskIndex,
    WholePipeline,
    check_task_or_pipeline,
    resolve_id,
    selected_pipelines,
)
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display import formatting
from batchctl.cli.display.output import print_error, print_json, report, say
from batchctl.client.blocking import JobHandle
from batchctl.client.errors import InvalidRequest, NotFound
from batchctl.v1 import job_pb2
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.pipeline_service_pb2 import CancelPipelineRequest

_MOST_CHECKED = 4  # how many of the cancelled jobs are checked for tasks that the engine cannot reach


class _Outcome(NamedTuple):
    reply: Message
    why_unchanged: str = ""


def cancel(
    selection: Selection, task: TaskIndex = None, pipeline: WholePipeline = False, as_json: JsonLines = False
) -> None:
    """Cancel jobs. Tasks get SIGTERM, and SIGKILL after their grace period."""
    check_task_or_pipeline(task, pipeline)
    with CommandClient() as client:
        jobs = selection.resolve(client, user=client.restricted_to_user, unfinished=True)
        if pipeline:
            _cancel_pipelines(client, jobs, as_json)
        elif task is None:
            _cancel_jobs(client, sorted(jobs), as_json)
        else:
            _apply(client, jobs, lambda job: _cancel_task(client, job, task), f"cancelled task {task} of", as_json)
        _warn_if_unreachable(client, sorted(jobs)[:_MOST_CHECKED])


def hold(selection: Selection, as_json: JsonLines = False) -> None:
    """Stop jobs from starting more tasks. Running tasks continue."""
    with CommandClient() as client:
        jobs = selection.resolve(
            client, user=client.restricted_to_user, unfinished=True, where=lambda job: not job.held
        )
        _apply(client, jobs, lambda job: _Outcome(pb.HoldJobResponse(job=job.hold())), "held", as_json)


def release(selection: Selection, as_json: JsonLines = False) -> None:
    """Release held jobs."""
    with CommandClient() as client:
        jobs = selection.resolve(client, user=client.restricted_to_user, unfinished=True, where=lambda job: job.held)
        _apply(client, jobs, _release, "released", as_json)


def requeue(selection: Selection, task: TaskIndex = None, as_json: JsonLines = False) -> None:
    """Stop running tasks and queue them again, under the same id and without spending a retry."""
    verb = "requeued" if task is None else f"requeued task {task} of"
    with CommandClient() as client:
        jobs = selection.resolve(client, user=client.restricted_to_user, unfinished=True)
        _apply(client, jobs, lambda job: _requeue(job, task), verb, as_json)


def rm(selection: Selection, as_json: JsonLines = False) -> None:
    """Delete ended or unstarted jobs, with their logs."""
    with CommandClient() as client:
        # Newest first, so that a job is deleted before its dependency.
        jobs = dict(sorted(selection.resolve(client, user=client.restricted_to_user).items(), reverse=True))
        _apply(client, jobs, _delete, "deleted", as_json)


def update(
    job: JobId,
    priority: Annotated[int | None, flag_for("priority")] = None,
    max_parallel: Annotated[int | None, flag_for("max_parallel")] = None,
    as_json: Json = False,
) -> None:
    """Change a job's priority, or its --max-parallel."""
    if priority is None and max_parallel is None:
        raise click.UsageError("say what to change, with --priority or --max-parallel.")
    with CommandClient() as client:
        updated = client.job(resolve_id(client, job)).update(priority=priority, max_parallel=max_parallel)
    report(pb.UpdateJobResponse(job=updated), as_json, f"updated job {updated.job_id}")


def signal(
    job: JobId,
    name: Annotated[str, Argument("SIGNAL", help="Such as USR1, SIGINT or 15.")],
    task: TaskIndex = None,
    target: Annotated[
        str,
        Option(
            "--target",
            metavar="all|command|execs",
            help="Signal all of a task's processes, only its command, or only the programs of `batchctl exec`.",
        ),
    ] = "all",
    as_json: Json = False,
) -> None:
    """Send a signal to a job's running tasks."""
    with CommandClient() as client:
        job_id = resolve_id(client, job)
        count = client.job(job_id).signal(name, task, target=target)
    message = f"sent {name} to {units.count(count, 'task')} of job {job_id}"
    report(pb.SignalJobResponse(task_count=count), as_json, message)


def _cancel_jobs(client: CommandClient, job_ids: list[int], as_json: bool) -> None:
    cancelled = client.cancel_jobs(job_ids)
    if as_json:
        print_json(pb.BatchCancelJobsResponse(cancelled_job_ids=cancelled), one_line=True)
    if len(job_ids) == 1 and not cancelled:
        say(f"nothing to cancel: {formatting.describe_job(client.job(job_ids[0]).get())}")
    else:
        say(f"cancelled {formatting.some_jobs(cancelled)}")


def _warn_if_unreachable(client: CommandClient, job_ids: list[int]) -> None:
    with suppress(NotFound):
        for job in (client.poll(job_id, 0) for job_id in job_ids):
            if job.wait_reason.kind == job_pb2.WAIT_KIND_ENGINE:
                say(f"warning: job {job.job_id} {job.wait_reason.message}")
                return


def _cancel_pipelines(client: CommandClient, jobs: Mapping[int, bool], as_json: bool) -> None:
    pipeline_ids = sorted((pipeline.pipeline_id for pipeline in selected_pipelines(client, jobs)), reverse=True)
    for pipeline_id in pipeline_ids:
        reply = client.call(lambda stubs: stubs.pipelines.CancelPipeline, CancelPipelineRequest(job_id=pipeline_id))
        if as_json:
            print_json(reply, one_line=True)
        say(f"cancelled {formatting.some_jobs(reply.cancelled_job_ids)} of pipeline {pipeline_id}")
    if not pipeline_ids:
        say("cancelled no pipeline")


def _cancel_task(client: CommandClient, job: JobHandle, index: int) -> _Outcome:
    reply, task = pb.CancelJobResponse(job=job.cancel(index)), client.task(job.id, index)
    if task.state in (job_pb2.TASK_STATE_SUCCEEDED, job_pb2.TASK_STATE_FAILED):
        return _Outcome(
            reply, f"nothing to cancel: task {index} of job {job.id} {formatting.enum_words(task, 'state')}"
        )
    return _Outcome(reply)


def _requeue(job: JobHandle, index: int | None) -> _Outcome:
    reply = pb.RequeueJobResponse(task_count=job.requeue(index))
    subject = f"job {job.id}" if index is None else f"task {index} of job {job.id}"
    return _Outcome(reply, "" if reply.task_count else f"nothing to requeue: {subject} is not running")


def _release(job: JobHandle) -> _Outcome:
    if not (found := job.get()).held:
        return _Outcome(pb.ReleaseJobResponse(job=found), f"nothing to release: job {job.id} is not held")
    return _Outcome(pb.ReleaseJobResponse(job=job.release()))


def _delete(job: JobHandle) -> _Outcome:
    job.delete()
    return _Outcome(pb.DeleteJobResponse())


def _apply(
    client: CommandClient, jobs: Mapping[int, bool], action: Callable[[JobHandle], _Outcome], verb: str, as_json: bool
) -> None:
    """Does the action to each job. If it does not apply to one, that is an error only if the user named its id."""
    changed = []
    skipped = 0
    has_failed = False
    for job_id, is_named in jobs.items():
        try:
            reply, why_unchanged = action(client.job(job_id))
        except (InvalidRequest, NotFound) as error:
            if is_named:
                print_error(error)
                has_failed = True
            else:
                skipped += 1
            continue
        if as_json:
            print_json(reply, one_line=True)
        if why_unchanged:
            say(why_unchanged)
        else:
            changed.append(job_id)
    if changed or skipped or not jobs:
        rest = f", and skipped {skipped:,} to which it does not apply" if skipped else ""
        say(f"{verb} {formatting.some_jobs(changed)}{rest}")
    if has_failed:
        sys.exit(exit_codes.OUR_ERROR)
