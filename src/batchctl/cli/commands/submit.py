"""`submit` and `run`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from batchctl.cli.arguments.job_flags import JobFlags
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display.output import say
from batchctl.cli.submitting.sending import send
from batchctl.cli.watching.following import follow
from batchctl.client.errors import NothingToDo


def submit(flags: JobFlags) -> None:
    """Queue a job, and print its id. Of a pipeline it prints one id a line."""
    _end_if_dry_run(flags)
    with CommandClient() as client, _unless_nothing_to_do():
        print(*(job.job_id for job in send(client, flags)), sep="\n")


def run(flags: JobFlags) -> None:
    """Queue a job, and follow it to its end.

    Of one task it shows the output, and exits with its code. Of many it shows the progress, or of a gang the first
    task's output, and exits as `wait` does.
    Of a pipeline it shows each job in turn. Ctrl-C leaves the job running.
    """
    _end_if_dry_run(flags)
    with CommandClient() as client, _unless_nothing_to_do():
        sys.exit(follow(client, send(client, flags)[0]))


def _end_if_dry_run(flags: JobFlags) -> None:
    if flags.dry_run:
        from batchctl.cli.submitting import dry_run  # Slow to load, as all that reads or writes a job file.

        with _unless_nothing_to_do():
            dry_run.show(flags)
        sys.exit()


@contextmanager
def _unless_nothing_to_do() -> Iterator[None]:
    try:
        yield
    except NothingToDo as outcome:
        say(str(outcome))
        sys.exit()
