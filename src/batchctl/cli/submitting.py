"""`submit`, `run` and `retry`."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from batchctl.cli import parsing
from batchctl.cli.connecting import CommandClient
from batchctl.cli.following import follow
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
from batchctl.cli.output import say
from batchctl.cli.selecting import OneId, WholePipeline, one_id
from batchctl.cli.sending import send
from batchctl.client.errors import NothingToDo


@with_job_flags
def submit(flags: JobFlags) -> None:
    """Queue a job, and print its id. Of a pipeline it prints one id a line."""
    _end_if_dry_run(flags)
    with CommandClient() as client, _unless_nothing_to_do():
        print(*(job.job_id for job in send(client, flags)), sep="\n")


@with_job_flags
def run(flags: JobFlags) -> None:
    """Queue a job, and follow it to its end.

    Of one task it shows the output, and exits with its code. Of many it shows the progress, or of a gang the first
    task's output, and exits as `wait` does.
    Of a pipeline it shows each job in turn. Ctrl-C leaves the job running.
    """
    _end_if_dry_run(flags)
    with CommandClient() as client, _unless_nothing_to_do():
        raise typer.Exit(follow(client, send(client, flags)[0]))


def retry(
    job: OneId,
    pipeline: WholePipeline = False,
    cpus: Cpus = None,
    gpus: Gpus = None,
    memory: Memory = None,
    resources: Resources = None,
    timeout: Timeout = None,
    job_timeout: JobTimeout = None,
) -> None:
    """Make a new job of the tasks that did not succeed.

    It prints the new id. An option replaces that part of the old job, and 0 drops it. With --pipeline it runs
    again what failed in the pipeline and what follows that, and prints one id a line.
    """
    named = parsing.amounts("--resource", resources) or None
    if pipeline and any(change is not None for change in (cpus, gpus, memory, named, timeout, job_timeout)):
        raise typer.BadParameter("--pipeline changes no job. Retry the one to change first, and then the pipeline.")
    with CommandClient() as client:
        if pipeline:
            print(*client.pipeline(one_id(client, job)).retry(), sep="\n")
            return
        new = client.job(one_id(client, job)).retry(
            cpus=cpus, gpus=gpus, memory=in_bytes(memory), resources=named, timeout=timeout, job_timeout=job_timeout
        )
    print(new.id)


def _end_if_dry_run(flags: JobFlags) -> None:
    if flags.dry_run:
        from batchctl.cli import dry_run  # Slow to load, as all that reads or writes a job file.

        with _unless_nothing_to_do():
            dry_run.show(flags)
        raise typer.Exit


@contextmanager
def _unless_nothing_to_do() -> Iterator[None]:
    try:
        yield
    except NothingToDo as outcome:
        say(str(outcome))
        raise typer.Exit from None
