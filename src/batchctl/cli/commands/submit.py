"""`submit`, `run` and `retry`."""

import dataclasses
import os
import sys
from typing import Annotated

import click

from batchctl.cli.arguments.job_flags import JobFlags, flag_for, flags_for
from batchctl.cli.arguments.selection import OneId, WholePipeline, one_id
from batchctl.cli.arguments.signatures import Option
from batchctl.cli.command_client import CommandClient
from batchctl.cli.following import follow
from batchctl.cli.submitting.sending import send, show_only
from batchctl.spec.fields import Section
from batchctl.spec.options import RetryOptions


def submit(flags: JobFlags) -> None:
    """Queue a job, and print its id. For a pipeline, print one id per line."""
    if flags.dry_run:
        show_only(flags)
        return
    with CommandClient() as client:
        for job in send(client, flags):
            print(job.job_id)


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
        env = ({"TERM": os.environ["TERM"]} if "TERM" in os.environ else {}) | flags.given.get("env", {})
        flags = dataclasses.replace(flags, given=flags.given | {"tty": True, "env": env})
    elif stdin:
        flags = dataclasses.replace(flags, given=flags.given | {"stdin": True})
    if flags.dry_run:
        show_only(flags)
        return
    with CommandClient() as client:
        if (job := next(iter(send(client, flags, wait_for_services=True)), None)) is None:
            return
        if flags.file and not job.pipeline_id:  # It may ask for either itself.
            spec = client.job(job.job_id).get().spec
            stdin, tty = spec.stdin, spec.tty
        if not (stdin or tty):
            sys.exit(follow(client, job))
        from batchctl.cli import relaying  # Most runs do without it.

        sys.exit(relaying.run_with_terminal(client, job) if tty else relaying.run_with_stdin(client, job))


def retry(
    job: OneId,
    changes: Annotated[RetryOptions, flags_for(RetryOptions)],
    pipeline: WholePipeline = False,
    again: Annotated[bool, Option("--again", help="Retry even a job that was retried before.")] = False,
    ignore_dependencies: Annotated[
        bool, Option("--ignore-dependencies", help="Drop the job's dependencies, however they ended.")
    ] = False,
    request_id: Annotated[str | None, flag_for("request_id")] = None,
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
        if pipeline:
            print(*client.pipeline(one_id(client, job)).retry(request_id=request_id), sep="\n")
            return
        new = client.job(one_id(client, job)).retry(
            **changes, again=again, ignore_dependencies=ignore_dependencies, request_id=request_id
        )
    print(new.id)
