"""Completes a job's id for the shell. It never starts a server, and keeps quiet about any trouble."""

from batchctl.cli.words import state_of
from batchctl.client.blocking import Client
from batchctl.client.endpoint import Endpoint
from batchctl.client.errors import BatchctlError

_NEWEST = 50
_PATIENCE = 1.0


def job_ids(incomplete: str) -> list[tuple[str, str]]:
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
    return [choice for choice in choices if choice[0].startswith(incomplete)]
