"""Stands in for an engine."""

from collections import defaultdict, deque

from batchctl.core.model.decision import Pass, Recall, Stop
from batchctl.core.model.records import AttemptId
from batchctl.core.model.reports import Adopted, Unstarted


class Engine:
    """Runs the attempts of each slot one after another. It outlives the server."""

    def __init__(self):
        self.slots = {}  # by the job that opened it and its record: the attempts, of which the first may have begun
        self.begun, self.stopping = set(), set()
        self.ready = set()  # the workers that take tasks
        self.arrived, self.passed = set(), set()  # Every gang has one barrier.
        self.unacknowledged = defaultdict(list)
        self.outbox = deque()

    def execute(self, decision):
        for attempt_id in decision.acknowledged:
            self.unacknowledged.pop(attempt_id, None)
        for order in decision.orders:
            if isinstance(order, Pass):
                self.passed.add(order.attempt_id)
            elif order.attempt_id in self.begun and isinstance(order, Stop):
                self.stopping.add(order.attempt_id)
            elif order.attempt_id not in self.begun and isinstance(order, Stop | Recall):
                self.give_back(order.attempt_id)
        for job_id, attempts in decision.starts.items():
            for attempt in attempts:
                key = next((key for key in self.slots if key[1] == attempt.slot), (job_id, attempt.slot))
                self.slots.setdefault(key, []).append(attempt.id)
                if attempt.slot.worker and AttemptId.parse(attempt.slot.worker) not in self.attempt_ids():
                    self.give_back(attempt.id)

    def give_back(self, attempt_id):
        if self.remove(attempt_id):
            self.outbox.append(Unstarted(attempt_id))

    def remove(self, attempt_id):
        for key, waiting in self.slots.items():
            if attempt_id in waiting:
                waiting.remove(attempt_id)
                if not waiting:
                    del self.slots[key]
                return True
        return False

    def report(self, report):
        self.unacknowledged[report.attempt_id].append(report)
        self.outbox.append(report)

    def reconcile(self, attempt_ids):
        self.outbox = deque(report for reports in self.unacknowledged.values() for report in reports)
        here = self.attempt_ids()
        for attempt_id in attempt_ids:
            if attempt_id in here:
                self.outbox.append(Adopted(attempt_id))
            elif attempt_id not in self.unacknowledged:
                self.outbox.append(Unstarted(attempt_id))

    def attempt_ids(self):
        return [attempt_id for waiting in self.slots.values() for attempt_id in waiting]

    def is_idle(self):
        return not self.outbox and set(self.attempt_ids()) <= self.ready - self.stopping
