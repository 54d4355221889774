"""The few exceptions that the client raises."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from batchctl.v1.job_pb2 import Job

_ECHO_LIMIT = 200


class BatchctlError(Exception):
    """The root of them all. Its message names the cause and the fix."""


class InvalidRequest(BatchctlError):
    """The request is wrong, or does not apply to its job. Sending it again will not help."""


class LimitReached(BatchctlError):
    """The server has no room for this: too many jobs or streams, too little disk, or too large a request."""


class NothingToDo(BatchctlError):
    """`skip_existing` left no input, so no job was made."""


class NotFound(BatchctlError):
    """There is no such job, task or attempt, or retention has removed its log or its events."""


class Denied(BatchctlError):
    """The token is missing, unknown or revoked, or does not allow this."""


class Unavailable(BatchctlError):
    """No server could be reached or started in time. A request that changes something may have arrived."""


class _AboutJob(BatchctlError):
    def __init__(self, message: str, job: "Job") -> None:
        super().__init__(message, job)  # All of them, or it could not be pickled.
        self.job = job

    def __str__(self) -> str:
        return str(self.args[0])


class NotFinished(_AboutJob):
    """The time to wait ran out. The job goes on, and `job` is how it stood."""


class JobFailed(_AboutJob):
    """`wait(check=True)` found that `job` failed or was cancelled."""


def quoted(value: object) -> str:
    """A user's value for a message: escaped, and cut."""
    text = repr(value)
    return text if len(text) <= _ECHO_LIMIT else f"{text[:_ECHO_LIMIT]}..."
