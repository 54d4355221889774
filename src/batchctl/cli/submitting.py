"""`submit` and `run`."""

import uuid

import typer

from batchctl.cli import exit_codes
from batchctl.cli.job_options import JobOptions, with_job_options
from batchctl.cli.output import connect, say
from batchctl.cli.waiting import print_log
from batchctl.cli.words import outcome_of
from batchctl.client import inheritance, jobs
from batchctl.client.connection import Connection
from batchctl.v1 import job_pb2
from batchctl.v1 import job_service_pb2 as pb


@with_job_options
def submit(options: JobOptions) -> None:
    """Queue a job, and print its id."""
    with connect() as connection:
        print(_create(connection, options))


@with_job_options
def run(options: JobOptions) -> None:
    """Queue a job, show its output, and exit with its code."""
    with connect() as connection:
        job_id = _create(connection, options)
        try:
            print_log(connection, pb.ReadLogRequest(job_id=job_id, follow=True))
            job = jobs.wait(connection, job_id)
        except KeyboardInterrupt:
            say(f"job {job_id} goes on. `batchctl logs -f {job_id}` follows it, `batchctl cancel {job_id}` ends it.")
            raise typer.Exit(exit_codes.INTERRUPTED) from None
    if job.state != job_pb2.JOB_STATE_SUCCEEDED:
        say(outcome_of(job))
    raise typer.Exit(exit_codes.of_task(job))


def _create(connection: Connection, options: JobOptions) -> int:
    is_local = not connection.address
    request = pb.CreateJobRequest(
        spec=options.to_spec(is_local),
        request_id=str(uuid.uuid4()),
        inheritance=inheritance.of_this_process() if is_local else None,
    )
    job_id: int = connection.call(lambda stubs: stubs.jobs.CreateJob, request).job.job_id
    return job_id
