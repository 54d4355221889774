"""The exceptions that the SDK raises."""

from typing import TYPE_CHECKING

from batchctl.errors import UserError

if TYPE_CHECKING:
    from batchctl.v1.job_pb2 import Job


class BatchctlError(UserError):
    """The base class. Its message names the cause and the fix.

    `field` is the argument or field to change, `problem` is the message without it, `mentions` are the other fields
    that it names, and `setting` is the server's setting that causes the refusal. Each may be empty.
    """


class InvalidRequest(BatchctlError):
    """The request is wrong, or does not apply to its job. Sending it again will not help."""


class LimitReached(BatchctlError):
    """The request exceeds a limit: too many jobs or streams, too little disk, or too large a request."""


class NothingToDo(BatchctlError):
    """`skip_existing` left no input, or `unless_running` found a job that has not ended, so no job was made."""


class NotFound(BatchctlError):
    """There is no such job, task or attempt, or retention has removed its log or its events."""


class NotReady(BatchctlError):
    """A service did not become ready in time, or its update has failed."""


class Denied(BatchctlError):
    """The token is missing, unknown or revoked, or does not allow this."""


class Unavailable(BatchctlError):
    """No server could be reached or started in time. A request that changes something may have arrived."""


class DeadlineExceeded(Unavailable):
    """The call's deadline passed."""


class Retriable(Unavailable):
    """The server cannot serve just now. A retry may succeed."""


class Unreachable(Retriable):
    """No server answered."""


class CallFailed(BatchctlError):
    """An executor's call ended with no exception of its own to show, as when its worker died or it timed out."""


class _AboutJob(BatchctlError):
    def __init__(self, message: str, job: "Job") -> None:
        super().__init__(message)
        self.args = (message, job)  # Pickle calls the class with these.
        self.job = job

    def __str__(self) -> str:
        return self.problem


class NotFinished(_AboutJob):
    """The time to wait ran out. The job continues, and `job` is its state at that time."""


class JobFailed(_AboutJob):
    """`wait(check=True)` found that `job` failed or was cancelled."""
