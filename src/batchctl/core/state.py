"""The live jobs, which change only through `put_job` and `put_attempt`.

Those two keep the queue, the ledger and the timers in line with the records. So a state that is loaded from the store
equals the one that was lost, except for the reservations, whose turn it is, and how long tasks have lately taken.
"""

import math
from bisect import insort
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from batchctl.core.cluster import Cluster, Drain
from batchctl.core.decision import Decision, Stop
from batchctl.core.events import JobEvent, JobEventType, TaskEvent, TaskEventType
from batchctl.core.live import LiveJob, LiveSlot, Workload
from batchctl.core.principal import Owner
from batchctl.core.ranked_set import RankedSet
from batchctl.core.records import (
    Attempt,
    AttemptId,
    Declared,
    Failure,
    FailureKind,
    Job,
    JobKind,
    Limit,
    Pool,
    RecentUse,
    Schedule,
    Service,
    Slot,
    StopReason,
)
from batchctl.core.scheduler.fair_share import FairShare
from batchctl.core.scheduler.ledger import Ledger
from batchctl.core.scheduler.limits import Limits
from batchctl.core.scheduler.queue import Cause, Queue
from batchctl.core.scheduler.reservations import Reservation, Reservations
from batchctl.core.services import LiveServices, note_attempt
from batchctl.core.timetable import Timetable
from batchctl.core.transitions import JOB_MOVES, TASK_MOVES, TaskState, check_move
from batchctl.errors import NotFound, quoted
from batchctl.spec.indexes import IndexSet
from batchctl.spec.spec import Dependency, Submission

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
    check_room: Callable[[int, int], None] = lambda live, new: None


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
        self.last_job_id = records.last_job_id
        self.last_internal_id = records.last_internal_id
        self.next_slot = 0
        self.pools = {pool.name: pool for pool in records.pools}
        self.timetable = Timetable(records.schedules)
        self.intake = Intake()
        self.ended_with_follow_ups: deque[Job] = deque()
        self._expandable: dict[int, None] = {}
        self.services = LiveServices(records.services)
        self.busy_workers: dict[AttemptId, LiveSlot] = {}  # with the slot inside each
        self.live: dict[int, LiveJob] = {}
        self.cluster = cluster
        self.ledger = Ledger(records.totals)
        self.limits = Limits(self.ledger, records.limits, default_timeout)
        self.fair_share = FairShare(self.ledger, half_life, records.recent_use)
        self.by = ""  # the user whose input is being applied, for its events
        self.asked_drains = dict(records.drains)
        self.drains: dict[str, Drain] = {}  # those, and the engine's own
        self.slots_on: dict[str, dict[LiveSlot, None]] = {}  # by node
        self.prefetched_jobs: dict[int, LiveJob] = {}
        self.shared_slots: dict[LiveSlot, Workload] = {}  # those into which other jobs may be prefetched
        # The mean duration of the latest one-task jobs, and when the last one ended. The oldest entry is first.
        self.recent_durations: dict[Workload, tuple[float, float]] = {}
        self.dependents: dict[int, list[int]] = {}
        self._task_dependents: dict[int, dict[int | None, list[int]]] = {}  # by job and task; None is every task
        # A waiting job's id, and the job or the attempt of it that has started or ended.
        self.changed_dependencies: deque[tuple[int, Job, Attempt | None]] = deque()
        self.singleton_queues: dict[tuple[str, str], list[int]] = {}  # by user and name: see `LiveJob.singleton_queue`
        self.reservations = Reservations(self.ledger, reservation_timeout, now=0)  # of the last dispatch
        self.decision = Decision()
        self._queue = Queue(self.fair_share.share_of, self.limits)
        self._pool_queues: dict[str, Queue] = {}
        self._workers_held: Counter[str] = Counter()  # by user
        self._queued: Counter[str] = Counter()  # by user
        self._prefetching: dict[int, LiveJob] = {}
        self._preemptible: RankedSet[int] = RankedSet()
        self._unschedulable: dict[int, LiveJob] = {}
        self._gpu_jobs: dict[int, LiveJob] = {}
        self._slots: dict[Slot, LiveSlot] = {}
        self._changes: defaultdict[JobKind, defaultdict[str, Changes]] = defaultdict(lambda: defaultdict(Changes))
        self._timers: RankedSet[int] = RankedSet()
        self._changed: dict[int, LiveJob] = {}  # since the queue and the timers were brought up to date
        self.update_nodes()
        for job in sorted(records.jobs, key=lambda job: job.id):
            self.admit(job, records.subsets.get(job.id) or job.policy.indexes)
        for attempt in records.attempts:
            live = self.live[attempt.id.job_id]
            self._move(live, None, attempt)
            if attempt.id.task_index >= live.job.next_task:
                live.skip(attempt.id.task_index)
            if attempt.slot and not attempt.state.is_final:
                live.slots[attempt.slot].is_sealed = True  # The runner of an earlier server takes no new work.
                live.await_confirmation(attempt.id.task_index)
        for job_id, record in sorted(records.prefetched_jobs.items()):
            self.prefetch_job(live := self.live[job_id], record, now=0)
            self._slots[record].is_sealed = True
            self.shared_slots[self._slots[record]] = live.job.user, live.job.os_user, live.job.policy.shape
        self.decision = Decision()
        for live in self.live.values():
            for dependency in [one for some in live.awaited.values() for one in some]:
                if self.live[dependency.job_id].has_settled(dependency):
                    live.settle(dependency)
        self._find_oversized()

    @property
    def queue(self) -> Queue:
        self._reindex()
        return self._queue

    def queue_of(self, pool: str) -> Queue:
        """The jobs that wait for this pool's workers. With an empty name, those that wait for capacity on a node."""
        self._reindex()
        return self._queue_of(pool)

    @property
    def expandable(self) -> dict[int, None]:
        """The jobs that wait for nothing but the list of their inputs."""
        self._reindex()
        return self._expandable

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

    @property
    def timers(self) -> RankedSet[int]:
        self._reindex()
        return self._timers

    @property
    def prefetching(self) -> dict[int, LiveJob]:
        """The jobs that have slots, and whose tasks have proved short."""
        self._reindex()
        return self._prefetching

    @property
    def gpu_jobs(self) -> dict[int, LiveJob]:
        """The jobs that hold GPUs, or would take them now."""
        self._reindex()
        return self._gpu_jobs

    @property
    def preemptible(self) -> RankedSet[int]:
        """The preemptible jobs that have slots, by priority."""
        self._reindex()
        return self._preemptible

    def queued_by(self, user: str) -> int:
        """How many jobs the user has of which no task has begun."""
        self._reindex()
        return self._queued[user]

    @property
    def users(self) -> set[str]:
        """Those who have slots or queued jobs."""
        self._reindex()
        return {*self.ledger.users, *+self._queued}

    def changes_for(self, job: Job) -> Changes | None:
        """Where the controller that has to know about this job will look, if there is one."""
        if job.kind is not _BATCH:
            return self._changes[job.kind][job.owner]
        return self._changes[JobKind.POOL][job.policy.pool] if job.policy.pool else None

    def take_changes(self, kind: JobKind) -> Mapping[str, Changes]:
        """By name, for the objects whose record, jobs or nodes have changed since the last call."""
        self._reindex()
        return self._changes.pop(kind, {})

    def next_unschedulable(self) -> LiveJob | None:
        """An oversized job that wants a slot and runs nothing."""
        self._reindex()
        return self._unschedulable.popitem()[1] if self._unschedulable else None

    def update_nodes(self) -> None:
        """After a change to the cluster or the drains."""
        self.drains = dict(self.asked_drains)
        for name, node in self.cluster.nodes.items():
            if node.drain:
                self.drains[name] = min(node.drain, self.drains.get(name, node.drain), key=_by_deadline)
        changed, has_new_layout = self.ledger.set_nodes(self.cluster.nodes, draining=self.drains)
        for name in changed:
            self._queue.wake((Cause.NODE, name))
        if has_new_layout:
            self._queue.wake(Cause.LAYOUT)
            self.services.changed |= dict.fromkeys(service.record.name for service in self.services)
            for pool in self.pools.values() if self.live else ():
                self.touch(self.live[pool.job_id])
        self._queue.rerank_users()

    def take_decision(self) -> Decision:
        decision, self.decision = self.decision, Decision()
        return decision

    def attempt_on_node(self, attempt_id: AttemptId) -> Attempt | None:
        live = self.live.get(attempt_id.job_id)
        attempt = (live.prefetched or live.on_nodes.get(attempt_id.task_index)) if live else None
        return attempt if attempt and attempt.id == attempt_id else None

    def attempts_on_nodes(self) -> list[AttemptId]:
        """With those of prefetched jobs."""
        return [attempt_id for slot in self._slots.values() for attempt_id in slot.queue]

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
        for dependency in () if job.policy.is_after_met or job.policy.unmet_dependency else job.policy.after:
            if other := self.live.get(dependency.job_id):
                self._watch(live, dependency, other)
        if job.policy.singleton_name:
            self.add_to_singleton_queue(live)
        if job.policy.needs:
            live.needs = self.services.needed_by(job.policy)
        for other_id in live.awaited | live.counterparts:
            self.dependents.setdefault(other_id, []).append(job.id)
        if job.policy.schedule:
            live.is_behind = self.timetable.add_job(job) is not None
        return live

    def add_to_singleton_queue(self, live: LiveJob) -> None:
        line = live.singleton_queue = self.singleton_queues.setdefault(
            (live.job.user, live.job.policy.singleton_name), []
        )
        if line:
            self.touch(self.live[line[0]])
        insort(line, live.job.id)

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
        if job.started_at != live.job.started_at and job.id in self.dependents:
            self.changed_dependencies += [(dependent, job, None) for dependent in self.dependents[job.id]]
        live.job = self.decision.jobs[job.id] = job
        self._changed[job.id] = live
        if job.state.is_final:
            del self.live[job.id]
            self.changed_dependencies += [(dependent, job, None) for dependent in self.dependents.pop(job.id, ())]
            self._task_dependents.pop(job.id, None)
            if live.singleton_queue:
                self._leave_singleton_queue(job, live.singleton_queue)
            if job.policy.has_follow_up:
                self.ended_with_follow_ups.append(job)
            for next_id in self.timetable.remove_job(job) if job.policy.schedule else ():
                self.live[next_id].is_behind = False
                self.touch(self.live[next_id])
            if job.is_internal:
                self.decision.deleted.add(job.id)

    def put_declared(self, record: Declared) -> None:
        match record:
            case Service():
                self.services.put(record)
                self.decision.services[record.name] = record
            case Schedule():
                old = self.timetable.by_name.get(record.name)
                if record.last_fire and not (old and old.last_fire is record.last_fire):
                    self.decision.fires.append((record.id, record.last_fire))
                self.timetable.put(record)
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
        is_counted = attempt.state is not _ASSIGNED and attempt.state is not _PENDING
        live.job = self.decision.jobs[job_id] = _counted(job, old, attempt) if is_counted else job
        if is_counted and self._task_dependents and (by_task := self._task_dependents.get(job_id)):
            waiting = (*by_task.get(index, ()), *by_task.get(None, ()))
            self.changed_dependencies += [(dependent, live.job, attempt) for dependent in waiting]

    def prefetch_job(self, live: LiveJob, record: Slot, now: float) -> Attempt:
        """Puts a one-task job at the end of a slot. All that is stored of this is which slot it is."""
        job = live.job
        slot = self._slots.get(record) or self._open_slot(record, job, now)
        live.prefetched = Attempt(AttemptId(job.id, job.next_task, 0), slot=record, assigned_at=now, is_prefetched=True)
        slot.queue[live.prefetched.id] = self.prefetched_jobs[job.id] = self._changed[job.id] = live
        self.decision.prefetched_jobs[job.id] = record
        return live.prefetched

    def take_prefetched(self, live: LiveJob, has_begun: bool) -> LiveSlot:
        """Ends the job's wait in its slot. If it has begun, it keeps its place there for `put_attempt`."""
        attempt, live.prefetched = live.prefetched, None
        assert attempt
        assert attempt.slot
        self._changed[live.job.id] = self.prefetched_jobs.pop(live.job.id)
        self.decision.prefetched_jobs[live.job.id] = None
        slot = self._slots[attempt.slot]
        if not has_begun:
            self._remove_from_slot(attempt.id, slot)
        return slot

    def stop_attempt(self, attempt: Attempt, reason: StopReason, by: str | None = None) -> None:
        """Orders the stop and records why. An earlier reason stays."""
        self.put_attempt(attempt if attempt.stop_reason else replace(attempt, stop_reason=reason, stopped_by=by))
        self.decision.orders.append(Stop(attempt.id))

    def emit_job_event(self, kind: JobEventType, job: Job, now: float, message: str = "") -> None:
        if job.is_internal:
            return
        failures = job.failed + job.retried
        by = self.by or job.stopped_by or ""
        owner = Owner(job.user, job.os_user) if kind is JobEventType.DELETED else None
        self.decision.events.append(JobEvent(kind, now, job.id, job.state, message, failures, job.failure, by, owner))

    def emit_task_event(
        self, kind: TaskEventType, attempt: Attempt, now: float, message: str = "", delay: int = 0
    ) -> None:
        if (job := self.live[attempt.id.job_id].job).kind is not _BATCH:
            return
        state = _PENDING if attempt.is_retried else attempt.state
        failures = attempt.id.number - attempt.requeues + (attempt.state is _FAILED)
        by = self.by
        if not by and (attempt.stop_reason or job.stopped_by) and _was_stopped(attempt):
            by = (attempt.stop_reason and attempt.stopped_by) or job.stopped_by or ""
        self.decision.events.append(
            TaskEvent(kind, now, attempt.id, state, message, failures, attempt.failure, delay, by)
        )

    def _watch(self, live: LiveJob, dependency: Dependency, other: LiveJob) -> None:
        live.wait_for(dependency, other)
        if dependency.is_about_tasks:
            self._task_dependents.setdefault(other.job.id, {}).setdefault(dependency.task_index, []).append(live.job.id)

    def _leave_singleton_queue(self, job: Job, line: list[int]) -> None:
        line.remove(job.id)
        if line:
            self.touch(self.live[line[0]])
        else:
            del self.singleton_queues[job.user, job.policy.singleton_name]

    def _move(self, live: LiveJob, old: Attempt | None, new: Attempt) -> None:
        index = new.id.task_index
        if live.needs:
            note_attempt(live.needs, new)
        if old and new.state is _RUNNING and new.slot is old.slot:
            live.on_nodes[index] = new
            return
        if old and old.state is _PENDING:
            del live.pending[index]
            live.pending_order.discard(index)
        elif old and old.slot and (not new.state.is_on_node or new.slot != old.slot):
            del live.on_nodes[index]
            slot = live.slots[old.slot]
            slot.used_until = new.ended_at or slot.used_until
            self._leave_slot(live, old.id, slot)
        if new.state is _PENDING:
            live.add_pending(new)
        elif new.slot and new.state.is_on_node:
            if new.slot not in live.slots:
                self._join_slot(live, new.slot, new.assigned_at or 0)
            live.slots[new.slot].queue[new.id] = live
            live.on_nodes[index] = new

    def _join_slot(self, live: LiveJob, record: Slot, now: float) -> None:
        job = live.job
        slot = live.slots[record] = self._slots.get(record) or self._open_slot(record, job, now)
        assert (slot.shape, slot.user) == (job.policy.shape, job.user)
        live.slots_on[record.node] = live.slots_on.get(record.node, 0) + 1

    def _leave_slot(self, live: LiveJob, attempt_id: AttemptId, slot: LiveSlot) -> None:
        node = slot.record.node
        self._remove_from_slot(attempt_id, slot)
        if live not in slot.queue.values():
            del live.slots[slot.record]
            live.slots_on[node] -= 1
            if not live.slots_on[node]:
                del live.slots_on[node]

    def _remove_from_slot(self, attempt_id: AttemptId, slot: LiveSlot) -> None:
        node = slot.record.node
        del slot.queue[attempt_id]
        if not slot.queue:
            self._close_slot(slot)
        # Also if the slot stays: a job that prefetches gives its slots up only for a job that is not parked.
        if self._queue.has_parked and not slot.record.worker:
            self._queue.wake((Cause.NODE, node))
            for name, _ in slot.shape.named:
                self._queue.wake((Cause.NAMED_RESOURCE, name))

    def _open_slot(self, record: Slot, job: Job, now: float) -> LiveSlot:
        slot = self._slots[record] = LiveSlot(record, job.policy.shape, job.user, job.replicas is not None, now)
        self.next_slot = max(self.next_slot, record.number + 1)
        self.slots_on.setdefault(record.node, {})[slot] = None
        if record.worker:
            self.busy_workers[AttemptId.parse(record.worker)] = slot
            self._workers_held[slot.user] += 1
        else:
            self.ledger.take(slot)
        return slot

    def _close_slot(self, slot: LiveSlot) -> None:
        node = slot.record.node
        del self._slots[slot.record], self.slots_on[node][slot]
        self.shared_slots.pop(slot, None)
        if not self.slots_on[node]:
            del self.slots_on[node]
        if slot.record.worker:
            del self.busy_workers[AttemptId.parse(slot.record.worker)]
            self._workers_held[slot.user] -= 1
        else:
            self.ledger.release(slot)
            if use := self.fair_share.charge(slot):
                self.decision.recent_use[slot.user] = use

    def _find_oversized(self) -> None:
        for live in self.live.values() if self.cluster.is_fixed else ():
            policy = live.job.policy
            live.is_oversized = not policy.pool and self.ledger.exceeds_nodes(policy) is not None

    def _queue_of(self, pool: str) -> Queue:
        if pool and pool not in self._pool_queues:
            self._pool_queues[pool] = Queue(self._workers_held.__getitem__)
        return self._pool_queues[pool] if pool else self._queue

    def _reindex(self) -> None:
        while self._changed:
            job_id, live = self._changed.popitem()
            policy = live.job.policy
            is_live, queue = job_id in self.live, self._queue_of(policy.pool)
            self.changes_for(live.job)  # Even an empty entry makes its controller run.
            if live.needs or policy.membership:
                self.services.note_job(live.job, live.needs, is_active=bool(live.on_nodes) or live.may_start_tasks)
            if is_live and live.wants_a_slot:
                queue.put(live.job)
                if live.is_oversized and not live.on_nodes:
                    self._unschedulable[job_id] = live
            else:
                queue.discard(live.job)
                self._unschedulable.pop(job_id, None)
            is_queued = is_live and live.job.started_at is None and not live.slots and not live.job.is_internal
            if is_queued != live.is_queued:
                live.is_queued = is_queued
                self._queued[live.job.user] += 1 if is_queued else -1
            if policy.preemptible and live.slots:
                self._preemptible.put(job_id, (policy.priority,))
            elif policy.preemptible:
                self._preemptible.discard(job_id)
            if policy.awaits_inputs and is_live and live.may_start_tasks:
                self._expandable[job_id] = None
            else:
                self._expandable.pop(job_id, None)
            if live.slots and live.prefetches:
                self._prefetching[job_id] = live
            else:
                self._prefetching.pop(job_id, None)
            if policy.shape.gpu_milli and is_live and (live.slots or live.prefetched or live.wants_a_slot):
                self._gpu_jobs[job_id] = live
            else:
                self._gpu_jobs.pop(job_id, None)
            if is_live and (timer := live.next_timer):
                self._timers.put(job_id, (timer,))
            else:
                self._timers.discard(job_id)


def _was_stopped(attempt: Attempt) -> bool:
    """Whether it ended because of its stop, and not by itself in the meantime."""
    return attempt.state is TaskState.CANCELLED or bool(
        attempt.failure and attempt.failure.kind in (FailureKind.PREEMPTED, FailureKind.REQUEUED)
    )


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
