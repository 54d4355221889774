"""Which notices a commit queues. They are stored with their events, so a crash loses neither without the other."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from batchctl.core.controllers.pipelines import Pipeline
from batchctl.core.model.decision import Decision
from batchctl.core.model.events import JobEvent, JobEventType, ServiceEvent, ServiceEventType
from batchctl.core.model.principal import Owned
from batchctl.core.model.records import FailureKind, Job
from batchctl.core.model.transitions import JobState
from batchctl.store.notifiers import Notice, NoticeType, Notifier
from batchctl.store.reader import JobFilter, Reader
from batchctl.store.rows import LARGEST_INTEGER

_REPORTED = (JobEventType.STARTED, JobEventType.ENDED)
_OF_SERVICES = {  # Their failures come as alerts.
    ServiceEventType.READY: NoticeType.STARTED,
    ServiceEventType.ENDED: NoticeType.SUCCEEDED,
    ServiceEventType.REMOVED: NoticeType.CANCELLED,
}
_UNFINISHED = [state for state in JobState if not state.is_final]
_ENDS = [state for state in JobState if state.is_final]


def notices_of(
    decision: Decision, notifiers: dict[str, Notifier], reader: Reader, now: float
) -> Iterator[tuple[Notifier, Notice]]:
    """`reader` has the state before this decision."""
    yield from _of_jobs_and_pipelines(decision, notifiers, reader, now)
    for event in decision.events:
        if type(event) is ServiceEvent and (kind := _OF_SERVICES.get(event.type)):
            notice = Notice("service", kind, event.time, event.user, event.name)
            for job in [decision.jobs[event.job_id]] if event.job_id in decision.jobs else reader.jobs([event.job_id]):
                yield from ((one, notice) for one in _wanting(notifiers, job.policy.notify, job, kind))
    for alert in decision.alerts:
        schedule = alert.name if alert.kind == "schedule" else ""
        # A schedule's alert stands for a job that could not be made.
        names = {*alert.notify, *(_for_all_jobs(notifiers) if schedule else ())}
        notice = Notice(alert.kind, NoticeType.FAILED, now, alert.user, alert.name)
        notice = replace(notice, schedule=schedule, failure=alert.message, failed_attempt=alert.attempt_id)
        yield from ((one, notice) for one in _wanting(notifiers, names, alert, NoticeType.FAILED))


def _of_jobs_and_pipelines(
    decision: Decision, notifiers: dict[str, Notifier], reader: Reader, now: float
) -> Iterator[tuple[Notifier, Notice]]:
    events = [event for event in decision.events if type(event) is JobEvent and event.type in _REPORTED]
    for_all_jobs = _for_all_jobs(notifiers) if events else []
    pipelines: dict[int, tuple[str, ...]] = {}
    for event in events:
        job = decision.jobs[event.job_id]
        names, kind = {*for_all_jobs, *job.policy.notify}, NoticeType.STARTED
        if event.type is JobEventType.ENDED:
            kind = NoticeType(job.state)
            if (place := job.policy.membership) and place.notify:
                pipelines[place.pipeline_id] = place.notify
                names.difference_update(place.notify)
        # A job that was not needed is FAILED only because it never ran.
        if not job.is_unneeded and (wanted := _wanting(_as_asked_by(job, notifiers, names), names, job, kind)):
            notice = _of_job(job, kind, event.time, decision, reader)
            yield from ((one, notice) for one in wanted)
    for pipeline_id, named in pipelines.items():
        if pipeline := _if_ended(pipeline_id, decision, reader):
            notice = _of_pipeline(pipeline, now, decision, reader)
            wanted = _wanting(notifiers, named, pipeline.members[0].job, NoticeType(notice.type))
            yield from ((one, notice) for one in wanted)


def _for_all_jobs(notifiers: dict[str, Notifier]) -> list[str]:
    return [name for name, notifier in notifiers.items() if notifier.all_jobs]


def _as_asked_by(job: Job, notifiers: dict[str, Notifier], names: set[str]) -> dict[str, Notifier]:
    """The job's `notify_on` replaces the `on` of those that it names. It cannot silence one that is for all jobs."""
    if not (asked := tuple(map(NoticeType, job.policy.notify_on))):
        return notifiers
    found = {name: notifiers[name] for name in names & notifiers.keys()}
    for name in found.keys() & job.policy.notify:
        notifier = found[name]
        found[name] = replace(notifier, on=(*asked, *notifier.on) if notifier.all_jobs else asked)
    return found


