"""`run`."""

import sys

from batchctl.cli.arguments.job_flags import JobFlags
from batchctl.cli.command_client import CommandClient
from batchctl.cli.submitting.sending import send, show_only
from batchctl.cli.watching.following import follow


def run(flags: JobFlags) -> None:
    """Queue a job, and follow it to its end.

    Of one task it shows the output, and exits with its code. Of many it shows the progress, or of a gang the first
    task's output, and exits as `wait` does.
    Of a pipeline it shows each job in turn. Ctrl-C leaves the job running.
    """
    if flags.dry_run:
        show_only(flags)
        return
    with CommandClient() as client:
        sys.exit(follow(client, send(client, flags)[0]))
