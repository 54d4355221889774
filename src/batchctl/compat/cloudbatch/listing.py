"""What the filter, the order and the page token of a list of jobs, tasks or operations mean."""

import base64
import operator
from collections.abc import Callable, Collection, Iterable
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from batchctl.api import paging
from batchctl.compat.cloudbatch import names, replies
from batchctl.compat.cloudbatch.filters import Comparison, Test, parse
from batchctl.compat.cloudbatch.jobs import CloudTaskState
from batchctl.compat.cloudbatch.messages import JobStatus, Message
from batchctl.compat.cloudbatch.store import NamedJob, Order
from batchctl.errors import Invalid, quoted

_ORDERS = {
    "name": Order(by_name=True, descending=False),
    "name desc": Order(by_name=True, descending=True),
    "create_time": Order(by_name=False, descending=False),
    "create_time desc": Order(by_name=False, descending=True),
}
_OPERATORS: dict[str, Callable[[float, float], bool]] = {
    "=": operator.eq,
    ":": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_JOB_FIELDS = "name, uid, status.state, labels.KEY, create_time or update_time"


def order_from(text: str) -> Order:
    words = " ".join(text.replace("createTime", "create_time").lower().split()).removesuffix(" asc")
    if (order := _ORDERS.get(words or "create_time desc")) is None:
        raise Invalid("order_by", f"{quoted(text)} is not an order. Give one of {', '.join(map(repr, _ORDERS))}.")
    return order


def position_in(token: str, order: Order) -> str | int | None:
    """The name or the id of the last job on the previous page."""
    if not token:
        return None
    if not order.by_name:
        position = paging.position_in(token, 1)
        return position[0] if position else None
    try:
        return names.job_from(base64.b64decode(token, altchars=b"-_", validate=True).decode())
    except (ValueError, Invalid):
        raise paging.bad_token(token) from None


def page_of(jobs: Iterable[Message], size: int, order: Order) -> tuple[list[Message], str]:
    """In the order by name, a page token holds the name itself, since that job may be deleted before the next call."""
    if not order.by_name:
        return paging.page_of(jobs, size, lambda job: (replies.job_id_in(job.uid),))
    page, has_more = paging.cut(jobs, size)
    return page, base64.urlsafe_b64encode(page[-1].name.encode()).decode() if has_more else ""


def job_filter_from(text: str) -> Test[NamedJob]:
    return parse(text, _job_test)


def task_states_from(text: str) -> list[CloudTaskState]:
    def test_for(asked: Comparison) -> Test[str]:
        if not _is_state(asked):
            raise _unknown_field(asked, "State, as in State=RUNNING")
        return _choice_test(asked, CloudTaskState.__members__)

    is_wanted = parse(text, test_for)
    return [state for state in CloudTaskState if is_wanted(state.name)]


def doneness_from(text: str) -> list[bool]:
    def test_for(asked: Comparison) -> Test[str]:
        if (asked.field, asked.member) != ("done", ""):
            raise _unknown_field(asked, "done, as in done=false")
        return _choice_test(asked, ("TRUE", "FALSE"))

    is_wanted = parse(text, test_for)
    return [done for done in (True, False) if is_wanted(str(done).upper())]


def _job_test(asked: Comparison) -> Test[NamedJob]:
    if _is_state(asked):
        is_state = _choice_test(asked, JobStatus.State.keys()[1:])
        return lambda named: is_state(replies.state_of(named))
    match asked:
        case ("labels", "", ":", key):
            return lambda named: key in named.labels
        case ("labels", key, _, _) if key:
            is_value = _text_test(asked)
            return lambda named: is_value(named.labels.get(key))
        case ("name", "", ":", part) if part != "*":
            return lambda named: part in named.name
        case ("name" | "uid" as field, "", _, _):
            is_text = _text_test(asked)
            return lambda named: is_text(named.name if field == "name" else replies.uid_of(named.job))
        case ("create_time" | "createTime", "", _, _):
            is_time = _time_test(asked)
            return lambda named: is_time(named.job.created_at)
        case ("update_time" | "updateTime", "", _, _):
            is_time = _time_test(asked)
            return lambda named: is_time(replies.updated_at(named))
    raise _unknown_field(asked, _JOB_FIELDS)


def _is_state(asked: Comparison) -> bool:
    return (asked.field.lower(), asked.member.lower()) in (("state", ""), ("status", "state"))


def _choice_test(asked: Comparison, choices: Collection[str]) -> Test[str]:
    if asked.value.upper() not in choices:
        raise Invalid("filter", f"{quoted(asked.value)} is not known. Give one of {', '.join(choices)}.")
    return _text_test(asked._replace(value=asked.value.upper()))


def _text_test(asked: Comparison) -> Test[str | None]:
    """A `*` in the value stands for any text."""
    if asked.operator not in ("=", ":", "!="):
        raise Invalid("filter", f"only a time can be compared with {asked.operator}. Use = or !=.")
    pattern = asked.value.replace("[", "[[]").replace("?", "[?]")

    def matches(text: str) -> bool:
        return fnmatchcase(text, pattern) if "*" in pattern else text == asked.value

    return lambda text: (text is not None and matches(text)) != (asked.operator == "!=")


def _time_test(asked: Comparison) -> Test[float]:
    try:
        given = datetime.fromisoformat(asked.value)
    except ValueError:
        raise Invalid("filter", f'{quoted(asked.value)} is not a time. Write it as "2030-01-31T12:00:00Z".') from None
    # In microseconds, as times are shown, so that a job's own time is equal to it.
    micros = round(given.replace(tzinfo=given.tzinfo or UTC).timestamp() * 1e6)
    return lambda seconds: _OPERATORS[asked.operator](round(seconds * 1e6), micros)


def _unknown_field(asked: Comparison, known: str) -> Invalid:
    field = ".".join(filter(None, (asked.field, asked.member)))
    return Invalid("filter", f"this list cannot be filtered by {quoted(field)}. Use {known}.")
