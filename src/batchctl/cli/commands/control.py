"""`cancel`, `hold`, `release`, `requeue`, `rm`, `update` and `signal`."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated

import click

from batchctl import units
from batchctl.cli import exit_codes
from batchctl.cli.arguments.job_flags import flag_for
from batchctl.cli.arguments.selection import (
    OneId,
    Selection,
    TaskIndex,
    WholePipeline,
    check_task_or_pipeline,
    one_id,
    pipelines_of,
)
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display import formatting
from batchctl.cli.display.output import print_error, say
from batchctl.client.blocking import JobHandle
from batchctl.client.errors import InvalidRequest, NotFound
from batchctl.v1 import job_pb2

_MOST_LOOKED_AT = 4  # of the jobs that were cancelled, for one whose tasks are out of reach


def cancel(selection: Selection, task: TaskIndex = None, pipeline: WholePipeline = False) -> None:
    """Cancel jobs. Tasks get SIGTERM, and SIGKILL after their grace period."""
    check_task_or_pipeline(task, pipeline)
    with CommandClient() as client:
        jobs = selection.resolve(client, user=client.confined_to, unfinished=True)
        if pipeline:
            _cancel_pipelines(client, jobs)
        elif task is None:
            _cancel_jobs(client, sorted(jobs))
        else:
            _apply(client, jobs, lambda job: _cancel_task(client, job, task), f"cancelled task {task} of")
        _warn_if_unreachable(client, sorted(jobs)[:_MOST_LOOKED_AT])


def hold(selection: Selection) -> None:
    """Stop jobs from starting more tasks. Running tasks continue."""
    with CommandClient() as client:
        jobs = selection.resolve(client, user=client.confined_to, unfinished=True, where=lambda job: not job.held)
        _apply(client, jobs, JobHandle.hold, "held")


def release(selection: Selection) -> None:
    """Release held jobs."""
    with CommandClient() as client:
        jobs = selection.resolve(client, user=client.confined_to, unfinished=True, where=lambda job: job.held)
        _apply(client, jobs, _release, "released")


def requeue(selection: Selection, task: TaskIndex = None) -> None:
    """Stop running tasks and queue them again, under the same id and without spending a retry."""
    with CommandClient() as client:
        jobs = selection.resolve(client, user=client.confined_to, unfinished=True)
        _apply(
            client, jobs, lambda job: _requeue(job, task), "requeued" if task is None else f"requeued task {task} of"
        )


def rm(selection: Selection) -> None:
    """Delete ended or unstarted jobs, with their logs."""
    with CommandClient() as client:
        # Newest first, so that a job is deleted before its dependency.
        jobs = dict(sorted(selection.resolve(client, user=client.confined_to).items(), reverse=True))
        _apply(client, jobs, JobHandle.delete, "deleted")


def update(
    job: OneId,
    priority: Annotated[int | None, flag_for("priority")] = None,
    max_parallel: Annotated[int | None, flag_for("max_parallel")] = None,
) -> None:
    """Change a job's priority, or its --max-parallel."""
    if priority is None and max_parallel is None:
        raise click.UsageError("say what to change, with --priority or --max-parallel.")
    with CommandClient() as client:
        updated = client.job(one_id(client, job)).update(priority=priority, max_parallel=max_parallel)
    say(f"updated job {updated.job_id}")


def signal(
    job: OneId,
    name: Annotated[str, Argument("SIGNAL", help="Such as USR1, SIGINT or 15.")],
    task: TaskIndex = None,
    target: Annotated[
        str, Option("--target", metavar="all|command|execs", help="Which of a task's processes. Default: all.")
    ] = "all",
) -> None:
    """Send a signal to a job's running tasks."""
    with CommandClient() as client:
        handle = client.job(one_id(client, job))
        say(f"sent {name} to {units.count(handle.signal(name, task, target=target), 'task')} of job {handle.id}")


def _cancel_jobs(client: CommandClient, job_ids: list[int]) -> None:
    cancelled = client.cancel_jobs(job_ids)
    if len(job_ids) == 1 and not cancelled:
        say(f"nothing to cancel: {formatting.situation_of(client.job(job_ids[0]).get())}")
    else:
        say(f"cancelled {formatting.some_jobs(cancelled)}")


def _warn_if_unreachable(client: CommandClient, job_ids: list[int]) -> None:
    with suppress(NotFound):
        for job in (client.poll(job_id, 0) for job_id in job_ids):
            if job.wait_reason.kind == job_pb2.WAIT_KIND_ENGINE:
                say(f"warning: job {job.job_id} {job.wait_reason.message}")
                return


def _cancel_pipelines(client: CommandClient, jobs: Mapping[int, bool]) -> None:
    pipeline_ids = sorted((pipeline.pipeline_id for pipeline in pipelines_of(client, jobs)), reverse=True)
    for pipeline_id in pipeline_ids:
        say(f"cancelled {formatting.some_jobs(client.pipeline(pipeline_id).cancel())} of pipeline {pipeline_id}")
    if not pipeline_ids:
        say("cancelled no pipeline")


def _cancel_task(client: CommandClient, job: JobHandle, index: int) -> bool:
    job.cancel(index)
    state = client.task(job.id, index).state
    if had_ended := state in (job_pb2.TASK_STATE_SUCCEEDED, job_pb2.TASK_STATE_FAILED):
        say(f"nothing to cancel: task {index} of job {job.id} {formatting.task_state(state).lower()}")
    return not had_ended


def _requeue(job: JobHandle, index: int | None) -> bool:
    if not (count := job.requeue(index)):
        say(f"nothing to requeue: {'' if index is None else f'task {index} of '}job {job.id} is not running")
    return bool(count)


def _release(job: JobHandle) -> bool:
    if not job.get().held:
        say(f"nothing to release: job {job.id} is not held")
        return False
    job.release()
    return True


def _apply(client: CommandClient, jobs: Mapping[int, bool], action: Callable[[JobHandle], object], verb: str) -> None:
    """A job to which the action does not apply is an error if it was named by id, and is skipped otherwise.

    The action returns False where it has changed nothing, and said so.
    """
    changed, skipped, has_failed = [], 0, False
    for job_id, is_named in jobs.items():
        try:
            if action(client.job(job_id)) is not False:
                changed.append(job_id)
        except (InvalidRequest, NotFound) as error:
            if is_named:
                print_error(error)
                has_failed = True
            else:
                skipped += 1
    if changed or skipped or not jobs:
        rest = f", and passed over {skipped:,} to which it does not apply" if skipped else ""
        say(f"{verb} {formatting.some_jobs(changed)}{rest}")
    if has_failed:
        sys.exit(exit_codes.OUR_ERROR)
