"""`submit`."""

from batchctl.cli.arguments.job_flags import JobFlags
from batchctl.cli.command_client import CommandClient
from batchctl.cli.submitting.sending import send, show_only


def submit(flags: JobFlags) -> None:
    """Queue a job, and print its id. Of a pipeline it prints one id a line."""
    if flags.dry_run:
        show_only(flags)
        return
    with CommandClient() as client:
        print(*(job.job_id for job in send(client, flags)), sep="\n")
