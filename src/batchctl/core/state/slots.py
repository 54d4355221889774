"""The slots in use. A slot opens with its first attempt and closes with its last, and holds its capacity in between."""

from collections import Counter
from collections.abc import Iterator

from batchctl.core.model.records import Attempt, AttemptId, Slot
from batchctl.core.state.fair_share import FairShare
from batchctl.core.state.ledger import Ledger
from batchctl.core.state.live import LiveJob, LiveSlot, Workload


class Slots:
    def __init__(self, ledger: Ledger, fair_share: FairShare) -> None:
        self.next_number = 0
        self.by_node: dict[str, dict[LiveSlot, None]] = {}
        self.by_worker: dict[AttemptId, LiveSlot] = {}  # the slot inside each busy worker of a pool
        self.workers_held: Counter[str] = Counter()  # by user
        self.shared: dict[LiveSlot, Workload] = {}  # those into which other jobs may be prefetched
        self._by_record: dict[Slot, LiveSlot] = {}
        self._ledger = ledger
        self._fair_share = fair_share

    def __iter__(self) -> Iterator[LiveSlot]:
        return iter(self._by_record.values())

    def __getitem__(self, record: Slot) -> LiveSlot:
        return self._by_record[record]

    def append(self, record: Slot, live: LiveJob, attempt: Attempt) -> LiveSlot:
        """Puts the attempt at the end of the slot, and opens that if need be. One that is in it keeps its place."""
        slot = self._by_record.get(record) or self._open(record, live, attempt.assigned_at or 0)
        slot.queue[attempt.id] = live
        return slot

    def remove(self, slot: LiveSlot, attempt_id: AttemptId) -> None:
        del slot.queue[attempt_id]
        if not slot.queue:
            self._close(slot)

    def _open(self, record: Slot, live: LiveJob, now: float) -> LiveSlot:
        job = live.job
        slot = LiveSlot(record, job.policy.shape, job.user, has_replica=job.replicas is not None, used_since=now)
        self._by_record[record] = slot
        self.next_number = max(self.next_number, record.number + 1)
        self.by_node.setdefault(record.node, {})[slot] = None
        if record.worker:
            self.by_worker[AttemptId.parse(record.worker)] = slot
            self.workers_held[slot.user] += 1
        else:
            self._ledger.take(slot)
        return slot

    def _close(self, slot: LiveSlot) -> None:
        record = slot.record
        del self._by_record[record], self.by_node[record.node][slot]
        self.shared.pop(slot, None)
        if not self.by_node[record.node]:
            del self.by_node[record.node]
        if record.worker:
            del self.by_worker[AttemptId.parse(record.worker)]
            self.workers_held[slot.user] -= 1
        else:
            self._ledger.release(slot)
            self._fair_share.charge(slot)
