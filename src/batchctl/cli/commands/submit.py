"""The commands that create jobs: `submit`, `run` and `retry`."""

import os
import sys
from collections.abc import Iterable
from typing import Annotated

import click
from google.protobuf.message import Message

from batchctl.cli.arguments.job_flags import JobFlags, flag_for, flags_for
from batchctl.cli.arguments.parsing import Json
from batchctl.cli.arguments.selection import JobId, WholePipeline, resolve_id
from batchctl.cli.arguments.signatures import Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import print_json
from batchctl.cli.following import follow
from batchctl.cli.submitting.sending import send, show_dry_run
from batchctl.client.requests import submission
from batchctl.spec.fields import Section
from batchctl.spec.options import RetryOptions
from batchctl.v1.job_pb2 import Job
from batchctl.v1.pipeline_service_pb2 import CreatePipelineResponse, RetryPipelineRequest
from batchctl.v1.service_service_pb2 import CreateServiceResponse


def submit(flags: JobFlags, as_json: Json = False) -> None:
    """Queue a job, and print its id. For a pipeline, print one id per line.

    For example: `batchctl submit --gpus 1 --memory 8G -- python train.py`.
    """
    if flags.dry_run:
        show_dry_run(flags, as_json)
        return
    with CommandClient() as client:
        for reply in send(client, flags):
            if isinstance(reply, CreateServiceResponse):
                _print_ids(reply, as_json, [reply.service.name])
            elif isinstance(reply, CreatePipelineResponse):
                _print_ids(reply, as_json, reply.job_ids)
            else:
                _print_ids(reply, as_json, [reply.job.job_id])


def run(
    flags: JobFlags,
    stdin: Annotated[
        bool, Option("--stdin", help="Pass stdin to the job, which must have one task.", section=Section.ENVIRONMENT)
    ] = False,
    tty: Annotated[
        bool,
        Option(
            "-t", "--tty", help="Give the task your terminal. Closing it ends the job.", section=Section.ENVIRONMENT
        ),
    ] = False,
) -> None:
    """Queue a job, and follow it to its end.

    For a single task, print its output and exit with its code. For an array, show the progress, and for a gang, the
    first task's output; both exit as `wait` does. For a pipeline, follow each job in turn. Ctrl-C leaves the job
    running, unless it still reads stdin.
    """
    if tty:
        # A container, and a job on another machine, inherit no variables.
        term = {"TERM": os.environ["TERM"]} if "TERM" in os.environ else {}
        flags = flags.with_options(tty=True, env=term | flags.given.get("env", {}))
    elif stdin:
        flags = flags.with_options(stdin=True)
    if flags.dry_run:
        show_dry_run(flags)
        return
    with CommandClient() as client:
        for reply in send(client, flags, wait_for_services=True):
            if isinstance(reply, CreateServiceResponse):
                print(reply.service.name)
            elif isinstance(reply, CreatePipelineResponse):
                sys.exit(follow(client, Job(job_id=reply.job_ids[0], pipeline_id=reply.pipeline.pipeline_id)))
            elif flags.file:  # It may ask for stdin or a terminal itself.
                spec = client.job(reply.job.job_id).get().spec
                sys.exit(_follow_job(client, reply.job, stdin=spec.stdin, tty=spec.tty))
            else:
                sys.exit(_follow_job(client, reply.job, stdin=stdin, tty=tty))


def retry(
    job: JobId,
    changes: Annotated[RetryOptions, flags_for(RetryOptions)],
    pipeline: WholePipeline = False,
    again: Annotated[bool, Option("--again", help="Retry even a job that was retried before.")] = False,
    ignore_dependencies: Annotated[
        bool, Option("--ignore-dependencies", help="Drop the job's dependencies, however they ended.")
    ] = False,
    request_id: Annotated[str | None, flag_for("request_id")] = None,
    as_json: Json = False,
) -> None:
    """Rerun the tasks that did not succeed, as a new job.

    Prints the new id. An option replaces the old job's value, and 0 removes it. With --pipeline, reruns the
    pipeline's failed jobs and those that depend on them, and prints one id per line.
    """
    if pipeline and changes:
        raise click.UsageError("--pipeline changes no options. Retry the job to change first, then the pipeline.")
    if pipeline and (again or ignore_dependencies):
        raise click.UsageError("--again and --ignore-dependencies are for one job. Leave out --pipeline.")
    with CommandClient() as client:
        job_id = resolve_id(client, job)
        if pipeline:
            whole = RetryPipelineRequest(job_id=job_id, request_id=submission.request_id_or_new(request_id))
            rerun = client.call(lambda stubs: stubs.pipelines.RetryPipeline, whole)
            _print_ids(rerun, as_json, rerun.job_ids)
        else:
            request = submission.prepare_retry(
                job_id, changes, request_id, again=again, ignore_dependencies=ignore_dependencies
            )
            reply = client.call(lambda stubs: stubs.jobs.RetryJob, request)
            _print_ids(reply, as_json, [reply.job.job_id])


def _print_ids(reply: Message, as_json: bool, ids: Iterable[object]) -> None:
    if as_json:
        print_json(reply)
    else:
        print(*ids, sep="\n")


def _follow_job(client: CommandClient, job: Job, *, stdin: bool, tty: bool) -> int:
    if not (stdin or tty):
        return follow(client, job)
    from batchctl.cli import interactive  # Most runs do without it.

    return interactive.run_with_terminal(client, job) if tty else interactive.run_with_stdin(client, job)
