"""Works out which jobs a command is about: by id, range, `last`, or selectors."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated

import click

from batchctl.cli.arguments import completion, parsing
from batchctl.cli.arguments.parsing import count_option
from batchctl.cli.arguments.signatures import Argument, Option
from batchctl.cli.command_client import CommandClient
from batchctl.client import values
from batchctl.client.errors import NotFound
from batchctl.errors import quoted
from batchctl.v1.job_pb2 import Job, JobState
from batchctl.v1.job_service_pb2 import JobFilter
from batchctl.v1.pipeline_service_pb2 import Pipeline

_ID_OR_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?", re.ASCII)
_UNFINISHED = (JobState.JOB_STATE_CREATED, JobState.JOB_STATE_QUEUED, JobState.JOB_STATE_RUNNING)
_Condition = Callable[[Job], bool]

JobId = Annotated[str, Argument("ID", help="A job's id, or `last`.", choices=completion.job_ids)]
All = Annotated[bool, Option("--all", help="Every job.")]
Name = Annotated[str | None, Option("--name", metavar="GLOB", help="Jobs whose name matches this pattern.")]
Labels = Annotated[list[str] | None, Option("--label", metavar="K=V", help="Jobs with this label.")]
States = Annotated[list[str] | None, Option("--state", metavar="STATE", help="Jobs in this state.")]
WholePipeline = Annotated[bool, Option("--pipeline", help="Act on the whole pipeline that the job is in.")]
TaskIndex = Annotated[int | None, count_option("--task", "Only the task with this index.")]


def job_filter(name: str | None, labels: list[str] | None, states: list[str] | None) -> JobFilter:
    if name == "":
        raise click.BadParameter("the pattern is empty. Use '*' for every name.", param_hint="--name")
    return JobFilter(
        name=values.text(name or ""),
        labels=values.texts(parsing.pairs("--label", labels)),
        states=parsing.states(JobState.DESCRIPTOR, states),
    )


@dataclass(frozen=True)
class Selection:
    """The arguments that choose jobs. An id must exist, and a range matches what exists. Selectors filter both."""

    ids: Annotated[
        list[str] | None, Argument("ID", help="Ids, ranges such as 3-7, or `last`.", choices=completion.job_ids)
    ] = None
    every: All = False
    name: Name = None
    labels: Labels = None
    states: States = None

    def __post_init__(self) -> None:
        if not (self._filter().ByteSize() or self.ids or self.every):
            raise click.UsageError("name the jobs by ID, or with --all, --name, --label or --state.")
        for text in self.ids or ():
            if text != "last":
                _bounds(text)

    def resolve(
        self, client: CommandClient, *, user: str = "", unfinished: bool = False, where: _Condition = lambda job: True
    ) -> dict[int, bool]:
        """Maps each job's id to whether the user has named it.

        `user`, `unfinished` and `where` narrow only the jobs that a range or a selector matches.
        """
        selectors = self._filter()

        def matching(low: int | None = None, high: int | None = None) -> list[int]:
            wanted = JobFilter(user=user, min_job_id=low, max_job_id=high)
            wanted.MergeFrom(selectors)
            if unfinished and not wanted.states:  # No need to list a year of finished jobs.
                wanted.states.extend(_UNFINISHED)
            return sorted(job.job_id for page in client.job_pages(wanted) for job in page.jobs if where(job))

        if not self.ids:
            return dict.fromkeys(matching(), False)
        found: dict[int, bool] = {}
        for text in self.ids:
            if text == "last":
                low = high = resolve_id(client, text)
            else:
                low, high = _bounds(text)
            if "-" not in text and not selectors.ByteSize():
                found[low] = True
            else:
                for job_id in matching(low, high):
                    found.setdefault(job_id, False)
        return found

    def _filter(self) -> JobFilter:
        return job_filter(self.name, self.labels, self.states)


def check_task_or_pipeline(task: int | None, pipeline: bool) -> None:
    if pipeline and task is not None:
        raise click.UsageError("--task is one task, and --pipeline is every job. Give only one.")


def selected_pipelines(client: CommandClient, jobs: Mapping[int, bool]) -> list[Pipeline]:
    """Each pipeline of the selected jobs, once.

    A job in no pipeline is an error if it was named by id, and is otherwise skipped.
    """
    found: dict[int, Pipeline] = {}
    seen: set[int] = set()
    for job_id, is_named in jobs.items():
        if job_id in seen:
            continue
        try:
            pipeline = client.pipeline(job_id).get()
        except NotFound:
            if is_named:
                raise
        else:
            found[pipeline.pipeline_id] = pipeline
            seen.update(member.job.job_id for member in pipeline.members)
    return list(found.values())


def resolve_id(client: CommandClient, text: str) -> int:
    if text == "last":
        for job in client.jobs(user=client.submitter, limit=1):
            return job.job_id
        raise NotFound("there is no job yet, so none is the last. Start one with `batchctl submit`.")
    if "-" in text or not _ID_OR_RANGE.fullmatch(text):
        raise click.BadParameter(f"{quoted(text)} is not a job's id or `last`.", param_hint="ID")
    return int(text)


def _bounds(text: str) -> tuple[int, int]:
    match = _ID_OR_RANGE.fullmatch(text)
    if match is None or int(match[1]) > int(match[2] or match[1]):
        problem = f"{quoted(text)} is not a job's id, a rising range such as 3-7, or `last`."
        raise click.BadParameter(problem, param_hint="ID")
    return int(match[1]), int(match[2] or match[1])
