"""Carries out a decision once it is committed: tells the engine which attempts to forget, stop and start."""

import logging
import time

from batchctl.app.commits.state_machine import NOT_LAUNCHED, StateMachine
from batchctl.app.launching.launches import Launches
from batchctl.core.model.decision import Decision, Order, Stop
from batchctl.core.model.records import Attempt, Job
from batchctl.core.model.reports import Ended
from batchctl.engines.engine import Engine
from batchctl.store.store import StoreError

logger = logging.getLogger(__name__)


class Effects:
    def __init__(self, engine: Engine, launches: Launches, machine: StateMachine) -> None:
        self._engine = engine
        self._launches = launches
        self._machine = machine

    def carry_out(self, decision: Decision) -> None:
        self._engine.acknowledge(decision.acknowledged)
        self._machine.forget_failed_reports(decision.acknowledged)
        for order in decision.orders:
            self._send(order)
        for job_id, attempts in decision.starts.items():
            # Prefetching a job does not change its record, so the decision may lack it.
            job = decision.jobs.get(job_id) or self._machine.state.live[job_id].job
            self._start(job, attempts, is_pinned=job_id in decision.pinned)

    def _start(self, job: Job, attempts: list[Attempt], *, is_pinned: bool) -> None:
        try:
            launch, assignments = self._launches.build(job, attempts, is_pinned=is_pinned)
        except StoreError:
            raise  # The commit loop reloads the state, and the attempts are then queued again.
        except Exception:
            if len(attempts) == 1 or job.policy.is_gang:
                self._fail(attempts)
            else:  # The cause may be one task's input, so try each alone.
                for attempt in attempts:
                    self._start(job, [attempt], is_pinned=is_pinned)
            return

        try:
            self._engine.start(launch, assignments)
        except Exception:
            self._fail(attempts)
            for attempt in attempts:  # The engine may have sent the launch before it raised.
                self._send(Stop(attempt.id))

    def _send(self, order: Order) -> None:
        try:
            self._engine.execute(order)
        except Exception:
            logger.exception("internal error; an order was not sent", extra={"attempt": str(order.attempt_id)})

    def _fail(self, attempts: list[Attempt]) -> None:
        """Logs the exception that is being handled, and ends the attempts as if the engine had reported that."""
        logger.exception("internal error; the attempt fails", extra={"attempt": str(attempts[0].id)})
        for attempt in attempts:
            self._machine.apply_report(Ended(attempt.id, time.time(), failure=NOT_LAUNCHED))
