"""What `core` must never do, as the books of the simulated store and engine would show it."""

from collections import Counter, defaultdict

from batchctl.core.records import FailureKind
from batchctl.core.specs.spec import Condition
from batchctl.core.transitions import JobState
from harness.simulated.cluster import NODES
from harness.simulated.store import LICENCES


def check_room(store, engine):
    held = Counter()
    for job_id, slot in (key for key in engine.slots if not key[1].worker):
        shape = store.jobs[job_id].policy.shape
        held.update({(slot.node, "cpu"): shape.cpu_milli, (slot.node, "memory"): shape.memory, **dict(shape.named)})
        held.update({(slot.node, gpu): shape.gpu_milli // len(slot.gpus) for gpu in slot.gpus})
        assert bool(slot.gpus) == bool(shape.gpu_milli)
    offered = Counter(licence=LICENCES)
    for name, node in NODES.items():
        offered.update({(name, "cpu"): node.cpu_milli, (name, "memory"): node.memory})
        offered.update({(name, gpu): 1000 for gpu in node.gpus})
    assert held <= offered, "a node is over-committed"


def check_starts(store, engine, decision):
    for job_id, attempts in decision.starts.items():
        policy = store.jobs[job_id].policy
        assert not policy.held, "a held job started"
        assert not engine.begun & {attempt.id for attempt in attempts}, "an attempt runs twice"
        for other in policy.after:
            outcome = store.jobs[other.job_id].state
            assert outcome.is_final, "a dependency was not awaited"
            assert other.condition in (Condition.FINISHED, str(outcome)), "a dependency broke"
        before = {slot for owner, slot in engine.slots if owner == job_id}
        after = before | {attempt.slot for attempt in attempts}
        assert len(after) <= max(policy.most_slots, len(before)), "more run than max_parallel allows"
        assert not policy.is_gang or (len(after), before) == (policy.task_count, set()), "a gang starts in part"
        assert max(Counter(slot.node for slot in after).values()) <= (policy.max_per_node or len(after))
        for node in {attempt.slot.node for attempt in attempts}:
            assert node not in store.drains, "a draining node gets work"
            assert policy.shape.accepts({"size": node})


def check_history(store, engine, seen):
    tries = defaultdict(list)
    for attempt_id, attempt in sorted(store.attempts.items()):
        assert attempt.state.is_final
        assert (attempt.started_at is not None) == (attempt_id in engine.begun), "a run went unrecorded"
        tries[attempt_id[:2]].append(attempt)
    for (job_id, _), attempts in tries.items():
        rules = store.jobs[job_id].policy.retries
        kinds = [attempt.failure.kind for attempt in attempts[:-1] if attempt.failure]
        seen.update(kinds)
        spent = (kind for kind in kinds if kind not in (FailureKind.DRAINED, FailureKind.GANG))
        retried = Counter(kind is FailureKind.LOST for kind in spent)
        if store.jobs[job_id].policy.is_gang:  # Its retries are spent by the cause, whichever task had it.
            assert len(attempts) == len(tries[job_id, 0]), "a gang is retried in part"
            continue
        assert retried <= Counter({True: rules.after_loss, False: rules.after_failure}), "too many retries"
    for job in store.jobs.values():
        assert not job.unfinished
        assert (job.state is JobState.SUCCEEDED) == (job.succeeded == job.total and not job.is_stopping)
        seen[job.failure.kind if job.failure else job.state] += 1
