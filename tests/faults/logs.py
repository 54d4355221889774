"""Workloads that read logs, delete jobs and take backups. A log is whole, or its reader is told what is missing."""

import tarfile
from contextlib import suppress
from functools import partial

from batchctl import NotFound
from batchctl.client import calls
from batchctl.client.wire.transports import iterate_blocking
from batchctl.v1 import job_pb2
from batchctl.v1.admin_service_pb2 import BackupRequest
from batchctl.v1.job_service_pb2 import ReadLogRequest
from faults.files import numbers
from faults.workloads import QUICKLY
from harness.conditions import comes_true
from harness.server import state_of

_LINE_COUNTS = (0, 1, 1, 1, 100, 100, 1000, 20_000)


def logs(load, chance):
    """No two attempts print the same, so one that got another's bytes would show."""
    count, harm = chance.choice(_LINE_COUNTS), load.rig.log_harm
    line = f"echo $BATCH_JOB_ID.$BATCH_TASK_INDEX.$BATCH_TASK_RETRY_ATTEMPT; seq {count}"
    job = load.submit(line, array=chance.randint(1, 5), max_parallel=2, lost_retries=2, **QUICKLY)
    load.wait(job)
    attempts = load.retry(lambda: list(job.attempts()))

    def check():
        for one in attempts:
            whole = b"%d.%d.%d\n" % (job.id, one.task_index, one.attempt) + numbers(1, count)
            request = ReadLogRequest(job_id=job.id, task_index=one.task_index, attempt=one.attempt)
            _judge(load, request, _read(load, request), whole, one.state == job_pb2.TASK_STATE_SUCCEEDED, harm)

    load.hold_to(check)


def log_follower(load, chance):
    harm = load.rig.log_harm
    job = load.submit("for n in 1 2 3; do seq ${n}000 ${n}999; sleep 0.05; done")
    request = ReadLogRequest(job_id=job.id, attempt=0, follow=True)
    pieces = _read(load, request)
    _judge(load, request, pieces, numbers(1000, 3999), state_of(load.wait(job)) == "SUCCEEDED", harm)


def removal(load, chance):
    """What a deleted job has printed is erased, while the logs that were written beside it stay."""
    secret = chance.randbytes(8).hex()
    job = load.submit(f"echo {secret}; seq {chance.choice(_LINE_COUNTS)}", array=chance.randint(1, 8), max_parallel=2)
    load.wait(job)
    load.observed.removed.add(job.id)
    with suppress(NotFound):  # The answer to the first try may have been lost.
        load.retry(job.delete)

    def holders():
        with suppress(FileNotFoundError):
            files = (path for path in load.rig.home.logs.rglob("*") if path.is_file())
            return [path for path in files if secret.encode() in path.read_bytes()]

    def check():
        assert comes_true(lambda: holders() == []), f"the log of the deleted job {job.id} is still in {holders()}"

    load.lasting.append(check)


def backup(load, chance):
    """The latest is restored at the end, and must keep all that had been promised when it began."""
    job_ids, lasting, file = set(load.observed.names), list(load.lasting), load.rig.directory / "backup.tar"

    def download():
        pieces = load.client._inner._connection.download(lambda stubs: stubs.admin.Backup, BackupRequest())
        return b"".join(piece.data for piece in iterate_blocking(pieces))

    file.write_bytes(load.retry(download))
    with tarfile.open(file) as tar:
        assert tar.getmembers()
    load.backup = partial(_restore, load, file, job_ids, lasting)


def _restore(load, file, job_ids, lasting):
    rig = load.rig
    rig.cli("restore", file)
    rig.launch()
    rig.wait_until_serving()
    missing = job_ids - load.observed.removed - {job.job_id for job in load.client.jobs()}
    assert not missing, f"the backup lacks the jobs {missing}"
    for check in lasting:
        check()
    rig.stop()


def _read(load, request):
    """Returns the pieces, and then None if the server says that the log is missing."""
    pieces, request = [], ReadLogRequest.FromString(request.SerializeToString())
    try:
        load.retry(lambda: pieces.extend(iterate_blocking(calls.read_log(load.own_client._inner._connection, request))))
    except NotFound:
        pieces.append(None)
    return pieces


def _judge(load, request, pieces, whole, has_succeeded, harm_before):
    name = f"the log of {request.job_id}.{request.task_index}.{request.attempt}"
    may_be_harmed = load.kept_jobs or harm_before != load.rig.log_harm or harm_before % 2
    is_reported = any(piece is None or piece.dropped_bytes for piece in pieces)
    assert may_be_harmed or not is_reported, f"{name} is missing for no reason"
    end = 0
    for piece in filter(None, pieces):
        assert piece.offset == end + piece.dropped_bytes, f"{name} skips from {end} to {piece.offset}"
        end = piece.offset + len(piece.data)
        assert piece.data == whole[piece.offset : end], f"{name} has {piece.data[:50]} at {piece.offset}"
    is_cut_short = has_succeeded and end < len(whole) and None not in pieces
    assert not is_cut_short, f"{name} has {end} of {len(whole)} bytes, and its reader is not told"
