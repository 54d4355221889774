"""Translates between `core`'s terms and the runner's."""

from collections.abc import Iterable

from batchctl.core.model.decision import Order, Pass, Recall, Signal, Stop
from batchctl.core.model.records import AttemptId, Failure, FailureKind
from batchctl.core.model.reports import AtBarrier, Ended, Printed, Probed, Progress, Pull, SetUp, Started
from batchctl.engines.engine import Assignment
from batchctl.runner import protocol


def start_message(
    launch: protocol.Launch, assignments: Iterable[Assignment], log_limits: protocol.LogLimits
) -> protocol.Start:
    return {
        "type": "start",
        "launch": launch,
        "log_limits": log_limits,
        "assignments": [*map(_assignment, assignments)],
    }


def _assignment(assignment: Assignment) -> protocol.Assignment:
    slot = assignment.slot
    return {
        "id": str(assignment.attempt_id),
        "slot": slot.worker or str(slot.number),
        "env": assignment.env,
        "identity": assignment.identity,
        "log": assignment.log,
        "output": assignment.output,
        "is_for_worker": bool(slot.worker),
        "hosts": [*assignment.hosts],
        "is_prefetched": assignment.is_prefetched,
        "upcoming_input": assignment.upcoming_input,
    }


def order_message(order: Order) -> protocol.ToRunner:
    match order:
        case Stop():
            return protocol.Stop(type="stop", id=str(order.attempt_id))
        case Recall():
            return protocol.Recall(type="recall", id=str(order.attempt_id))
        case Pass():
            return protocol.Pass(type="pass", id=str(order.attempt_id), step=order.step)
        case Signal():
            return protocol.Signal(
                type="signal", id=str(order.attempt_id), number=order.number, target=order.target.value
            )


def report_from(message: protocol.Progress) -> Progress:
    attempt_id = AttemptId.parse(message["id"])
    if message["type"] == "ended":
        return _ended_from(message, attempt_id)
    if message["type"] == "started":
        return Started(attempt_id, message["time"], message["pid"])
    if message["type"] == "printed":
        return Printed(attempt_id, message["offset"], message["text"].encode("latin-1", "replace"), message["time"])
    if message["type"] == "pull":
        return Pull(attempt_id, message["time"], message["end"])
    if message["type"] == "set_up":
        return SetUp(attempt_id, message["time"])
    if message["type"] == "probed":
        return Probed(attempt_id, message["time"], message["address"], message["error"])
    return AtBarrier(attempt_id, message["step"])


def _ended_from(message: protocol.Ended, attempt_id: AttemptId) -> Ended:
    failure = message["failure"]
    return Ended(
        attempt_id,
        message["time"],
        exit_code=message["exit_code"],
        signal=message["signal"],
        failure=Failure(FailureKind(failure["kind"]), failure["message"], failure["in_setup"]) if failure else None,
        stopped=message["stopped"],
        warned_at=message["warned_at"],
        collecting_at=message["collecting_at"],
        peak_memory=message["peak_memory"],
        cpu_time=message["cpu_time"],
        warning=message.get("warning"),
        result=message.get("result"),
        log_size=message.get("log_size"),
        started=Started(attempt_id, message["started_at"], message.get("pid")) if "started_at" in message else None,
    )
