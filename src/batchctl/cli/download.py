"""`download`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from batchctl import units
from batchctl.cli import parsing
from batchctl.cli.connecting import CommandClient
from batchctl.cli.output import print_json, print_table, printable, say
from batchctl.cli.selecting import OneId, TaskIndex, one_id
from batchctl.client import artifacts
from batchctl.client.calls import has_ended
from batchctl.client.errors import NotFound
from batchctl.client.transports import iterate
from batchctl.v1 import artifact_service_pb2 as pb
from batchctl.v1.job_pb2 import Job

_WARNINGS_IN_STATUS = 5


def download(
    job: OneId,
    directory: Annotated[Path | None, Argument(metavar="DIR", help="Where to put them. Default: here.")] = None,
    task: TaskIndex = None,
    attempt: Annotated[
        int | None, Option("--attempt", parser=parsing.count, metavar="N", help="Default: the latest that has ended.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that differ.")] = False,
    only_list: Annotated[bool, Option("--list", help="Show sizes and checksums, and save nothing.")] = False,
    as_json: Annotated[bool, Option("--json", help="With --list: print the server's reply as JSON.")] = False,
) -> None:
    """Save a job's artifacts. Those of an array go into DIR/INDEX."""
    if only_list and (directory is not None or overwrite):
        raise typer.BadParameter("--list saves nothing. Leave out DIR and --overwrite.")
    if as_json and not only_list:
        raise typer.BadParameter("--json prints the list of artifacts. Add --list.")
    with CommandClient() as client:
        found = client.job(one_id(client, job)).get()
        client.attach()
        request = pb.ListArtifactsRequest(job_id=found.job_id, task_index=task, attempt=attempt)
        if as_json:
            _print_reply(client, request)
        elif only_list:
            _print_list(client, found, request)
        else:
            _save(client, found, request, directory or Path(), overwrite)


def print_warnings(client: CommandClient, job: Job) -> None:
    """For `status`: the first of them."""
    try:
        page = client.call(lambda stubs: stubs.artifacts.ListArtifacts, pb.ListArtifactsRequest(job_id=job.job_id))
    except NotFound:  # Retention has removed them.
        return
    for warning in page.warnings[:_WARNINGS_IN_STATUS]:
        say(f"warning: artifacts of task {warning.task_index}: {warning.message}")


def _save(client: CommandClient, job: Job, request: pb.ListArtifactsRequest, directory: Path, overwrite: bool) -> None:
    count = 0
    for path in iterate(artifacts.download(client.connection, request, directory, overwrite)):
        print(printable(str(path)))
        count += 1
    if not count:
        raise NotFound(_why_none(job))
    say(f"{units.count(count, 'artifact')} in {directory.absolute()}")
    if not has_ended(job) and not request.HasField("task_index"):
        say(f"job {job.job_id} has not ended, so more may follow")


def _print_reply(client: CommandClient, request: pb.ListArtifactsRequest) -> None:
    reply = pb.ListArtifactsResponse()
    for page in iterate(artifacts.pages(client.connection, request)):
        reply.MergeFrom(page)
    reply.ClearField("next_page_token")
    print_json(reply)


def _print_list(client: CommandClient, job: Job, request: pb.ListArtifactsRequest) -> None:
    rows = [
        (str(one.task_index), str(one.attempt), units.size(one.size), one.sha256, one.path)
        for one in iterate(artifacts.listed(client.connection, request))
    ]
    if rows:
        print_table([("TASK", "ATTEMPT", "SIZE", "SHA256", "PATH"), *rows], fit=False)
    else:
        say(_why_none(job))


def _why_none(job: Job) -> str:
    if not job.spec.artifacts:
        return f"job {job.job_id} declares no artifacts. Name them with --artifact when you submit."
    if not has_ended(job):
        return f"no artifacts yet: they are collected when a task ends. Wait with `batchctl wait {job.job_id}`."
    return f"no artifacts were collected. `batchctl status {job.job_id}` shows the job's patterns and how it ended."
