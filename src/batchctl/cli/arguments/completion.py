"""Completes a job's id for the shell. It never starts a server, and keeps quiet about any trouble."""

from click.shell_completion import CompletionItem

from batchctl.cli.display.words import state_of
from batchctl.client.blocking import Client
from batchctl.client.errors import BatchctlError
from batchctl.client.wire.endpoint import Endpoint

_NEWEST = 50
_PATIENCE = 1.0


def job_ids(incomplete: str) -> list[CompletionItem]:
    try:
        endpoint = Endpoint.locate()
        if endpoint.is_local and not endpoint.home.has_server():
            return []
        with Client(timeout=_PATIENCE, start_server=False) as client:
            jobs = list(client.jobs(limit=_NEWEST))
    except (BatchctlError, OSError):
        return []
    # Only the state describes them: zsh and fish would read more into users' text than is there.
    choices = [("last", "the newest job"), *((str(job.job_id), state_of(job).lower()) for job in jobs)]
    return [CompletionItem(value, help=meaning) for value, meaning in choices if value.startswith(incomplete)]
