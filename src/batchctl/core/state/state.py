"""The unfinished jobs and the declared objects, in memory.

Records change only through `put_job`, `put_attempt` and `put_declared`, which add them to the next `Decision` and
update the slots, the ledger and the indexes. So a state that is loaded from the store equals the one that was lost,
except for the reservations, whose turn it is, and how long tasks have taken.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from itertools import chain
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from batchctl.core.model.cluster import Cluster, Drain
from batchctl.core.model.decision import Decision, LiveRecords, Lookups, Stop
from batchctl.core.model.declared import Declared, Pool, Schedule, Service
from batchctl.core.model.events import JobEvent, JobEventType, TaskEvent, TaskEventType
from batchctl.core.model.records import Attempt, AttemptId, Failure, Job, JobKind, Slot, StopReason
from batchctl.core.model.transitions import JOB_MOVES, TASK_MOVES, TaskState, check_move
from batchctl.core.state.dependents import Dependents
from batchctl.core.state.fair_share import FairShare
from batchctl.core.state.job_index import JobIndex
from batchctl.core.state.ledger import Ledger
from batchctl.core.state.limits import Limits
from batchctl.core.state.live import LiveJob, LiveSlot, RecentJobs, Workload
from batchctl.core.state.queue import Queue, WakeCause
from batchctl.core.state.reservations import Reservation, Reservations
from batchctl.core.state.schedules import LiveSchedules
from batchctl.core.state.services import LiveServices, note_attempt
from batchctl.core.state.slots import Slots
from batchctl.errors import NotFound, quoted
from batchctl.spec.indexes import IndexSet
from batchctl.spec.spec import Submission

# Cached, because every attempt is compared with these many times, and looking up an enum's member is slow.
_PENDING, _ASSIGNED, _RUNNING = TaskState.PENDING, TaskState.ASSIGNED, TaskState.RUNNING
_BATCH = JobKind.BATCH


_Declared = TypeVar("_Declared", bound=Declared)


class Changes(Struct):
    """What has happened to a pool or a service since its controller last ran, and the live jobs no longer show."""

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
        lookups: Lookups | None = None,
    ) -> None:
        """With `needs_os_users`, a job that has no OS user starts no task."""
        self._needs_os_users = needs_os_users
        self.lookups = lookups or Lookups()
        self.by = ""  # the user whose input is being applied, for its events
        self.decision = Decision()

        # Capacity, and who holds it.
        self.cluster = cluster
        self.asked_drains = dict(records.drains)  # by administrators
        self.drains: dict[str, Drain] = {}  # those, and the ones that the engine has begun
        self.ledger = Ledger(records.totals)
        self.limits = Limits(self.ledger, records.limits, default_timeout)
        self.fair_share = FairShare(self.ledger, half_life, records.recent_use)
        self.reservations = Reservations(self.ledger, reservation_timeout, now=0)  # of the last dispatch
        self.slots = Slots(self.ledger, self.fair_share)

        # Jobs.
        self.last_job_id = records.last_job_id
        self.last_internal_id = records.last_internal_id
        self.live: dict[int, LiveJob] = {}
        self.prefetched_jobs: dict[int, LiveJob] = {}
        self.recent_jobs: dict[Workload, RecentJobs] = {}  # in the order of their last end
        self._index = JobIndex(Queue(self.fair_share.share_of, self.limits), self.slots.workers_held)
        self._changed: dict[int, LiveJob] = {}  # the jobs that have changed since the index was last updated

        # What the controllers look after.
        self._declared: defaultdict[type, dict[str, Any]] = defaultdict(dict)
        self.pools = self.declared(Pool)
        self.schedules = LiveSchedules(self.declared(Schedule))
        self.services = LiveServices()
        self.dependents = Dependents()
        self.ended_with_follow_ups: deque[Job] = deque()
        self._changes: defaultdict[JobKind, defaultdict[str, Changes]] = defaultdict(lambda: defaultdict(Changes))

        self._load(records)

    def take_decision(self) -> Decision:
        """Returns all that has changed since the last call."""
        decision, self.decision = self.decision, Decision()
        decision.recent_use = self.fair_share.take_worth_storing()
        return decision

    # Changing jobs and attempts

    def new_job_id(self, kind: JobKind) -> int:
        """Internal jobs count down from -1, so that they leave no gaps in the ids that users see."""
        if kind is JobKind.BATCH:
            self.last_job_id += 1
            return self.last_job_id
        self.last_internal_id -= 1
        return self.last_internal_id

    def admit(self, job: Job, indexes: IndexSet) -> LiveJob:
        """Makes a job live. A job that has no attempt yet may be admitted again, with other tasks and dependencies."""
        live = LiveJob(job, indexes)
        live.is_queued = job.id in self.live and self.live[job.id].is_queued
        live.lacks_os_user = self._needs_os_users and job.os_user is None
        self.live[job.id] = self._changed[job.id] = live
        if job.policy.after:
            self.dependents.add(live, self.live)
        if job.policy.singleton_name:
            self.add_to_singleton_queue(live)
        if job.policy.needs:
            live.services = self.services.needed_by(job.policy)
        if job.policy.schedule:
            self.schedules.add_job(job)
            live.awaits_earlier_run = self.schedules.run_ahead_of(job) is not None
        return live

    def put_job(self, job: Job) -> None:
        """Stores the job's new record. A job in a final state leaves memory."""
        live = self.live[job.id]
        check_move(JOB_MOVES, live.job.state, job.state)
        if job.started_at != live.job.started_at:
            self.dependents.note_started(job)
        live.job = self.decision.jobs[job.id] = job
        self._changed[job.id] = live
        if job.state.is_final:
            self._remove(live)

    def put_attempt(self, attempt: Attempt) -> None:
        """Stores the attempt's new record, moves it into or out of its slot, and updates its job's counts."""
        job_id, index, _ = attempt.id
        live = self._changed[job_id] = self.live[job_id]
        old = live.on_nodes.get(index) or live.pending.get(index)
        check_move(TASK_MOVES, old.state if old else _PENDING, attempt.state)
        job = live.job
        if old is None:  # It is new, and may be the first attempt of an untried task.
            if index == job.next_task:
                job = replace(job, next_task=live.task_after(index))
            elif index > job.next_task:
                live.skip(index)
        self._move(live, old, attempt)
        self.decision.attempts[attempt.id] = attempt
        if attempt.state is not _ASSIGNED and attempt.state is not _PENDING:
            job = job.counting(old, attempt)
            if job_id in self.dependents.by_task:
                self.dependents.note_attempt(job, attempt)
        live.job = self.decision.jobs[job_id] = job

    def stop_attempt(self, attempt: Attempt, reason: StopReason, by: str | None = None) -> None:
        """Orders the engine to stop the attempt, and records why, unless it has a reason already."""
        self.put_attempt(attempt if attempt.stop_reason else replace(attempt, stop_reason=reason, stopped_by=by))
        self.decision.orders.append(Stop(attempt.id))

    def stop_slot(self, slot: LiveSlot, reason: StopReason, by: str | None = None) -> None:
        """Stops all attempts in the slot: the last first, or the stop of one would start the next."""
        for attempt in reversed(slot.attempts()):
            self.stop_attempt(attempt, reason, by)

    def emit_job_event(self, kind: JobEventType, job: Job, now: float, message: str = "") -> None:
        if job.kind is _BATCH:
            self.decision.events.append(JobEvent.about(job, kind, now, message, self.by))

    def emit_task_event(
        self, kind: TaskEventType, attempt: Attempt, now: float, message: str = "", delay: int = 0
    ) -> None:
        job = self.live[attempt.id.job_id].job
        if job.kind is _BATCH:
            self.decision.events.append(TaskEvent.about(attempt, job, kind, now, message, delay, self.by))

    def mark_changed(self, live: LiveJob) -> None:
        """Has the queue, the timers and the controllers look at the job again, though none of its records changed."""
        self._changed[live.job.id] = live

    def add_to_singleton_queue(self, live: LiveJob) -> None:
        for job_id in self.dependents.join_singleton_queue(live):
            self.mark_changed(self.live[job_id])

    def prefetch_job(self, live: LiveJob, record: Slot, now: float) -> Attempt:
        """Puts a one-task job at the end of a slot. Only the slot is stored, and the attempt is not."""
        job = live.job
        live.prefetched = Attempt(AttemptId(job.id, job.next_task, 0), slot=record, assigned_at=now, is_prefetched=True)
        self.slots.append(record, live, live.prefetched)
        self.prefetched_jobs[job.id] = self._changed[job.id] = live
        self.decision.prefetched_jobs[job.id] = record
        return live.prefetched

    def take_prefetched(self, live: LiveJob, *, has_begun: bool) -> LiveSlot:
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

    # Reading jobs and attempts

    @property
    def index(self) -> JobIndex:
        """The index is updated when this is read, so do not keep it across a change to a job."""
        if self._changed:
            self.update_index()
        return self._index

    @property
    def queue(self) -> Queue:
        return self.index.queue

    def update_index(self) -> None:
        """Brings the index, and each service's lists of jobs, in line with the jobs that have changed."""
        while self._changed:
            _, live = self._changed.popitem()
            self.changes_for(live.job)  # Even an empty entry makes the pool's or the service's controller run.
            if live.services or live.job.policy.membership:
                self.services.note_job(live.job, live.services, is_active=bool(live.on_nodes) or live.may_start_tasks)
            self._index.update(live)

    def live_job(self, job_id: int) -> Job | None:
        live = self.live.get(job_id)
        return live.job if live else None

    def submission(self, job_id: int) -> Submission:
        """The job's submission, with its latest spec. This may read the store."""
        submission = self.decision.submissions.get(job_id) or self.lookups.read_submission(job_id)
        return replace(submission, spec=self.decision.specs.get(job_id, submission.spec))

    def attempt_on_node(self, attempt_id: AttemptId) -> Attempt | None:
        """None if the attempt has ended, or has not been sent to a node."""
        live = self.live.get(attempt_id.job_id)
        if live is None:
            return None
        attempt = live.prefetched or live.on_nodes.get(attempt_id.task_index)
        return attempt if attempt and attempt.id == attempt_id else None

    def attempts_on_nodes(self) -> list[AttemptId]:
        """Every attempt that has been sent to a node and has not ended, with those of prefetched jobs."""
        return [attempt_id for slot in self.slots for attempt_id in slot.queue]

    def reservations_before(self, job: Job) -> list[Reservation]:
        """The reservations of the jobs that are ahead of this one in the queue."""
        rank_of = self.queue.rank_of
        return [made for made in self.reservations.made if rank_of(made.live.job) < rank_of(job)]

    # Declared objects and their controllers

    def declared(self, kind: type[_Declared]) -> dict[str, _Declared]:
        """The objects of one class, by name."""
        return self._declared[kind]

    def put_declared(self, record: Declared) -> None:
        self._declared[type(record)][record.name] = record
        self.decision.declared[type(record), record.key] = record
        if isinstance(record, Service):
            self.services.put(record)
        elif isinstance(record, Schedule):
            self.schedules.put(record)

    def remove_declared(self, record: Declared) -> None:
        del self._declared[type(record)][record.name]
        self.decision.declared[type(record), record.key] = None
        if isinstance(record, Service):
            self.services.remove(record.name)
        elif isinstance(record, Schedule):
            self.schedules.remove(record.name)

    def pool(self, name: str, field: str = "name") -> Pool:
        if name not in self.pools:
            raise NotFound(f"there is no pool {quoted(name)}. `batchctl pool ls` lists them.", field=field)
        return self.pools[name]

    def jobs_needing(self, service: str) -> list[int]:
        self.update_index()
        return list(self.services.named(service).jobs)

    @property
    def has_changed_services(self) -> bool:
        """Whether a service or its jobs have changed since its controller last ran."""
        self.update_index()
        return bool(self.services.changed)

    def changes_for(self, job: Job) -> Changes | None:
        """The entry of the pool or service that owns or runs this job. Asking for it makes that controller run."""
        if job.kind is not _BATCH:
            return self._changes[job.kind][job.owner]
        if job.policy.pool:
            return self._changes[JobKind.POOL][job.policy.pool]
        return None

    def take_changes(self, kind: JobKind) -> Mapping[str, Changes]:
        """By name, the entries of the objects whose record, jobs or nodes have changed since the last call."""
        self.update_index()
        return self._changes.pop(kind, {})

    def update_nodes(self) -> None:
        """Brings the ledger and the queue in line with `cluster` and `asked_drains`."""
        self.drains = dict(self.asked_drains)
        for name, node in self.cluster.nodes.items():
            if node.drain:
                self.drains[name] = node.drain.or_earlier(self.drains.get(name))
        changed, has_new_layout = self.ledger.set_nodes(self.cluster.nodes, draining=self.drains)
        for name in changed:
            self._index.queue.wake((WakeCause.NODE, name))
        if has_new_layout:
            self._index.queue.wake(WakeCause.LAYOUT)
            self.services.changed |= dict.fromkeys(self.declared(Service))
            for pool in self.pools.values():
                self.mark_changed(self.live[pool.job_id])
        self._index.queue.rerank_users()

    # What is derived from the records

    def _move(self, live: LiveJob, old: Attempt | None, new: Attempt) -> None:
        """Takes the attempt out of the pending ones or out of its slot, and puts it where its new record says."""
        index = new.id.task_index
        if live.services:
            note_attempt(live.services, new)
        if old and new.state is _RUNNING and new.slot is old.slot:
            live.on_nodes[index] = new
            return
        if old and old.state is _PENDING:
            live.remove_pending(index)
        elif old and old.slot and (not new.state.is_on_node or new.slot != old.slot):
            slot = live.slots[old.slot]
            slot.used_until = new.ended_at or slot.used_until
            self._remove_from_slot(slot, old.id)
            live.remove_from_node(slot, index)
        if new.state is _PENDING:
            live.add_pending(new)
        elif new.slot and new.state.is_on_node:
            live.add_to_node(self.slots.append(new.slot, live, new), new)

    def _remove_from_slot(self, slot: LiveSlot, attempt_id: AttemptId) -> None:
        self.slots.remove(slot, attempt_id)
        # Wake parked jobs even if the slot stays open: a job that prefetches gives way only to jobs that are awake.
        queue = self._index.queue
        if queue.has_parked and not slot.record.worker:
            queue.wake((WakeCause.NODE, slot.record.node))
            for name, _ in slot.shape.named:
                queue.wake((WakeCause.NAMED_RESOURCE, name))

    def _remove(self, live: LiveJob) -> None:
        """Forgets a job that has ended, and releases the jobs that waited for it."""
        job = live.job
        del self.live[job.id]
        self.dependents.note_ended(job)
        if live.singleton_queue:
            for next_id in self.dependents.leave_singleton_queue(job):
                self.mark_changed(self.live[next_id])
        if job.policy.schedule:
            for next_id in self.schedules.remove_job(job):
                self.live[next_id].awaits_earlier_run = False
                self.mark_changed(self.live[next_id])
        if job.policy.has_follow_up:
            self.ended_with_follow_ups.append(job)
        if job.is_internal:
            self.decision.deleted.add(job.id)

    def _load(self, records: LiveRecords) -> None:
        self.update_nodes()
        for record in records.declared:
            self.put_declared(record)
        for job in sorted(records.jobs, key=lambda job: job.id):
            self.admit(job, records.subsets.get(job.id) or job.policy.indexes)
        for attempt in records.attempts:
            live = self.live[attempt.id.job_id]
            self._move(live, None, attempt)
            if attempt.id.task_index >= live.job.next_task:
                live.skip(attempt.id.task_index)
            if attempt.state.is_on_node:
                live.await_confirmation(attempt.id.task_index)
        for job_id, slot_record in sorted(records.prefetched_jobs.items()):
            live = self.live[job_id]
            self.prefetch_job(live, slot_record, now=0)
            self.slots.shared[self.slots[slot_record]] = live.job.user, live.job.os_user, live.job.policy.shape
        for slot in self.slots:
            slot.is_sealed = True  # The runner of an earlier server takes no new work.
        for live in self.live.values():
            for dependency in list(chain.from_iterable(live.awaited.values())):
                if self.live[dependency.job_id].has_settled(dependency):
                    live.settle(dependency)
            if self.cluster.is_fixed and not live.job.policy.pool:
                live.is_oversized = self.ledger.exceeds_nodes(live.job.policy) is not None
        self.decision = Decision()  # All this is stored already.
