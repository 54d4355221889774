"""The live jobs, which change only through `put_job`, `put_attempt` and `prefetch_job`.

Those keep the slots, the ledger, the dependents and the index in line with the records. So a state that is loaded from
the store equals the one that was lost, except for the reservations, whose turn it is, and how long tasks have taken.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from batchctl.core.model.cluster import Cluster, Drain
from batchctl.core.model.decision import Decision, Stop
from batchctl.core.model.declared import Declared, Limit, Pool, Schedule, Service
from batchctl.core.model.events import JobEvent, JobEventType, TaskEvent, TaskEventType
from batchctl.core.model.records import Attempt, AttemptId, Failure, Job, JobKind, RecentUse, Slot, StopReason
from batchctl.core.model.transitions import JOB_MOVES, TASK_MOVES, TaskState, check_move
from batchctl.core.state.dependents import Dependents
from batchctl.core.state.fair_share import FairShare
from batchctl.core.state.job_index import JobIndex
from batchctl.core.state.ledger import Ledger
from batchctl.core.state.limits import Limits
from batchctl.core.state.live import LiveJob, LiveSlot, RecentJobs, Workload
from batchctl.core.state.queue import Cause, Queue
from batchctl.core.state.reservations import Reservation, Reservations
from batchctl.core.state.schedules import LiveSchedules
from batchctl.core.state.services import LiveServices, note_attempt
from batchctl.core.state.slots import Slots
from batchctl.errors import NotFound, quoted
from batchctl.spec.indexes import IndexSet
from batchctl.spec.spec import Submission

# Cached, because every attempt is compared with these many times, and looking up an enum's member is slow.
_PENDING, _ASSIGNED, _RUNNING = TaskState.PENDING, TaskState.ASSIGNED, TaskState.RUNNING
_SUCCEEDED, _FAILED, _BATCH = TaskState.SUCCEEDED, TaskState.FAILED, JobKind.BATCH


class LiveRecords(Struct, frozen=True):
    """What a new server reads from the store to continue where the last one stopped."""

    last_job_id: int = 0
    jobs: list[Job] = []
    subsets: dict[int, IndexSet] = {}  # of the jobs that retry others
    # The unfinished ones, and those from their job's `next_task` on.
    attempts: list[Attempt] = []
    totals: dict[str, int] = {}
    drains: dict[str, Drain] = {}
    last_internal_id: int = 0
    pools: list[Pool] = []
    schedules: list[Schedule] = []
    services: list[Service] = []
    limits: dict[str, Limit] = {}
    recent_use: dict[str, RecentUse] = {}
    prefetched_jobs: dict[int, Slot] = {}


class Intake(Struct):
    """What a controller needs from outside `core` in order to submit a job."""

    read_submission: Callable[[int], Submission] = dict[int, Submission]().__getitem__  # of an earlier decision's job
    # The latest attempts of a job's tasks, or of one, as earlier decisions have left them.
    read_attempts: Callable[[int, int | None], list[Attempt]] = lambda job_id, index: []
    # Given the numbers of live and of new jobs, it raises if the server's settings allow no more.
    check_submission_limits: Callable[[int, int], None] = lambda live, new: None


class Changes(Struct):
    """What has happened to one of a controller's objects, and cannot be read from the live jobs."""

    ended: list[Attempt] = []  # in the order of their reports
    start_failure: Failure | None = None  # why the scheduler can start no task of the object's own job


