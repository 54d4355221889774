"""The commands that show jobs: `status`, `why`, `ls` and `tasks`."""

from contextlib import suppress
from typing import Annotated

from batchctl.cli.arguments import parsing
from batchctl.cli.arguments.parsing import Json
from batchctl.cli.arguments.selection import (
    All,
    JobId,
    Labels,
    Name,
    States,
    TaskIndex,
    WholePipeline,
    check_task_or_pipeline,
    job_filter,
    resolve_id,
)
from batchctl.cli.arguments.signatures import Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display import details, formatting, tables
from batchctl.cli.display.failures import print_failures, print_retried
from batchctl.cli.display.output import print_json, printable, say
from batchctl.client import values
from batchctl.client.calls import has_ended
from batchctl.client.errors import BatchctlError, NotFound
from batchctl.v1 import job_pb2
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.artifact_service_pb2 import ListArtifactsRequest
from batchctl.v1.pipeline_service_pb2 import GetPipelineResponse

_MOST_WARNINGS = 5
_DEFAULT_LIMIT = 100


def status(job: JobId, task: TaskIndex = None, pipeline: WholePipeline = False, as_json: Json = False) -> None:
    """Show a job's details and failures, or those of a task or pipeline."""
    check_task_or_pipeline(task, pipeline)
    with CommandClient() as client:
        job_id = resolve_id(client, job)
        if pipeline:
            _show_pipeline(client, job_id, as_json)
        elif task is None:
            _show_job(client, client.job(job_id).get(), as_json)
        else:
            _show_task(client, job_id, task, as_json)


def why(job: JobId, as_json: Json = False) -> None:
    """Explain what a job is waiting for, or how it ended."""
    with CommandClient() as client:
        found = client.job(resolve_id(client, job)).get()
    if as_json:
        print_json(pb.GetJobResponse(job=found))
    else:
        print(printable(formatting.describe_job(found)))


def _show_job(client: CommandClient, job: job_pb2.Job, as_json: bool) -> None:
    if as_json:
        print_json(pb.GetJobResponse(job=job))
        return
    details.print_job(job)
    if job.redacted:
        return
    if job.HasField("start_time") and job.HasField("spec"):
        _print_overrequests(client, job)
    if job.tasks.failed:
        print_failures(client, job)
    elif job.tasks.retried and not has_ended(job):
        print_retried(client, job)
    if job.spec.artifacts:
        _print_artifact_warnings(client, job)
    if job.pipeline_id:
        print()
        _show_pipeline(client, job.pipeline_id, as_json=False)


def _show_pipeline(client: CommandClient, job_id: int, as_json: bool) -> None:
    pipeline = client.pipeline(job_id).get()
    if as_json:
        print_json(GetPipelineResponse(pipeline=pipeline))
    else:
        print(tables.describe_pipeline(pipeline))
        tables.print_pipeline(pipeline)


def _show_task(client: CommandClient, job_id: int, index: int, as_json: bool) -> None:
    attempts = list(client.job(job_id).attempts(index))
    if as_json:
        print_json(pb.ListAttemptsResponse(attempts=attempts))
        return
    task = client.task(job_id, index)
    if attempts:
        details.print_task(job_id, task, attempts)
    else:
        details.print_unstarted_task(client.job(job_id).get(), task)


def _print_overrequests(client: CommandClient, job: job_pb2.Job) -> None:
    with suppress(BatchctlError):  # The job may be another user's, or the server an older one.
        if found := client.job(job.job_id).usage().overrequests:
            print("", *(f"job {job.job_id} {printable(one)}" for one in found), sep="\n")


def _print_artifact_warnings(client: CommandClient, job: job_pb2.Job) -> None:
    try:
        page = client.call(lambda stubs: stubs.artifacts.ListArtifacts, ListArtifactsRequest(job_id=job.job_id))
    except NotFound:  # Retention has removed them.
        return
    for warning in page.warnings[:_MOST_WARNINGS]:
        say(f"warning: artifacts of task {warning.task_index}: {warning.message}")


def ls(
    every: All = False,
    name: Name = None,
    labels: Labels = None,
    states: States = None,
    user: Annotated[str | None, Option("--user", metavar="NAME", help="Jobs that this user submitted.")] = None,
    limit: Annotated[
        int | None,
        Option(
            "--limit",
            parser=parsing.limit,
            metavar="N",
            help=f"At most this many. Default: {_DEFAULT_LIMIT}, unless --all.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """List jobs, newest first."""
    wanted = job_filter(name, labels, states)
    wanted.user = values.text(user or "")
    listing = pb.ListJobsResponse()
    with CommandClient() as client:
        for page in client.job_pages(wanted, limit or (None if every else _DEFAULT_LIMIT)):
            listing.jobs.extend(page.jobs)
            listing.next_page_token = page.next_page_token
    if as_json:
        print_json(listing)
    elif listing.jobs:
        tables.print_jobs(listing.jobs)
    else:
        say("no job matches." if wanted.ByteSize() else "no jobs yet. Try: batchctl run -- echo hello")
    if listing.next_page_token:
        remedy = "Raise --limit for more" if limit else "Add --all for the rest"
        say(f"these are the newest {len(listing.jobs)}. {remedy}.")


def tasks(
    job: JobId,
    states: Annotated[
        list[str] | None,
        Option("--state", metavar="STATE", help="Tasks in this state. `waiting` is pending or assigned."),
    ] = None,
    as_json: Json = False,
) -> None:
    """List the tasks of a job, by index."""
    wanted = parsing.states(job_pb2.TaskState.DESCRIPTOR, states)
    with CommandClient() as client:
        found = client.job(resolve_id(client, job)).tasks(state=wanted)
        if as_json:
            print_json(pb.ListTasksResponse(tasks=found))
        elif not tables.print_tasks(found):
            say("no task matches.")
