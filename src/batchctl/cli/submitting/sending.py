"""Sends what the flags and a job file describe."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from batchctl import patterns, units
from batchctl.cli.arguments.job_flags import JobFlags
from batchctl.cli.arguments.selection import one_id
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import say
from batchctl.cli.submitting import unread_input
from batchctl.cli.transfers import note_outputs, showing_uploads
from batchctl.client import calls, pipelines
from batchctl.client.errors import NotFound
from batchctl.client.submitting import service_specs, specs, submission
from batchctl.client.submitting.submission import Submission
from batchctl.client.wire.transports import drive
from batchctl.errors import quoted
from batchctl.v1.job_pb2 import Job
from batchctl.v1.service_service_pb2 import ServiceSpec
from batchctl.v1.spec_pb2 import Dependency

if TYPE_CHECKING:
    from batchctl.jobfiles.job import After


def send(client: CommandClient, flags: JobFlags, *, wait_for_services: bool = False) -> list[Job]:
    """Returns the job, or those of a pipeline in the order of its file. A file may also have only services."""
    is_local = drive(client.connection.is_local())
    if flags.file is None:
        options, after = flags.to_options(), flags.dependencies()
        prepared = submission.prepare(flags.command or None, options, is_local=is_local)
        unread_input.review(flags, [prepared], map(flags.given.get, ("each_line", "each_row")))
        unread_input.fail_reads(flags, [prepared], [flags.given.get("each_line")])
        # After the checks: `last` needs a server, and bad input must not start one.
        prepared.request.spec.after.extend(_dependency(client, *one) for one in after)
        return [_send_job(client, prepared)]
    from batchctl.cli.submitting import drafts, services  # Slow to load.

    documents = drafts.jobs_of(flags, with_services=True)
    pairs = list(zip(documents, drafts.prepare_all(flags, documents, is_local=is_local), strict=True))
    requests = [service_specs.request_for(job.service, prepared) for job, prepared in pairs if job.service]
    jobs, submissions = [job for job in documents if not job.service], [one for job, one in pairs if not job.service]
    if not jobs:
        for document, request in zip(documents, requests, strict=True):
            with drafts.pointing_into(document):
                services.create(client, request, wait=wait_for_services)
            print(request.spec.name)
        return []
    unread_input.fail_reads(flags, submissions, (job.options.get("each_line") for job in jobs))
    for job, prepared in zip(jobs, submissions, strict=True):
        with drafts.pointing_into(job):
            prepared.request.spec.after.extend(
                specs.dependency((_id_of_name(client, one), one.condition))
                if one.is_by_name
                else _dependency(client, *one)
                for one in job.after
            )
    with drafts.pointing_into(*documents):
        if len(documents) == 1:
            submissions[0].request.request_id = submission.request_id_of(flags.given.get("request_id"))
            return [_send_job(client, submissions[0])]
        members = list(map(pipelines.Draft, submissions, (job.follows for job in jobs)))
        return _send_pipeline(client, members, [one.spec for one in requests], flags.given.get("request_id"))


def show_only(flags: JobFlags) -> None:
    """Prints what `send` would submit, for `--dry-run`."""
    from batchctl.cli.submitting import dry_run  # Slow to load.

    dry_run.show(flags)


def _send_job(client: CommandClient, prepared: Submission) -> Job:
    with _sending([prepared]), showing_uploads(client):
        job = drive(calls.create(client.connection, prepared))
    note_outputs(client, job.job_id, prepared)
    return job


def _send_pipeline(
    client: CommandClient, drafts: Sequence[pipelines.Draft], services: Sequence[ServiceSpec], request_id: str | None
) -> list[Job]:
    with _sending([draft.prepared for draft in drafts]), showing_uploads(client):
        reply = drive(pipelines.create(client.connection, drafts, request_id, services))
    for job_id, draft in zip(reply.job_ids, drafts, strict=True):
        note_outputs(client, job_id, draft.prepared)
    # Callers need only the ids, and fetching a member could fail: it may be deleted already.
    return [Job(job_id=job_id, pipeline_id=reply.pipeline.pipeline_id) for job_id in reply.job_ids]


@contextmanager
def _sending(submissions: Sequence[Submission]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say("interrupted while submitting. `batchctl ls` shows whether the job was accepted.")
        raise
    if skipped := sum(prepared.skipped for prepared in submissions):
        is_sweep = any(one.request.spec.grid or one.request.spec.columns for one in submissions)
        say(f"skipped {units.count(skipped, 'task' if is_sweep else 'input')} whose output exists")


def _dependency(client: CommandClient, job: str, condition: str) -> Dependency:
    job, _, task = job.partition(".")
    dependency = specs.dependency((one_id(client, job), condition))
    if task:
        dependency.task_index = int(task)
    return dependency


def _id_of_name(client: CommandClient, after: "After") -> int:
    """A name means the newest job of that name."""
    for job in client.jobs(name=patterns.escape(after.job), limit=1):
        return job.job_id
    raise NotFound(
        f"no job is named {quoted(after.job)}. Submit that one first, or give its id with --after.", field="after"
    )
