"""Prints jobs and tasks as tables, and a pipeline as a tree."""

import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from batchctl import units
from batchctl.cli.display import formatting
from batchctl.cli.display.output import cut, print_table, short_time
from batchctl.client.calls import has_ended
from batchctl.v1 import job_pb2, spec_pb2
from batchctl.v1.pipeline_service_pb2 import Pipeline, PipelineMember

_LONGEST_NAME = 32
_TASKS_PER_TABLE = 10_000
# What `ls` calls a kind of wait, where that is not its own name.
_WAITS = {
    job_pb2.WAIT_KIND_UNSPECIFIED: "",
    job_pb2.WAIT_KIND_START_AFTER: "start time",
    job_pb2.WAIT_KIND_BACKOFF: "back-off",
    job_pb2.WAIT_KIND_DRAINING: "drain",
    job_pb2.WAIT_KIND_NODES_STARTING: "new nodes",
    job_pb2.WAIT_KIND_NO_NODE: "no such node",
    job_pb2.WAIT_KIND_SCHEDULE: "earlier fire",
}
_LINES = ("├─ ", "└─ ", "│  ", "   ")
_ASCII_LINES = ("|- ", "`- ", "|  ", "   ")
_DEEPEST = 12
_NAME_WIDTH = 40


def print_jobs(jobs: Sequence[job_pb2.Job]) -> None:
    header = ("ID", "NAME", "USER", "STATE", "DONE", "WAITING", "RETRIED BY", "CREATED", "TIME", "COMMAND")
    is_one_user = len({job.user for job in jobs}) == 1 and not jobs[0].redacted
    _print_used_columns(header, list(map(_job_row, jobs)), hidden="USER" if is_one_user else "")


def print_tasks(tasks: Iterable[job_pb2.Task]) -> int:
    """Returns how many there were. There may be millions, so each table is printed before the next is fetched."""
    rows, printed = map(_task_row, tasks), 0
    while table := list(itertools.islice(rows, _TASKS_PER_TABLE)):
        _print_used_columns(("TASK", "STATE", "ATTEMPT", "EXIT", "TIME", "CAUSE", "INPUT"), table, fit=False)
        printed += len(table)
    return printed


def _print_used_columns(
    header: tuple[str, ...], rows: list[tuple[str, ...]], hidden: str = "", fit: bool = True
) -> None:
    used = [at for at, title in enumerate(header) if title != hidden and any(row[at] for row in rows)]
    table = [[row[at] or "-" for at in used] for row in (header, *rows)]
    print_table(table, state_column=table[0].index("STATE"), fit=fit)


def _job_row(job: job_pb2.Job) -> tuple[str, ...]:
    failed = f", {job.tasks.failed} failed" if job.tasks.failed else ""
    done = f"{job.tasks.succeeded + job.tasks.failed}/{job.tasks.total}{failed}"
    return (
        str(job.job_id),
        cut(job.name, _LONGEST_NAME),
        cut(job.user, _LONGEST_NAME),
        formatting.state_label(job),
        done if job.tasks.total > 1 else "",
        _waits_for(job),
        str(job.retried_by or ""),
        short_time(job.create_time),
        formatting.run_time(job),
        f"(needs {formatting.shape(job.spec.resources)})" if job.redacted else job.summary,
    )


def _waits_for(job: job_pb2.Job) -> str:
    if job.held and not has_ended(job):
        return "held"
    if job.tasks.running:
        return ""
    return _WAITS.get(job.wait_reason.kind, formatting.enum_words(job.wait_reason, "kind"))


def _task_row(task: job_pb2.Task) -> tuple[str, ...]:
    attempt = task.latest_attempt
    is_plain_exit = attempt.failure.kind == job_pb2.FAILURE_KIND_EXIT_CODE and not attempt.failure.in_setup
    return (
        str(task.task_index),
        formatting.enum_name(task),
        str(attempt.attempt) if task.HasField("latest_attempt") else "",
        formatting.exit_status(attempt),
        formatting.run_time(attempt),
        "" if is_plain_exit else cut(attempt.failure.message, 60),
        _relative(formatting.task_input(task)),
    )


