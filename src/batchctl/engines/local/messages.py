"""Translates between `core`'s terms and the runner's."""

from batchctl.core.records import AttemptId, Failure, FailureKind
from batchctl.core.reports import Ended, Started
from batchctl.engines.engine import Launch
from batchctl.runner import protocol


def start_message(launch: Launch, log_cap: int, disk_floor: int) -> protocol.Start:
    steps = [
        protocol.Step(
            command=list(step.command), script=step.script, script_path=step.script_path, interpreter=step.interpreter
        )
        for step in launch.steps
    ]
    return protocol.Start(
        type="start",
        id=str(launch.attempt_id),
        launch=protocol.Launch(
            steps=steps,
            env=dict(launch.env),
            workdir=launch.workdir,
            umask=launch.umask,
            limits=dict(launch.limits),
            grace=launch.grace,
            log=launch.log,
            log_cap=log_cap,
            disk_floor=disk_floor,
        ),
    )


def report_from(message: protocol.Started | protocol.Ended) -> Started | Ended:
    attempt_id = AttemptId.parse(message["id"])
    if message["type"] == "started":
        return Started(attempt_id, message["time"], message["pid"])
    failure = message["failure"]
    return Ended(
        attempt_id,
        message["time"],
        exit_code=message["exit_code"],
        signal=message["signal"],
        failure=Failure(FailureKind(failure["kind"]), failure["message"]) if failure else None,
        stopped=message["stopped"],
    )
