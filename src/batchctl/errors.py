"""The errors that are meant for a user. Each message says what is wrong, why, and what to do.

An error carries the names in it as data, so that each surface can spell them its own way: the field `max_parallel` is
`--max-parallel` on the command line, and a line number in a job file. This module uses the standard library only.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

ERROR_DOMAIN = "batchctl"  # of the google.rpc.ErrorInfo in which the server sends that data
_QUOTED_HEAD, _QUOTED_TAIL = 120, 80


class UserError(Exception):
    """The base class. `str(error)` is the whole sentence, starting with the field if there is one."""

    def __init__(self, problem: str = "", *, field: str = "", mentions: Iterable[str] = (), setting: str = "") -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.problem = problem
        self.field = field  # the part of the request to change, such as `steps[2].env`
        self.mentions = tuple(mentions)  # other fields, each of which `problem` names in backticks
        self.setting = setting  # the server's setting that causes the refusal


class Invalid(UserError):
    """The request is wrong in itself. `problem` may read on from the field, as in "is too long"."""

    def __init__(self, field: str, problem: str, *, mentions: Iterable[str] = (), setting: str = "") -> None:
        super().__init__(problem, field=field, mentions=mentions, setting=setting)


class NotFound(UserError):
    """What the request names does not exist."""


class AlreadyExists(UserError):
    """The request would make something a second time, differently."""


class WrongState(UserError):
    """The request does not apply to the present state of its job."""


class Exhausted(UserError):
    """The request exceeds a limit of the server."""


class Pruned(UserError):
    """Retention has removed what the request asks for."""


class Unauthenticated(UserError):
    """The caller is not known."""


class Forbidden(UserError):
    """The caller is known, and may not do this."""


class Unavailable(UserError):
    """The server cannot do it just now. Try again."""


class CannotServe(UserError):
    """The server cannot start until its operator changes something."""


_Error = TypeVar("_Error", bound=UserError)


def with_field(error: _Error, field: str) -> _Error:
    """A copy about another field, for a caller that knows this one by another name."""
    copy = type(error).__new__(type(error), f"{field}: {error.problem}" if field else error.problem)
    vars(copy).update(vars(error), field=field)
    return copy


def problem_with(error: UserError, spell: Callable[[str], str | None]) -> str:
    """The problem, with each field that it mentions replaced by `spell(field)`, unless that is None."""
    problem = error.problem
    for name in error.mentions:
        problem = problem.replace(f"`{name}`", spell(name) or f"`{name}`")
    return problem


def unknown_job(job_id: int, field: str = "job_id") -> NotFound:
    return NotFound(f"there is no job {job_id}. `batchctl ls` lists the jobs.", field=field)


def unknown_task(job_id: int, index: int) -> NotFound:
    return NotFound(f"job {job_id} has no task {index}. `batchctl tasks {job_id}` lists its tasks.", field="task_index")


def unknown_attempt(job_id: int, index: int, number: int, last: int) -> NotFound:
    return NotFound(f"task {index} of job {job_id} has no attempt {number}. Its last is {last}.", field="attempt")


def quoted(value: object) -> str:
    """A user's value for a message: escaped, and without its middle if it is long, as gRPC drops a long status."""
    if isinstance(value, str | bytes) and len(value) > 2 * _QUOTED_HEAD:  # Spares escaping megabytes.
        head, tail = repr(value[:_QUOTED_HEAD]), repr(value[-_QUOTED_TAIL:])
    else:
        head = tail = repr(value)
        if len(head) <= _QUOTED_HEAD + _QUOTED_TAIL:
            return head
    return f"{head[:_QUOTED_HEAD]}...{tail[-_QUOTED_TAIL:]}"