def _wanting(notifiers: dict[str, Notifier], names: Iterable[str], owned: Owned, kind: NoticeType) -> list[Notifier]:
    return [one for one in map(notifiers.get, set(names)) if one and kind in one.on and one.serves(owned)]


def _of_job(job: Job, kind: NoticeType, time: float, decision: Decision, reader: Reader) -> Notice:
    name, labels = _name_and_labels(job.id, decision, reader)
    notice = Notice("job", kind, time, job.user, name, job.id, job.policy.schedule, labels, {"total": job.total})
    if kind is NoticeType.STARTED:  # A short job has ended in the same commit, which this notice must not say.
        return notice
    return replace(
        notice,
        counts={"total": job.total, "succeeded": job.succeeded, "failed": job.failed, "cancelled": job.cancelled},
        exit_code=job.exit_code,
        failure=job.failure.message if job.failure else "",
        failed_job=job.id if job.failed else None,
    )


def _if_ended(pipeline_id: int, decision: Decision, reader: Reader) -> Pipeline | None:
    changed = {
        job.id: job
        for job in decision.jobs.values()
        if job.policy.membership and job.policy.membership.pipeline_id == pipeline_id
    }
    if not all(job.state.is_final for job in changed.values()):
        return None
    # Asked first, so that the jobs of a long pipeline are not all read each time that one ends.
    unfinished = reader.views(JobFilter(states=_UNFINISHED, pipeline_id=pipeline_id), len(changed) + 1)
    if any(view.job.id not in changed for view in unfinished):
        return None
    stored = {view.job.id: view.job for view in reader.views(JobFilter(pipeline_id=pipeline_id), LARGEST_INTEGER)}
    deleted = [job for job, _ in reader.deleted.of_pipeline(pipeline_id)]
    pipeline = Pipeline.from_jobs(pipeline_id, (stored | changed).values(), deleted)
    return pipeline if pipeline.state.is_final else None


def _of_pipeline(pipeline: Pipeline, now: float, decision: Decision, reader: Reader) -> Notice:
    jobs = [member.job for member in (*pipeline.members, *pipeline.deleted) if not member.is_unneeded]
    states = Counter(job.state for job in jobs)
    counts = {"total": len(jobs), **{str(state): states[state] for state in _ENDS}}
    first = pipeline.members[0].job
    kind = NoticeType(pipeline.state)
    notice = Notice("pipeline", kind, now, first.user, "", pipeline.id, first.policy.schedule, counts=counts)
    if (cause := _first_to_fail(jobs)) and cause.failure:
        name, _ = _name_and_labels(cause.id, decision, reader)
        which = f"job {cause.id} ({name})" if name else f"job {cause.id}"
        failed_job = cause.id if cause.failed else None
        return replace(notice, failure=f"{which}: {cause.failure.message}", failed_job=failed_job)
    return notice


def _first_to_fail(jobs: Collection[Job]) -> Job | None:
    """Jobs that failed only because a dependency did are left out."""
    return next((job for job in jobs if job.failure and job.failure.kind is not FailureKind.DEPENDENCY), None)


def _name_and_labels(job_id: int, decision: Decision, reader: Reader) -> tuple[str, dict[str, str]]:
    submission = decision.submissions.get(job_id)
    known = decision.specs.get(job_id) or (submission.spec if submission else reader.view(job_id))
    return (known.name, dict(known.labels)) if known else ("", {})
