"""The command `download`, for a job's artifacts or its outputs."""

from itertools import chain
from pathlib import Path
from typing import Annotated

import click

from batchctl import units
from batchctl.cli.arguments.parsing import count_option
from batchctl.cli.arguments.selection import JobId, TaskIndex, resolve_id
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import print_json, print_table, printable, say
from batchctl.cli.transfers import TransferProgress
from batchctl.client import artifacts, outputs
from batchctl.client.calls import has_ended
from batchctl.client.errors import NotFound
from batchctl.client.wire.transports import iterate_blocking, run_blocking
from batchctl.v1 import artifact_service_pb2 as pb
from batchctl.v1.blob_service_pb2 import WatchOutputsResponse
from batchctl.v1.job_pb2 import Job
from batchctl.wire_text import from_wire

_DIRECTORY_HELP = "Where to save them. Default: the current directory, or for outputs the job's --output-dir."


def download(
    job: JobId,
    directory: Annotated[
        Path | None,
        Argument("DIR", parser=click.Path(path_type=Path), help=_DIRECTORY_HELP),
    ] = None,
    of_outputs: Annotated[
        bool, Option("--outputs", help="Save the outputs of a job that was submitted with --upload instead.")
    ] = False,
    task: TaskIndex = None,
    attempt: Annotated[
        int | None, count_option("--attempt", "Only this attempt. Default: the latest that has ended.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that differ.")] = False,
    only_list: Annotated[bool, Option("--list", help="Show sizes and checksums, and save nothing.")] = False,
    as_json: Annotated[bool, Option("--json", help="With --list: print the server's reply as JSON.")] = False,
) -> None:
    """Save a job's artifacts, or its outputs. The artifacts of an array go into DIR/INDEX."""
    if of_outputs and (task is not None or attempt is not None):
        raise click.UsageError("--outputs is for all tasks that have succeeded. Leave out --task and --attempt.")
    if only_list and (directory is not None or overwrite):
        raise click.UsageError("--list saves nothing. Leave out DIR and --overwrite.")
    if as_json and not only_list:
        raise click.UsageError("--json prints the list of files. Add --list.")
    with CommandClient() as client:
        found = client.job(resolve_id(client, job)).get()
        client.connect_to_watch()
        request = pb.ListArtifactsRequest(job_id=found.job_id, task_index=task, attempt=attempt)
        if of_outputs and only_list:
            _print_outputs(client, found, as_json)
        elif of_outputs:
            _save_outputs(client, found, directory, overwrite)
        elif as_json:
            _print_reply(client, request)
        elif only_list:
            _print_list(client, found, request)
        else:
            _save(client, found, request, directory or Path(), overwrite)


def _save(client: CommandClient, job: Job, request: pb.ListArtifactsRequest, directory: Path, overwrite: bool) -> None:
    saved = 0
    for path in iterate_blocking(artifacts.download(client.connection, request, directory, overwrite)):
        print(printable(str(path)))
        saved += 1
    if not saved:
        raise NotFound(_why_none(job))
    say(f"{units.count(saved, 'artifact')} in {directory.absolute()}")
    if not has_ended(job) and not request.HasField("task_index"):
        say(f"job {job.job_id} has not ended, so more may follow")


def _save_outputs(client: CommandClient, job: Job, given: Path | None, overwrite: bool) -> None:
    directory = run_blocking(outputs.directory_for(client.connection, job, given))
    if not job.spec.store_outputs and directory.absolute() == Path(from_wire(job.spec.output_dir)):
        say(f"job {job.job_id} writes its outputs straight into {directory}, so there is nothing to fetch")
        return
    known = 0
    with TransferProgress("downloading") as progress:
        saved = outputs.download(
            client.connection, job, directory, follow=False, overwrite=overwrite, on_progress=progress
        )
        for path, is_new in iterate_blocking(saved):
            if is_new:
                progress.clear()
                print(printable(str(path)))
            else:
                known += 1
    others = f", which had {known:,} already" if known else ""
    say(f"downloaded {progress.summary} into {directory.absolute()}{others}")
    if not has_ended(job):
        say(f"job {job.job_id} has not ended, so more may follow")


def _print_outputs(client: CommandClient, job: Job, as_json: bool) -> None:
    if not job.spec.store_outputs:
        directory = run_blocking(outputs.directory_for(client.connection, job, None))
        say(f"job {job.job_id} writes its outputs straight into {directory}, so the server has none")
    found = chain.from_iterable(iterate_blocking(outputs.pages(client.connection, job.job_id, follow=False)))
    if as_json:
        print_json(WatchOutputsResponse(outputs=found))
    else:
        rows = [(str(one.task_index), units.size(one.size), one.sha256 or "-", one.path) for one in found]
        print_table([("TASK", "SIZE", "SHA256", "PATH"), *rows], fit=False)


def _print_reply(client: CommandClient, request: pb.ListArtifactsRequest) -> None:
    reply = pb.ListArtifactsResponse()
    for page in iterate_blocking(artifacts.pages(client.connection, request)):
        reply.MergeFrom(page)
    reply.ClearField("next_page_token")
    print_json(reply)


def _print_list(client: CommandClient, job: Job, request: pb.ListArtifactsRequest) -> None:
    rows = [
        (str(one.task_index), str(one.attempt), units.size(one.size), one.sha256, one.path)
        for one in iterate_blocking(artifacts.listed(client.connection, request))
    ]
    if rows:
        print_table([("TASK", "ATTEMPT", "SIZE", "SHA256", "PATH"), *rows], fit=False)
    else:
        say(_why_none(job))


def _why_none(job: Job) -> str:
    if not job.spec.artifacts and job.spec.store_outputs:
        return (
            f"job {job.job_id} declares no artifacts. `batchctl download {job.job_id} --outputs` fetches its outputs."
        )
    if not job.spec.artifacts:
        return f"job {job.job_id} declares no artifacts. Name them with --artifact when you submit."
    if not has_ended(job):
        return f"no artifacts yet: they are collected when a task ends. Wait with `batchctl wait {job.job_id}`."
    return f"no artifacts were collected. `batchctl status {job.job_id}` shows the job's patterns and how it ended."
