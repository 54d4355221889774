"""`submit`, `run` and `retry`."""

import sys
from contextlib import suppress

import typer

from batchctl import units
from batchctl.cli import exit_codes, parsing, words
from batchctl.cli.connecting import CommandClient
from batchctl.cli.job_options import (
    Cpus,
    Gpus,
    JobFlags,
    JobTimeout,
    Memory,
    Resources,
    Timeout,
    in_bytes,
    with_job_flags,
)
from batchctl.cli.logs import print_log, wait_for_start
from batchctl.cli.output import say
from batchctl.cli.selecting import OneId, one_id
from batchctl.cli.waiting import wait_and_report
from batchctl.client import calls, specs, submission
from batchctl.client.errors import BatchctlError, NothingToDo
from batchctl.client.transports import drive
from batchctl.v1 import job_pb2
from batchctl.v1 import job_service_pb2 as pb

_LAST_LOOK_PATIENCE = 1.0


@with_job_flags
def submit(flags: JobFlags) -> None:
    """Queue a job, and print its id."""
    with CommandClient() as client:
        print(_create(client, flags).job_id)


@with_job_flags
def run(flags: JobFlags) -> None:
    """Queue a job, and follow it to its end.

    Of one task it shows the output, and exits with its code. Of many it shows the progress, and exits as
    `wait` does. Ctrl-C leaves the job running.
    """
    with CommandClient() as client:
        job = _create(client, flags)
        try:
            client.attach()
            code = _follow_only_task(client, job) if job.tasks.total == 1 else _follow_tasks(client, job)
        except KeyboardInterrupt:
            if sys.stderr.isatty():
                say("")  # The terminal has echoed ^C.
            say(_left_behind(job))
            code = exit_codes.INTERRUPTED
    raise typer.Exit(code)


def retry(
    job: OneId,
    cpus: Cpus = None,
    gpus: Gpus = None,
    memory: Memory = None,
    resources: Resources = None,
    timeout: Timeout = None,
    job_timeout: JobTimeout = None,
) -> None:
    """Make a new job of the tasks that did not succeed.

    It prints the new id. An option replaces that part of the old job, and 0 drops it.
    """
    named = parsing.amounts("--resource", resources) or None
    with CommandClient() as client:
        new = client.job(one_id(client, job)).retry(
            cpus=cpus, gpus=gpus, memory=in_bytes(memory), resources=named, timeout=timeout, job_timeout=job_timeout
        )
    print(new.id)


def _create(client: CommandClient, flags: JobFlags) -> job_pb2.Job:
    options, dependencies = flags.to_options(), flags.dependencies()
    try:
        prepared = submission.prepare(flags.command or None, options, is_local=client.connection.endpoint.is_local)
    except NothingToDo as outcome:
        say(str(outcome))
        raise typer.Exit from None
    # Only now, as `last` needs a server, and bad input is to start none.
    prepared.request.spec.after.extend(specs.dependency((one_id(client, job), how)) for job, how in dependencies)
    try:
        job = drive(calls.create(client.connection, prepared))
    except KeyboardInterrupt:
        say("interrupted while submitting. `batchctl ls` shows whether the job was accepted.")
        raise typer.Exit(exit_codes.INTERRUPTED) from None
    if prepared.skipped:
        say(f"skipped {units.count(prepared.skipped, 'input')} whose output exists")
    return job


def _follow_only_task(client: CommandClient, job: job_pb2.Job) -> int:
    wait_for_start(client, job)
    print_log(client, pb.ReadLogRequest(job_id=job.job_id, attempt=0, follow=True, through_retries=True))
    job = client.job(job.job_id).wait()
    if job.state != job_pb2.JOB_STATE_SUCCEEDED:
        say(words.outcome_of(job))
    return exit_codes.of_only_task(job)


def _follow_tasks(client: CommandClient, job: job_pb2.Job) -> int:
    say(f"job {job.job_id} has {units.count(job.tasks.total, 'task')}")
    return wait_and_report(client, [job.job_id])


def _left_behind(job: job_pb2.Job) -> str:
    job_id, so_far = job.job_id, ""
    client = CommandClient(timeout=_LAST_LOOK_PATIENCE, start_server=False)
    with client, suppress(BatchctlError, KeyboardInterrupt):
        job = client.job(job_id).get()
        so_far = f" ({words.counts(job.tasks)})" if job.tasks.total > 1 else ""
    if calls.has_ended(job) or job.state == job_pb2.JOB_STATE_CANCELLING:
        return words.situation_of(job)
    follow = f"wait {job_id}" if job.tasks.total > 1 else f"logs -f {job_id}"
    return f"job {job_id} goes on{so_far}. `batchctl {follow}` follows it, `batchctl cancel {job_id}` ends it."
