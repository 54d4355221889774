"""The few exceptions that the client raises."""


class BatchctlError(Exception):
    """The root of them all. Its message names the cause and the fix."""


class InvalidRequest(BatchctlError):
    """The request is wrong, or does not apply to its job. Sending it again will not help."""


class NotFound(BatchctlError):
    """There is no such job, task or attempt."""


class Unavailable(BatchctlError):
    """No server could be reached or started in time. A request that changes something may have arrived."""