def _relative(path: str) -> str:
    """On a terminal, a file below the current directory is shown by its relative path."""
    return path.removeprefix(f"{os.environ.get('PWD', '/')}/") if sys.stdout.isatty() else path


def print_pipeline(pipeline: Pipeline) -> None:
    names = {member.job.job_id: _name_of(member.job) for member in pipeline.members}
    rows = [("NAME", "JOB", "STATE", "TIME", "NOTE")]
    for lines, member, parent in _branches(pipeline):
        job = member.job
        # A note lists the job's dependencies, unless the tree shows all that there is to say.
        is_plain = all(one.job_id == parent and one.condition == spec_pb2.CONDITION_SUCCEEDED for one in member.after)
        after = "" if is_plain else ", ".join(names[one.job_id] + _condition_of(one) for one in member.after)
        notes = (f"after {after}" if after else "", *_notes_on(member))
        state = formatting.state_label(job, is_unneeded=member.unneeded)
        cells = (str(job.job_id), state, formatting.run_time(job), "; ".join(filter(None, notes)))
        rows.append((lines + names[job.job_id], *cells))
    for member in pipeline.deleted_members:
        job = member.job
        state = formatting.state_label(job, is_unneeded=member.unneeded)
        rows.append((_name_of(job), str(job.job_id), state, formatting.run_time(job), "deleted"))
    print_table(rows, state_column=2)


def describe_pipeline(pipeline: Pipeline) -> str:
    """One sentence on the pipeline's progress or outcome."""
    members = [*pipeline.members, *pipeline.deleted_members]
    needed = [member.job for member in members if not member.unneeded]
    succeeded = sum(job.state == job_pb2.JOB_STATE_SUCCEEDED for job in needed)
    state = formatting.enum_name(pipeline).lower()
    verb = {"succeeded": "", "failed": "", "cancelled": "was "}.get(state, "is ") + state
    unneeded = len(members) - len(needed)
    rest = f", {unneeded:,} not needed" if unneeded else ""
    counts = f"{succeeded:,} of {units.count(len(needed), 'job')} succeeded{rest}"
    return f"pipeline {pipeline.pipeline_id} {verb} ({counts})"


def _branches(pipeline: Pipeline) -> Iterator[tuple[str, PipelineMember, int | None]]:
    """Yields each member with its tree lines and its parent's id. The parent is its deepest dependency."""
    depths: dict[int | None, int] = {None: 0}
    below: dict[int | None, list[PipelineMember]] = defaultdict(list)
    for member in pipeline.members:
        parent = max((one.job_id for one in reversed(member.after)), key=depths.__getitem__, default=None)
        depths[member.job.job_id] = depths[parent] + 1
        below[parent].append(member)
    fork, corner, line, gap = _LINES if sys.stdout.encoding.lower() == "utf-8" else _ASCII_LINES
    stack: list[tuple[str, PipelineMember, int | None]] = [("", member, None) for member in reversed(below[None])]
    while stack:
        lead, member, parent = stack.pop()
        is_last = member is below[parent][-1]
        depth = depths[member.job.job_id]
        # A long chain stops moving to the right, and from there on its notes say what each job follows.
        yield lead + (corner if is_last else fork), member, parent if depth <= _DEEPEST else None
        if depth < _DEEPEST:
            lead += gap if is_last else line
        stack += [(lead, child, member.job.job_id) for child in reversed(below[member.job.job_id])]


def _notes_on(member: PipelineMember) -> Iterator[str]:
    job = member.job
    if job.HasField("retry_of"):
        yield f"retry of job {job.retry_of}"
    if job.failure.kind == job_pb2.FAILURE_KIND_DEPENDENCY:
        yield "did not run"
    else:
        yield formatting.task_counts(job.tasks) if job.tasks.total > 1 else ""
        yield formatting.failure_reason(job) if has_ended(job) else job.wait_reason.message


def _name_of(job: job_pb2.Job) -> str:
    return cut(job.name or job.summary, _NAME_WIDTH)


def _condition_of(dependency: spec_pb2.Dependency) -> str:
    return "" if dependency.condition == spec_pb2.CONDITION_SUCCEEDED else f":{formatting.condition_name(dependency)}"
