"""`batchctl.v1.ExecService`: runs a program beside a task, or attaches to a job's stdin."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from batchctl.api.auth import Call, for_writers
from batchctl.api.requests import optional
from batchctl.app.app import App
from batchctl.app.jobs.execs import Input, Program, Reply, Share
from batchctl.engines.streams import Output
from batchctl.errors import Invalid
from batchctl.runner.streams import frames
from batchctl.spec import checks
from batchctl.spec.wire import env_from
from batchctl.v1 import exec_service_pb2 as pb
from batchctl.wire_text import from_wire, to_wire

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["ExecService"]
_DEFAULT_ROWS = 24
_DEFAULT_COLUMNS = 80
_LARGEST_SIZE = 65_535


class ExecService:
    def __init__(self, app: App) -> None:
        self._execs = app.execs

    @for_writers
    async def Exec(self, requests: AsyncIterator[pb.ExecRequest], call: Call) -> AsyncIterator[pb.ExecResponse]:
        first = await anext(requests, pb.ExecRequest())
        inputs = (_input_from(request) async for request in requests)
        if first.HasField("start"):
            replies = self._execs.exec(_program_from(first.start), _size_from(first.start.size), inputs, call.by)
        elif first.HasField("attach"):
            replies = self._execs.attach(first.attach.job_id, _size_from(first.attach.size), inputs, call.by)
        else:
            raise Invalid("request", "the first must be `start` or `attach`.")
        async with aclosing(replies):
            async for reply in replies:
                yield _reply_to(reply)


def _program_from(start: pb.ExecStart) -> Program:
    return Program(
        job_id=start.job_id,
        service=start.service,
        task_index=optional(start, "task_index"),
        command=list(map(from_wire, start.command)),
        env=env_from(start.env),
        has_stdin=start.stdin,
        has_terminal=start.tty,
        share=Share(start.share.group, start.share.cpus, start.share.gpus) if start.HasField("share") else None,
        workdir=from_wire(start.workdir),
        stdout_file=from_wire(start.stdout_file),
        stderr_file=from_wire(start.stderr_file),
        append_files=start.append_files,
        request_id=start.request_id,
        is_resumed=start.resume,
    )


def _size_from(size: pb.WindowSize) -> frames.Resize:
    checks.check_range("size.rows", size.rows, 0, _LARGEST_SIZE)
    checks.check_range("size.columns", size.columns, 0, _LARGEST_SIZE)
    return frames.Resize(type="resize", rows=size.rows or _DEFAULT_ROWS, columns=size.columns or _DEFAULT_COLUMNS)


def _input_from(request: pb.ExecRequest) -> Input:
    match request.WhichOneof("message"):
        case "stdin":
            return request.stdin
        case "close_stdin" if request.close_stdin:
            return frames.CloseStdin(type="close_stdin")
        case "resize":
            return _size_from(request.resize)
        case "signal":
            return frames.Signal(type="signal", number=checks.signal_from("signal", request.signal))
    raise Invalid("request", "each after the first must be `stdin`, `close_stdin`, `resize` or `signal`.")


def _reply_to(reply: Reply) -> pb.ExecResponse:
    if isinstance(reply, Output):
        is_stderr = reply.kind is frames.Kind.STDERR
        return pb.ExecResponse(stderr=reply.data) if is_stderr else pb.ExecResponse(stdout=reply.data)
    if reply["type"] == "opened":
        return pb.ExecResponse(started=pb.ExecStarted(stdin_offset=reply["offset"]))
    if reply["type"] == "confirmed":
        return pb.ExecResponse(stdin_offset=reply["offset"])
    message = to_wire(reply["message"])
    if reply["code"] >= 0:
        return pb.ExecResponse(exit=pb.ExecExit(exit_code=reply["code"], message=message))
    signal = -reply["code"]
    return pb.ExecResponse(exit=pb.ExecExit(exit_code=128 + signal, signal=signal, message=message))
