"""Works out which jobs a command is about: by id, range, `last`, or selectors."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Self

import typer
from typer import Argument, Option

from batchctl.cli import completing, parsing
from batchctl.cli.connecting import CommandClient
from batchctl.client import values
from batchctl.client.errors import NotFound, quoted
from batchctl.v1.job_pb2 import Job, JobState
from batchctl.v1.job_service_pb2 import JobFilter
from batchctl.v1.pipeline_service_pb2 import Pipeline

_ID_OR_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?", re.ASCII)

OneId = Annotated[str, Argument(metavar="ID", help="A job's id, or `last`.", autocompletion=completing.job_ids)]
Ids = Annotated[
    list[str] | None,
    Argument(metavar="ID", help="Ids, ranges such as 3-7, or `last`.", autocompletion=completing.job_ids),
]
All = Annotated[bool, Option("--all", help="Every job.")]
Name = Annotated[str | None, Option("--name", metavar="GLOB", help="Jobs whose name matches.")]
Labels = Annotated[list[str] | None, Option("--label", metavar="K=V", help="Jobs with this label.")]
States = Annotated[list[str] | None, Option("--state", metavar="STATE", help="Jobs in this state.")]
WholePipeline = Annotated[bool, Option("--pipeline", help="The whole pipeline that the job is in.")]
TaskIndex = Annotated[
    int | None, Option("--task", parser=parsing.count, metavar="N", help="Only the task with this index.")
]


def job_filter(name: str | None, labels: list[str] | None, states: list[str] | None) -> JobFilter:
    if name == "":
        raise typer.BadParameter("the pattern is empty. Use '*' for every name.", param_hint="--name")
    return JobFilter(
        name=values.text(name or ""),
        labels=values.texts(parsing.pairs("--label", labels)),
        states=parsing.states(JobState.DESCRIPTOR, states),
    )


@dataclass(frozen=True)
class Selection:
    """Ids name jobs, which must exist. Ranges and selectors pick from those that do, and selectors narrow."""

    ids: list[str]
    wanted: JobFilter
    user: str = ""

    @classmethod
    def of(
        cls, ids: list[str] | None, every: bool, name: str | None, labels: list[str] | None, states: list[str] | None
    ) -> Self:
        wanted = job_filter(name, labels, states)
        if not ids and not every and not wanted.ByteSize():
            raise typer.BadParameter("name the jobs by ID, or with --all, --name, --label or --state.")
        for text in ids or ():
            if text != "last":
                _bounds(text)
        return cls(ids or [], wanted)

    def changeable(self, client: CommandClient) -> Self:
        """Picks only the jobs that the caller may change."""
        return replace(self, user=client.confined_to)

    def resolve(
        self, client: CommandClient, *, unfinished: bool = False, where: Callable[[Job], bool] = lambda job: True
    ) -> dict[int, bool]:
        """Each job's id, and whether it was named rather than picked. The conditions apply to those picked."""
        if not self.ids:
            return dict.fromkeys(self._picked(client, None, None, unfinished, where), False)
        found: dict[int, bool] = {}
        for text in self.ids:
            low, high = (one_id(client, text),) * 2 if text == "last" else _bounds(text)
            if "-" not in text and not self.wanted.ByteSize():
                found[low] = True
            else:
                for job_id in self._picked(client, low, high, unfinished, where):
                    found.setdefault(job_id, False)
        return found

    def _picked(
        self, client: CommandClient, low: int | None, high: int | None, unfinished: bool, where: Callable[[Job], bool]
    ) -> list[int]:
        wanted = JobFilter(user=self.user, min_job_id=low, max_job_id=high)
        wanted.MergeFrom(self.wanted)
        if unfinished and not wanted.states:  # No need to list a year of finished jobs.
            wanted.states.extend((JobState.JOB_STATE_CREATED, JobState.JOB_STATE_QUEUED, JobState.JOB_STATE_RUNNING))
        return sorted(job.job_id for page in client.job_pages(wanted) for job in page.jobs if where(job))


def pipelines_of(client: CommandClient, jobs: Mapping[int, bool]) -> list[Pipeline]:
    """Each once. A job that is in none is an error if it was named, and is passed over if it was picked."""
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


def one_id(client: CommandClient, text: str) -> int:
    if text == "last":
        for job in client.jobs(user=client.submitter, limit=1):
            return job.job_id
        raise NotFound("there is no job yet, so none is the last. Start one with `batchctl submit`.")
    if "-" in text or not _ID_OR_RANGE.fullmatch(text):
        raise typer.BadParameter(f"{quoted(text)} is not a job's id or `last`.", param_hint="ID")
    return int(text)


def _bounds(text: str) -> tuple[int, int]:
    match = _ID_OR_RANGE.fullmatch(text)
    if match is None or int(match[1]) > int(match[2] or match[1]):
        problem = f"{quoted(text)} is not a job's id, a rising range such as 3-7, or `last`."
        raise typer.BadParameter(problem, param_hint="ID")
    return int(match[1]), int(match[2] or match[1])
