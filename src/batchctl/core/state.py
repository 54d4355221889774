"""The live jobs, and the only two doors through which they change: `put_job` and `put_attempt`.

The queue, the ledger and the timers are derived from the records as they pass these doors. So a state that
is loaded from the store equals the one that was lost.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from batchctl.core.decision import Decision
from batchctl.core.events import JobEvent, JobEventType, TaskEvent, TaskEventType
from batchctl.core.ledger import Ledger
from batchctl.core.ranked import RankedSet
from batchctl.core.records import Attempt, AttemptId, Job
from batchctl.core.spec import Shape
from batchctl.core.states import JOB_MOVES, TASK_MOVES, JobState, TaskState, check_move


@dataclass(slots=True)
class LiveJob:
    job: Job
    on_nodes: dict[int, Attempt] = field(default_factory=dict)  # by task index
    pending: dict[int, Attempt] = field(default_factory=dict)  # handed out before, and waiting again

    @property
    def wants_a_slot(self) -> bool:
        job = self.job
        if job.state is JobState.CREATED or job.is_stopping:
            return False
        return bool(self.pending) or job.next_task < job.policy.task_count


class State:
    def __init__(
        self,
        nodes: Mapping[str, Shape],
        last_job_id: int = 0,
        jobs: Iterable[Job] = (),
        attempts: Iterable[Attempt] = (),
    ) -> None:
        self.last_job_id = last_job_id
        self.live = {job.id: LiveJob(job) for job in jobs}
        self.ledger = Ledger(nodes)
        self.queue: RankedSet[int] = RankedSet()
        self.timers: RankedSet[int] = RankedSet()
        self.decision = Decision()
        for attempt in attempts:
            self._remember(self.live[attempt.id.job_id], attempt)
        for live in self.live.values():
            self._index(live)

    def take_decision(self) -> Decision:
        decision, self.decision = self.decision, Decision()
        return decision

    def attempt_on_node(self, attempt_id: AttemptId) -> Attempt | None:
        live = self.live.get(attempt_id.job_id)
        attempt = live.on_nodes.get(attempt_id.task_index) if live else None
        return attempt if attempt and attempt.id == attempt_id else None

    def attempts_on_nodes(self) -> list[AttemptId]:
        return [attempt.id for live in self.live.values() for attempt in live.on_nodes.values()]

    def put_job(self, job: Job) -> None:
        live = self.live.get(job.id)
        if live is None:
            live = self.live[job.id] = LiveJob(job)
        check_move(JOB_MOVES, live.job.state, job.state)
        live.job = self.decision.jobs[job.id] = job
        self._index(live)
        if job.state.is_final:
            del self.live[job.id]

    def put_attempt(self, attempt: Attempt) -> None:
        live, index = self.live[attempt.id.job_id], attempt.id.task_index
        old = live.on_nodes.get(index) or live.pending.get(index)
        old_state = old.state if old else TaskState.PENDING
        check_move(TASK_MOVES, old_state, attempt.state)
        if old:
            self._forget(live, old)
        else:
            self.decision.new_attempts.add(attempt.id)
        self._remember(live, attempt)
        self.decision.attempts[attempt.id] = attempt
        self.put_job(_counted(live.job, index, old_state, attempt.state))

    def tell_job(self, kind: JobEventType, job: Job, now: float, message: str = "") -> None:
        self.decision.events.append(JobEvent(kind, now, job.id, job.state, message, job.failed, job.failure))

    def tell_task(self, kind: TaskEventType, attempt: Attempt, now: float, message: str = "") -> None:
        failures = attempt.id.number + (attempt.state is TaskState.FAILED)
        self.decision.events.append(TaskEvent(kind, now, attempt.id, attempt.state, message, failures, attempt.failure))

    def _remember(self, live: LiveJob, attempt: Attempt) -> None:
        if attempt.state is TaskState.PENDING:
            live.pending[attempt.id.task_index] = attempt
        elif attempt.state.is_on_node and attempt.node:
            live.on_nodes[attempt.id.task_index] = attempt
            self.ledger.take(attempt.node, live.job.policy.shape)

    def _forget(self, live: LiveJob, attempt: Attempt) -> None:
        if attempt.state is TaskState.PENDING:
            del live.pending[attempt.id.task_index]
        elif attempt.node:
            del live.on_nodes[attempt.id.task_index]
            self.ledger.give_back(attempt.node, live.job.policy.shape)

    def _index(self, live: LiveJob) -> None:
        job = live.job
        if live.wants_a_slot:
            self.queue.put(job.id, (-job.policy.priority,))
        else:
            self.queue.discard(job.id)
        if job.state is JobState.CREATED and job.queue_by is not None:
            self.timers.put(job.id, (job.queue_by,))
        else:
            self.timers.discard(job.id)


def _counted(job: Job, index: int, old: TaskState, new: TaskState) -> Job:
    return replace(
        job,
        next_task=max(job.next_task, index + 1),
        running=job.running + (new is TaskState.RUNNING) - (old is TaskState.RUNNING),
        succeeded=job.succeeded + (new is TaskState.SUCCEEDED),
        failed=job.failed + (new is TaskState.FAILED),
        cancelled=job.cancelled + (new is TaskState.CANCELLED),
    )
