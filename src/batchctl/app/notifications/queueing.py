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
    """Each notice of this decision, with the notifier that gets it. `reader` has the state before the decision."""
    job_events = [event for event in decision.events if type(event) is JobEvent and event.type in _REPORTED]
    if job_events:
        yield from _about_jobs(job_events, decision, notifiers, reader)
        yield from _about_pipelines(job_events, decision, notifiers, reader, now)
    yield from _about_services(decision, notifiers, reader)
    yield from _about_alerts(decision, notifiers, now)


def _about_jobs(
    events: list[JobEvent], decision: Decision, notifiers: dict[str, Notifier], reader: Reader
) -> Iterator[tuple[Notifier, Notice]]:
    for_all_jobs = _names_for_all_jobs(notifiers)
    for event in events:
        job = decision.jobs[event.job_id]
        if job.is_unneeded:  # It is FAILED only because it never ran.
            continue
        names = {*for_all_jobs, *job.policy.notify}
        kind = NoticeType.STARTED
        if event.type is JobEventType.ENDED:
            kind = NoticeType(job.state)
            if job.policy.membership:  # These notifiers get one notice for the whole pipeline instead.
                names.difference_update(job.policy.membership.notify)
        if recipients := [one for one in _serving(notifiers, names, job) if _wants(one, kind, job)]:
            notice = _of_job(job, kind, event.time, decision, reader)
            yield from ((notifier, notice) for notifier in recipients)


def _about_pipelines(
    events: list[JobEvent], decision: Decision, notifiers: dict[str, Notifier], reader: Reader, now: float
) -> Iterator[tuple[Notifier, Notice]]:
    names_by_pipeline: dict[int, tuple[str, ...]] = {}
    for event in events:
        membership = decision.jobs[event.job_id].policy.membership
        if event.type is JobEventType.ENDED and membership and membership.notify:
            names_by_pipeline[membership.pipeline_id] = membership.notify
    for pipeline_id, names in names_by_pipeline.items():
        if pipeline := _if_ended(pipeline_id, decision, reader):
            notice = _of_pipeline(pipeline, now, decision, reader)
            yield from _addressed(notice, _serving(notifiers, names, pipeline.members[0].job))


def _about_services(
    decision: Decision, notifiers: dict[str, Notifier], reader: Reader
) -> Iterator[tuple[Notifier, Notice]]:
    for event in decision.events:
        if type(event) is not ServiceEvent or event.type not in _OF_SERVICES:
            continue
        job = decision.jobs.get(event.job_id) or next(iter(reader.jobs([event.job_id])), None)
        if job:
            notice = Notice("service", _OF_SERVICES[event.type], event.time, event.user, event.name)
            yield from _addressed(notice, _serving(notifiers, job.policy.notify, job))


def _about_alerts(decision: Decision, notifiers: dict[str, Notifier], now: float) -> Iterator[tuple[Notifier, Notice]]:
    for alert in decision.alerts:
        names = set(alert.notify)
        notice = Notice(alert.kind, NoticeType.FAILED, now, alert.user, alert.name)
        notice = replace(notice, failure=alert.message, failed_attempt=alert.attempt_id)
        if alert.kind == "schedule":  # It stands for a job that could not be made.
            names.update(_names_for_all_jobs(notifiers))
            notice = replace(notice, schedule=alert.name)
        yield from _addressed(notice, _serving(notifiers, names, alert))


def _names_for_all_jobs(notifiers: dict[str, Notifier]) -> list[str]:
    return [name for name, notifier in notifiers.items() if notifier.all_jobs]


def _serving(notifiers: dict[str, Notifier], names: Iterable[str], owned: Owned) -> list[Notifier]:
    """Those of the named notifiers that still exist, and may report on what this owner has."""
    return [notifiers[name] for name in set(names) if name in notifiers and notifiers[name].serves(owned)]


def _addressed(notice: Notice, notifiers: list[Notifier]) -> list[tuple[Notifier, Notice]]:
    return [(notifier, notice) for notifier in notifiers if notice.type in notifier.on]


def _wants(notifier: Notifier, kind: NoticeType, job: Job) -> bool:
    """A job's `notify_on` replaces the `on` of the notifiers that it names. It cannot silence one for all jobs."""
    if job.policy.notify_on and notifier.name in job.policy.notify:
        return kind in job.policy.notify_on or (notifier.all_jobs and kind in notifier.on)
    return kind in notifier.on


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
