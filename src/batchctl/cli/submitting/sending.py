"""Submits the job, the pipeline or the services that the flags and a job file describe."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click

from batchctl import patterns, units
from batchctl.cli.arguments.job_flags import JobFlags
from batchctl.cli.arguments.selection import resolve_id
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import say
from batchctl.cli.submitting import script_warnings, stdin
from batchctl.cli.transfers import remember_output_directory, showing_uploads
from batchctl.client import calls, pipelines
from batchctl.client.errors import NotFound
from batchctl.client.requests import service_specs, specs, submission
from batchctl.client.requests.submission import PreparedJob
from batchctl.client.wire.transports import run_blocking
from batchctl.errors import quoted
from batchctl.v1.job_service_pb2 import CreateJobResponse
from batchctl.v1.pipeline_service_pb2 import CreatePipelineResponse
from batchctl.v1.service_service_pb2 import CreateServiceResponse
from batchctl.v1.spec_pb2 import Dependency

Reply = CreateJobResponse | CreatePipelineResponse | CreateServiceResponse


def send(client: CommandClient, flags: JobFlags, *, wait_for_services: bool = False) -> Iterator[Reply]:
    """Yields one reply for a job or a pipeline. For a file that has only services, it yields one for each."""
    if flags.file is None:
        yield _send_job(client, _job_from_flags(client, flags))
    else:
        yield from _send_file(client, flags, wait_for_services=wait_for_services)


def _job_from_flags(client: CommandClient, flags: JobFlags) -> PreparedJob:
    prepared = submission.prepare(flags.command or None, flags.to_options(), is_local=client.is_local)
    files_read = [flags.given.get(name) for name in stdin.LIST_OPTIONS]
    script_warnings.warn([prepared])
    stdin.check([prepared], files_read)
    stdin.fail_reads([prepared], files_read)
    # This comes after the checks, as `--after last` needs a server and bad input must not start one.
    for job, condition in flags.dependencies():
        prepared.spec.after.append(_dependency(client, job, condition))
    return prepared


def show_dry_run(flags: JobFlags, as_json: bool = False) -> None:
    """Prints what `send` would submit, for `--dry-run`."""
    from batchctl.cli.submitting import dry_run  # Slow to load.

    if as_json:
        raise click.UsageError("--dry-run prints a job file, and no reply of a server. Leave out --json.")
    dry_run.show(flags)


def _send_file(client: CommandClient, flags: JobFlags, *, wait_for_services: bool) -> Iterator[Reply]:
    from batchctl.cli.submitting import files, services  # Slow to load.

    documents = files.read_jobs(flags)
    submissions = files.prepare_all(flags, documents, is_local=client.is_local)
    jobs = [document for document in documents if not document.service]
    if not jobs:
        for document, prepared in zip(documents, submissions, strict=True):
            assert document.service
            with files.locating_errors(document):
                request = service_specs.request_for(document.service, prepared)
                reply = services.create(client, request, wait=wait_for_services)
            yield reply
        return
    members = files.pipeline_members(documents, submissions)
    request_id = flags.given.get("request_id")
    stdin.fail_reads(members.jobs, [flags.file, *files.list_files(jobs)])
    for job, prepared in zip(jobs, members.jobs, strict=True):
        with files.locating_errors(job):
            for after in job.after:
                target = str(_id_of_name(client, after.job)) if after.is_by_name else after.job
                prepared.spec.after.append(_dependency(client, target, after.condition))
    with files.locating_errors(*documents):
        if len(documents) == 1:
            members.jobs[0].request.request_id = submission.request_id_or_new(request_id)
            sent: Reply = _send_job(client, members.jobs[0])
        else:
            sent = _send_pipeline(client, members, request_id)
    yield sent


def _send_job(client: CommandClient, prepared: PreparedJob) -> CreateJobResponse:
    with _sending([prepared]), showing_uploads(client):
        reply = run_blocking(calls.create(client.connection, prepared))
    remember_output_directory(client, reply.job.job_id, prepared)
    return reply


def _send_pipeline(client: CommandClient, members: pipelines.Members, request_id: str | None) -> CreatePipelineResponse:
    with _sending(members.jobs), showing_uploads(client):
        reply = run_blocking(pipelines.create(client.connection, members, request_id))
    for job_id, prepared in zip(reply.job_ids, members.jobs, strict=True):
        remember_output_directory(client, job_id, prepared)
    return reply


@contextmanager
def _sending(submissions: Sequence[PreparedJob]) -> Iterator[None]:
    """Says what Ctrl-C leaves unknown, and at the end what `--skip-existing` has left out."""
    try:
        yield
    except KeyboardInterrupt:
        say("interrupted while submitting. `batchctl ls` shows whether the job was accepted.")
        raise
    if skipped := sum(prepared.skipped for prepared in submissions):
        is_sweep = any(one.spec.grid or one.spec.columns for one in submissions)
        say(f"skipped {units.count(skipped, 'task' if is_sweep else 'input')} whose output exists")


def _dependency(client: CommandClient, job: str, condition: str) -> Dependency:
    job, _, task = job.partition(".")
    dependency = specs.dependency((resolve_id(client, job), condition))
    if task:
        dependency.task_index = int(task)
    return dependency


def _id_of_name(client: CommandClient, name: str) -> int:
    """A name means the newest job of that name."""
    for job in client.jobs(name=patterns.escape(name), limit=1):
        return job.job_id
    problem = f"no job is named {quoted(name)}. Submit that one first, or give its id with --after."
    raise NotFound(problem, field="after")
