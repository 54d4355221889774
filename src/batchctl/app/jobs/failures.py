"""Groups a job's failed tasks by what went wrong.

Most programs exit with 1 whatever the error, so tasks with one exit code are told apart by how their logs end.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

from batchctl.app.launching import task_values
from batchctl.core.model.records import FailureKind
from batchctl.data import terminal
from batchctl.data.log_segments import AttemptKey
from batchctl.data.log_store import Log, LogStore
from batchctl.store.reader import FailureGroup
from batchctl.store.store import Store

_LOGS_COMPARED = 10_000  # of one job
_ERRORS_PER_CAUSE = 10
_EXAMPLES = 5
_TAIL_BYTES = 4096
_COMPARED_LENGTH = 300
# Any other cause, such as a timeout, is the error itself, whatever the task had printed by then.
_EXPLAINED_BY_LOG = (FailureKind.EXIT_CODE, FailureKind.SIGNAL)
# In the order in which they are tried: an exception, and any line that speaks of an error.
_ERROR_LINES = (
    re.compile(r"(Error|Exception)(:|$)"),
    re.compile(r"^(?=\S).*(error|fatal|panic|cannot|denied|not found|no such)", re.IGNORECASE),
)
# What differs between tasks with the same error: paths and file names, and words with a digit, such as ids and times.
_VARIABLE = re.compile(r"/|\d|\w\.[a-z]{1,8}\b(?![.\w])")
_BEFORE_ERROR_NUMBER = re.compile(r"\W?(error|errno|code|status|http)", re.IGNORECASE)


def group_failures(store: Store, logs: LogStore, job_id: int) -> list[FailureGroup]:
    """The largest group first. It reads logs, so call it off the event loop."""
    input_of = _inputs_of(store, job_id)
    logs_left = _LOGS_COMPARED
    groups = []
    # The rarest cause comes first, so that a common one cannot use up the number of logs that may be read.
    for cause in reversed(store.reader.failure_groups(job_id)):
        if cause.failure.kind not in _EXPLAINED_BY_LOG or cause.task_count == 1:
            groups.append(cause)
            continue
        compared = min(logs_left, cause.task_count)
        logs_left -= compared
        tasks = store.summaries.failed_tasks(job_id, cause.failure, min(compared + _EXAMPLES, cause.task_count))
        by_error: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index, attempt in tasks[:compared]:
            by_error[_error_in(logs, (job_id, index, attempt), input_of(index))].append(index)
        common = sorted(by_error.values(), key=len, reverse=True)[:_ERRORS_PER_CAUSE]
        groups += [FailureGroup(cause.failure, len(indexes), indexes[:_EXAMPLES]) for indexes in common]
        grouped = {index for indexes in common for index in indexes}
        if others := [index for index, _ in tasks if index not in grouped]:
            count = cause.task_count - len(grouped)
            groups.append(FailureGroup(cause.failure, count, others[:_EXAMPLES], has_mixed_errors=count > 1))
    return sorted(groups, key=lambda group: (-group.task_count, group.task_indexes))


def last_lines(log: Log, count: int) -> list[str]:
    """The last lines of a log that are not blank. If the error is a little before them, its line is put first."""
    lines = _tail(log)
    error = _error_line(lines)
    return lines[-count:] if error >= len(lines) - count else [lines[error], "…", *lines[1 - count :]]


def _inputs_of(store: Store, job_id: int) -> Callable[[int], str]:
    """Gives a task's input by its index, or "" if it has none or a long one."""
    submission = store.reader.submission(job_id)
    list_entry = task_values.list_reader(store.reader)

    def input_of(index: int) -> str:
        if submission is None or not submission.spec.inputs:
            return ""
        task_input = task_values.of_task(submission.spec, index, list_entry).input or ""
        return task_input if len(task_input) < _COMPARED_LENGTH else ""

    return input_of


@lru_cache(maxsize=2 * _LOGS_COMPARED)  # The log of an attempt that has failed no longer changes.
def _error_in(logs: LogStore, attempt: AttemptKey, task_input: str) -> tuple[str, str]:
    """The line that looks like the error, and the last line, as an error need not look like one."""
    lines = _tail(logs.log(attempt)) or [""]
    return _pattern_of(lines[_error_line(lines)], task_input), _pattern_of(lines[-1], task_input)


def _tail(log: Log) -> list[str]:
    piece = log.read(max(log.size() - _TAIL_BYTES, 0), _TAIL_BYTES)
    lines = [line.rstrip() for line in terminal.text_of(piece.data).split("\n") if line.strip()]
    return lines[1:] if piece.offset and len(lines) > 1 else lines  # The first is only the end of a line.


def _error_line(lines: list[str]) -> int:
    """The index of the last line that looks like an error, or else of the last line."""
    for pattern in _ERROR_LINES:
        for index in reversed(range(len(lines))):
            if pattern.search(lines[index]):
                return index
    return len(lines) - 1


def _pattern_of(line: str, task_input: str) -> str:
    """The line with `*` for each word that differs between tasks with the same error, such as the task's input."""
    if task_input and task_input != line and task_input in line:
        line = re.sub(rf"(?<!\w){re.escape(task_input)}(?!\w)", "*", line)
    words = pairwise(["", *line[:_COMPARED_LENGTH].split()])
    return " ".join(
        "*" if _VARIABLE.search(word) and not _BEFORE_ERROR_NUMBER.fullmatch(before) else word for before, word in words
    )