class State:
    def __init__(
        self,
        cluster: Cluster,
        records: LiveRecords,
        reservation_timeout: float = math.inf,
        half_life: float | None = None,
        default_timeout: float | None = None,
        needs_os_users: bool = False,
    ) -> None:
        """With `needs_os_users`, a job that has none starts no task."""
        self._needs_os_users = needs_os_users
        self.by = ""  # the user whose input is being applied, for its events
        self.decision = Decision()
        self.intake = Intake()

        self.cluster = cluster
        self.asked_drains = dict(records.drains)
        self.drains: dict[str, Drain] = {}  # those, and the engine's own
        self.ledger = Ledger(records.totals)
        self.limits = Limits(self.ledger, records.limits, default_timeout)
        self.fair_share = FairShare(self.ledger, half_life, records.recent_use)
        self.reservations = Reservations(self.ledger, reservation_timeout, now=0)  # of the last dispatch
        self.slots = Slots(self.ledger, self.fair_share)

        self.last_job_id = records.last_job_id
        self.last_internal_id = records.last_internal_id
        self.live: dict[int, LiveJob] = {}
        self.prefetched_jobs: dict[int, LiveJob] = {}
        self.recent_jobs: dict[Workload, RecentJobs] = {}  # by the time of their last end
        self._index = JobIndex(Queue(self.fair_share.share_of, self.limits), self.slots.workers_held.__getitem__)
        self._changed: dict[int, LiveJob] = {}  # since the index was brought up to date

        self.pools = {pool.name: pool for pool in records.pools}
        self.schedules = LiveSchedules(records.schedules)
        self.services = LiveServices(records.services)
        self.dependents = Dependents()
        self.ended_with_follow_ups: deque[Job] = deque()
        self._changes: defaultdict[JobKind, defaultdict[str, Changes]] = defaultdict(lambda: defaultdict(Changes))

        self.update_nodes()
        self._load(records)

    @property
    def index(self) -> JobIndex:
        """Ask for it again after a change to a job."""
        self._reindex()
        return self._index

    @property
    def queue(self) -> Queue:
        self._reindex()
        return self._index.queue

    def submission(self, job_id: int) -> Submission:
        submission = self.decision.submissions.get(job_id) or self.intake.read_submission(job_id)
        return replace(submission, spec=self.decision.specs.get(job_id, submission.spec))

    def live_job(self, job_id: int) -> Job | None:
        return live.job if (live := self.live.get(job_id)) else None

    def jobs_needing(self, service: str) -> list[int]:
        self._reindex()
        return list(self.services.named(service).jobs)

    @property
    def has_changed_services(self) -> bool:
        """Whether a service or its jobs have changed since its controller last ran."""
        self._reindex()
        return bool(self.services.changed)

    def pool(self, name: str, field: str = "name") -> Pool:
        if name not in self.pools:
            raise NotFound(f"there is no pool {quoted(name)}. `batchctl pool ls` lists them.", field=field)
        return self.pools[name]

    def changes_for(self, job: Job) -> Changes | None:
        """Where the controller that has to know about this job will look, if there is one."""
        if job.kind is not _BATCH:
            return self._changes[job.kind][job.owner]
        return self._changes[JobKind.POOL][job.policy.pool] if job.policy.pool else None

    def take_changes(self, kind: JobKind) -> Mapping[str, Changes]:
        """By name, for the objects whose record, jobs or nodes have changed since the last call."""
        self._reindex()
        return self._changes.pop(kind, {})

    def update_nodes(self) -> None:
        """After a change to the cluster or the drains."""
        self.drains = dict(self.asked_drains)
        for name, node in self.cluster.nodes.items():
            if node.drain:
                self.drains[name] = min(node.drain, self.drains.get(name, node.drain), key=_by_deadline)
        changed, has_new_layout = self.ledger.set_nodes(self.cluster.nodes, draining=self.drains)
        for name in changed:
            self._index.queue.wake((Cause.NODE, name))
        if has_new_layout:
            self._index.queue.wake(Cause.LAYOUT)
            self.services.changed |= dict.fromkeys(service.record.name for service in self.services)
            for pool in self.pools.values() if self.live else ():
                self.touch(self.live[pool.job_id])
        self._index.queue.rerank_users()

    def take_decision(self) -> Decision:
        decision, self.decision = self.decision, Decision()
        decision.recent_use = self.fair_share.take_worth_storing()
        return decision

    def attempt_on_node(self, attempt_id: AttemptId) -> Attempt | None:
        live = self.live.get(attempt_id.job_id)
        attempt = (live.prefetched or live.on_nodes.get(attempt_id.task_index)) if live else None
        return attempt if attempt and attempt.id == attempt_id else None

    def attempts_on_nodes(self) -> list[AttemptId]:
        """With those of prefetched jobs."""
        return [attempt_id for slot in self.slots for attempt_id in slot.queue]

    def reservations_before(self, job: Job) -> list[Reservation]:
        """The reservations of the jobs that are ahead of this one."""
        rank_of = self.queue.rank_of
        others = (one for one in self.reservations.made if one.live.job.id != job.id)
        return [one for one in others if rank_of(one.live.job) < rank_of(job)]

    def new_job_id(self, kind: JobKind) -> int:
        """Internal jobs count down from -1, so that they leave no gaps in the ids that users see."""
        if kind is JobKind.BATCH:
            self.last_job_id += 1
            return self.last_job_id
        self.last_internal_id -= 1
        return self.last_internal_id

    def admit(self, job: Job, indexes: IndexSet) -> LiveJob:
        """Makes a job live, or starts it over with other tasks and dependencies while it has no attempt."""
        was_queued = job.id in self.live and self.live[job.id].is_queued
        live = self.live[job.id] = self._changed[job.id] = LiveJob(job, indexes)
        live.is_queued = was_queued
        live.lacks_os_user = self._needs_os_users and job.os_user is None
        if job.policy.after:
            self.dependents.add(live, self.live)
        if job.policy.singleton_name:
            self.add_to_singleton_queue(live)
        if job.policy.needs:
            live.needs = self.services.needed_by(job.policy)
        if job.policy.schedule:
            live.is_behind = self.schedules.add_job(job) is not None
        return live

    def add_to_singleton_queue(self, live: LiveJob) -> None:
        for job_id in self.dependents.join_singleton_queue(live):
            self.touch(self.live[job_id])

    def latest_attempts(self, job_id: int, only: int | None) -> list[Attempt]:
        """Of the job's tasks that have any, or of one. It may read the store."""
        attempts = [*self.intake.read_attempts(job_id, only), *self.decision.attempts_of(job_id, only)]
        return list({attempt.id.task_index: attempt for attempt in sorted(attempts, key=lambda one: one.id)}.values())

    def touch(self, live: LiveJob) -> None:
        """Marks the job as changed when no record did, for the queue, the timers and the controllers."""
        self._changed[live.job.id] = live

    def put_job(self, job: Job) -> None:
        live = self.live[job.id]
        check_move(JOB_MOVES, live.job.state, job.state)
        if job.started_at != live.job.started_at:
            self.dependents.note_started(job)
        live.job = self.decision.jobs[job.id] = job
        self._changed[job.id] = live
        if job.state.is_final:
            self._remove(live)

    def put_declared(self, record: Declared) -> None:
        match record:
            case Service():
                self.services.put(record)
                self.decision.services[record.name] = record
            case Schedule():
                old = self.schedules.by_name.get(record.name)
                if record.last_fire and not (old and old.last_fire is record.last_fire):
                    self.decision.fires.append((record.id, record.last_fire))
                self.schedules.put(record)
                self.decision.schedules[record.id] = record
            case Pool():
                self.pools[record.name] = self.decision.pools[record.job_id] = record

    def put_attempt(self, attempt: Attempt) -> None:
        job_id, index, _ = attempt.id
        live = self._changed[job_id] = self.live[job_id]
        old = live.on_nodes.get(index) or live.pending.get(index)
        check_move(TASK_MOVES, old.state if old else _PENDING, attempt.state)
        job = live.job
        if old is None:
            if index == job.next_task:
                job = replace(job, next_task=live.task_after(index))
            elif index > job.next_task:
                live.skip(index)
        self._move(live, old, attempt)
        self.decision.attempts[attempt.id] = attempt
        if attempt.state is not _ASSIGNED and attempt.state is not _PENDING:
            job = _counted(job, old, attempt)
            self.dependents.note_attempt(job, attempt)
        live.job = self.decision.jobs[job_id] = job

    def prefetch_job(self, live: LiveJob, record: Slot, now: float) -> Attempt:
        """Puts a one-task job at the end of a slot. All that is stored of this is which slot it is."""
        job = live.job
        live.prefetched = Attempt(AttemptId(job.id, job.next_task, 0), slot=record, assigned_at=now, is_prefetched=True)
        self.slots.append(record, live, live.prefetched)
        self.prefetched_jobs[job.id] = self._changed[job.id] = live
        self.decision.prefetched_jobs[job.id] = record
        return live.prefetched

    def take_prefetched(self, live: LiveJob, has_begun: bool) -> LiveSlot:
        """Ends the job's wait in its slot. If it has begun, it keeps its place there for `put_attempt`."""
        attempt, live.prefetched = live.prefetched, None
        assert attempt
        assert attempt.slot
        self._changed[live.job.id] = self.prefetched_jobs.pop(live.job.id)
        self.decision.prefetched_jobs[live.job.id] = None
        slot = self.slots[attempt.slot]
        if not has_begun:
            self._remove_from_slot(slot, attempt.id)
        return slot

    def stop_attempt(self, attempt: Attempt, reason: StopReason, by: str | None = None) -> None:
        """Orders the stop and records why. An earlier reason stays."""
        self.put_attempt(attempt if attempt.stop_reason else replace(attempt, stop_reason=reason, stopped_by=by))
        self.decision.orders.append(Stop(attempt.id))

    def emit_job_event(self, kind: JobEventType, job: Job, now: float, message: str = "") -> None:
        if not job.is_internal:
            self.decision.events.append(JobEvent.of(kind, job, now, message, self.by))

    def emit_task_event(
        self, kind: TaskEventType, attempt: Attempt, now: float, message: str = "", delay: int = 0
    ) -> None:
        if (job := self.live[attempt.id.job_id].job).kind is _BATCH:
            self.decision.events.append(TaskEvent.of(kind, job, attempt, now, message, delay, self.by))

    def _load(self, records: LiveRecords) -> None:
        for job in sorted(records.jobs, key=lambda job: job.id):
            self.admit(job, records.subsets.get(job.id) or job.policy.indexes)
        for attempt in records.attempts:
            live = self.live[attempt.id.job_id]
            self._move(live, None, attempt)
            if attempt.id.task_index >= live.job.next_task:
                live.skip(attempt.id.task_index)
            if attempt.state.is_on_node:
                live.await_confirmation(attempt.id.task_index)
        for job_id, record in sorted(records.prefetched_jobs.items()):
            self.prefetch_job(live := self.live[job_id], record, now=0)
            self.slots.shared[self.slots[record]] = live.job.user, live.job.os_user, live.job.policy.shape
        for slot in self.slots:
            slot.is_sealed = True  # The runner of an earlier server takes no new work.
        for live in self.live.values():
            for dependency in [one for some in live.awaited.values() for one in some]:
                if self.live[dependency.job_id].has_settled(dependency):
                    live.settle(dependency)
            if self.cluster.is_fixed and not live.job.policy.pool:
                live.is_oversized = self.ledger.exceeds_nodes(live.job.policy) is not None
        self.decision = Decision()  # All this is stored already.

    def _remove(self, live: LiveJob) -> None:
        job = live.job
        del self.live[job.id]
        self.dependents.note_ended(job)
        for next_id in self.dependents.leave_singleton_queue(job) if live.singleton_queue else ():
            self.touch(self.live[next_id])
        for next_id in self.schedules.remove_job(job) if job.policy.schedule else ():
            self.live[next_id].is_behind = False
            self.touch(self.live[next_id])
        if job.policy.has_follow_up:
            self.ended_with_follow_ups.append(job)
        if job.is_internal:
            self.decision.deleted.add(job.id)

    def _move(self, live: LiveJob, old: Attempt | None, new: Attempt) -> None:
        """Takes the attempt from where its old record had it, and puts it where the new one does."""
        index = new.id.task_index
        if live.needs:
            note_attempt(live.needs, new)
        if old and new.state is _RUNNING and new.slot is old.slot:
            live.on_nodes[index] = new
            return
        if old and old.state is _PENDING:
            live.remove_pending(index)
        elif old and old.slot and (not new.state.is_on_node or new.slot != old.slot):
            slot = live.slots[old.slot]
            slot.used_until = new.ended_at or slot.used_until
            self._remove_from_slot(slot, old.id)
            live.note_left(slot, index)
        if new.state is _PENDING:
            live.add_pending(new)
        elif new.slot and new.state.is_on_node:
            live.note_entered(self.slots.append(new.slot, live, new), new)

    def _remove_from_slot(self, slot: LiveSlot, attempt_id: AttemptId) -> None:
        self.slots.remove(slot, attempt_id)
        # Also if the slot stays: a job that prefetches gives its slots up only for a job that is not parked.
        if (queue := self._index.queue).has_parked and not slot.record.worker:
            queue.wake((Cause.NODE, slot.record.node))
            for name, _ in slot.shape.named:
                queue.wake((Cause.NAMED_RESOURCE, name))

    def _reindex(self) -> None:
        while self._changed:
            _, live = self._changed.popitem()
            self.changes_for(live.job)  # Even an empty entry makes its controller run.
            if live.needs or live.job.policy.membership:
                self.services.note_job(live.job, live.needs, is_active=bool(live.on_nodes) or live.may_start_tasks)
            self._index.update(live)


def _by_deadline(drain: Drain) -> tuple[bool, float]:
    return drain.deadline is None, drain.deadline or 0


def _counted(job: Job, old: Attempt | None, new: Attempt) -> Job:
    """For an attempt that runs or has ended."""
    running, setting_up = job.running, job.setting_up
    if old and old.state is _RUNNING:
        running, setting_up = running - 1, setting_up - (old.set_up_at is None)
    if new.state is _RUNNING:
        return replace(job, running=running + 1, setting_up=setting_up + (new.set_up_at is None))
    if new.is_retried:
        return replace(job, running=running, setting_up=setting_up, retried=job.retried + 1)
    if new.state is _SUCCEEDED:
        return replace(job, running=running, setting_up=setting_up, succeeded=job.succeeded + 1)
    if new.state is _FAILED:
        return replace(job, running=running, setting_up=setting_up, failed=job.failed + 1)
    return replace(job, running=running, setting_up=setting_up, cancelled=job.cancelled + 1)
