"""Puts a backup in place of what a home holds. Nothing is deleted: what it replaces is moved aside.

The backup is unpacked, checked and adjusted in a directory of its own. The home changes only after that.
"""

import asyncio
import os
import secrets
import shutil
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from batchctl import durable
from batchctl.app.access import tokens
from batchctl.app.host import engines, home_lock
from batchctl.app.maintenance import backup_format, backups
from batchctl.app.principals import own_user
from batchctl.core import cycle
from batchctl.core.controllers import pools, schedules, service_requests
from batchctl.core.inputs.attempts import on_report
from batchctl.core.inputs.jobs import on_hold
from batchctl.core.model.cluster import Cluster
from batchctl.core.model.records import AttemptId, Failure, FailureKind
from batchctl.core.model.reports import Ended, Unstarted
from batchctl.core.model.transitions import JobState
from batchctl.core.state.state import State
from batchctl.data.blob_store import BlobStore
from batchctl.data.log_segments import AttemptKey
from batchctl.data.log_store import SEGMENTS, LogStore, job_directories
from batchctl.engines.local import recovery
from batchctl.engines.local.runner_handle import RunnerHandle
from batchctl.errors import CannotServe
from batchctl.home import Home
from batchctl.runner import files, protocol
from batchctl.store import connections, schema
from batchctl.store.blobs import in_steps
from batchctl.store.restorer import Numbers
from batchctl.store.store import Store, StoreError

_SQLITE_MAGIC = b"SQLite format 3\0"
_LOST = Failure(FailureKind.LOST, "lost: a backup from before its end was restored, so its outcome is unknown")
_RUNNER_EXIT_TIMEOUT = 2.0  # A runner with no tasks exits just after its server.
# What reading a database can raise if its pages are sound and its rows are not.
_BAD_ROWS = (StoreError, sqlite3.Error, LookupError, TypeError, ValueError, msgspec.DecodeError)

# No server hands out numbers as quickly as these grow, and they stay below 2**53, which JavaScript holds, until 2310.
_CLOCK_START = datetime(2025, 1, 1, tzinfo=UTC).timestamp()
_IDS_A_SECOND = 10_000
_EVENTS_A_SECOND = 1_000_000


@dataclass(frozen=True, slots=True)
class Unfinished:
    """What became of the jobs that had not ended when the backup was made."""

    held: list[int]  # by the restore
    held_before: list[int]
    ended: list[int]
    lost_attempts: int
    paused_schedules: list[str]


@dataclass(frozen=True, slots=True)
class Restored:
    has_logs: bool
    unfinished: Unfinished
    revoked_tokens: list[str]  # by name
    next_job_id: int
    aside: Path | None  # where what it replaced lies now


@dataclass(frozen=True, slots=True)
class _Previous:
    """What the home knew before the restore."""

    is_origin: bool  # The backup was made of this very home.
    same_jobs: set[int]  # the backup's jobs whose files in the home are their own
    whole_jobs: set[int]  # of those, the ones known to have lost no log
    numbers: Numbers | None = None
    revoked: Collection[str] = ()  # the hashes of tokens


def restore(home: Home, backup: Path) -> Restored:
    """`backup` is a tar file, or a database, as backups of format 1 were."""
    os.umask(0o077)
    if (pid := home.server_pid()) is not None:
        raise CannotServe(f"a server (pid {pid}) is already running on {home.path}. Run `batchctl stop`, then restore.")
    home_lock.lock(home)
    _check_no_runner(home)
    staged = Home(home.path / "restore.new")
    files.remove_tree(staged.path)
    try:
        with _opened(backup, staged) as (store, has_logs):
            previous = _read_previous(home, store)
            _skip_used_numbers(store, previous)  # First, as what follows makes events.
            state = _state_of(store)
            unfinished_jobs = list(state.live)
            running = set(state.attempts_on_nodes())
            unfinished = _hold_unfinished(state, store)
            _merge_segments(home, staged, store, previous.same_jobs, running)
            revoked = _remove_revoked_tokens(home, staged, store, previous)
            _settle_identity(staged, store, previous)
            if not has_logs:
                store.restorer.assume_logs(set(store.restorer.jobs_with_unknown_logs()) - previous.whole_jobs)
            for path in list(_foreign_files(staged, store.restorer.job_ids(), unfinished_jobs, store)):
                _remove(path)
            outdated = list(_foreign_files(home, previous.same_jobs, unfinished_jobs, store))
            next_job_id = store.restorer.numbers().job + 1
        _end_orphans(home)
        aside = _swap(home, staged, outdated)
        return Restored(has_logs, unfinished, revoked, next_job_id, aside)
    finally:
        files.remove_tree(staged.path)


def _check_no_runner(home: Home) -> None:
    deadline = time.monotonic() + _RUNNER_EXIT_TIMEOUT
    while RunnerHandle.any_alive(home.runners):
        if time.monotonic() > deadline:
            raise _tasks_are_running(home)
        time.sleep(0.1)


def _tasks_are_running(home: Home) -> CannotServe:
    return CannotServe(f"tasks of {home.path} are running. Wait for them, or end them with `batchctl stop --kill`.")


def _end_orphans(home: Home) -> None:
    """Kills what dead runners have left, as the next server would if the restore did not take their journals away."""
    asyncio.run(recovery.examine_all(home.runners.glob(f"*/{protocol.JOURNAL}")))


@contextmanager
def _opened(backup: Path, staged: Home) -> Iterator[tuple[Store, bool]]:
    """Gives the store of the unpacked backup, and whether logs came with it."""
    try:
        staged.create()
        has_logs = _unpack(backup, staged)
        schema.check(staged.database, thoroughly=True, name=str(backup))
        with closing(Store(staged.database)) as store:
            yield store, has_logs
    except OSError as error:
        raise CannotServe(f"cannot restore {backup}: {error.strerror}. Nothing was changed.") from error
    except _BAD_ROWS as error:
        raise schema.damaged(str(backup), getattr(error, "orig", error)) from error


def _unpack(backup: Path, staged: Home) -> bool:
    with open(backup, "rb") as file:
        if file.read(len(_SQLITE_MAGIC)) != _SQLITE_MAGIC:
            return backup_format.unpack(backup, staged)
    # It may be the database of a server that crashed, whose newest commits are in the log beside it.
    if backup.with_name(f"{backup.name}-wal").exists():
        connections.copy(backup, staged.database)
    else:
        shutil.copyfile(backup, staged.database)
    return False


def _read_previous(home: Home, backup: Store) -> _Previous:
    previous = None
    has_tasks_on_ray = False
    if home.database.exists():
        # If it cannot be read, nobody can tell what runs on Ray. The next server stops what it does not know.
        with suppress(CannotServe, *_BAD_ROWS), closing(Store(home.database)) as store:
            has_tasks_on_ray = engines.last_engine(home) == "ray" and bool(_state_of(store).attempts_on_nodes())
            previous = _compare(home, store, backup)
    if has_tasks_on_ray:
        raise _tasks_are_running(home)
    if previous:
        return previous
    # With no recorded id, the logs were copied here by hand, or the home is of format 1.
    recorded_id = backups.recorded_id(home)
    backup_id = backup.restorer.home_id()
    same_jobs = backup.restorer.job_ids() if recorded_id in (None, backup_id) else set()
    whole_jobs = same_jobs & job_directories(home.logs).keys()
    return _Previous(is_origin=recorded_id == backup_id, same_jobs=same_jobs, whole_jobs=whole_jobs)


def _compare(home: Home, own: Store, backup: Store) -> _Previous:
    """`own` is the database that the home has now."""
    same_jobs = backup.restorer.jobs_shared_with(own.restorer)
    home_id = own.restorer.home_id()
    has_same_id = home_id == backup.restorer.home_id()
    # Homes of format 1 have no id, and kept no record of a revoked token but that it is gone.
    gone = {token.hash for token in backup.tokens.all()} - {token.hash for token in own.tokens.all()}
    is_origin = has_same_id and bool(home_id or same_jobs)
    may_be_origin = is_origin or (has_same_id and not _is_behind(own.restorer.numbers(), backup))
    # Another home has these jobs from an earlier restore, which may have brought no logs.
    with_logs = same_jobs if is_origin else same_jobs & job_directories(home.logs).keys()
    return _Previous(
        is_origin=is_origin,
        same_jobs=same_jobs,
        whole_jobs=with_logs - own.restorer.jobs_with_pruned_logs(),
        numbers=own.restorer.numbers(),
        revoked=gone if may_be_origin and not home_id else (),
    )


def _is_behind(numbers: Numbers, backup: Store) -> bool:
    """Whether the backup has handed out a higher number of any kind."""
    return any(own < in_backup for own, in_backup in zip(numbers, backup.restorer.numbers(), strict=True))


def _state_of(store: Store) -> State:
    return State(Cluster(), store.reader.live_records())


def _hold_unfinished(state: State, store: Store) -> Unfinished:
    """Holds unfinished jobs, whose tasks may have run since the backup, and marks their running attempts as lost."""
    now = time.time()
    jobs = [live.job for live in state.live.values() if not live.job.is_internal]
    for job in jobs:
        if job.state is not JobState.CREATED and not job.is_stopping:
            owner = own_user()._replace(user=job.user, os_user=job.os_user)  # An administrator's hold would bind them.
            on_hold(state, job, owner, now)
    pools.on_sleep_all(state, "a backup was restored", now)
    active = sorted(name for name, schedule in state.schedules.by_name.items() if not schedule.is_paused)
    for name in active:  # Their next times may have fired since the backup.
        schedules.on_set_paused(state, name, True, own_user(), now)
    service_requests.on_sleep_all(state, "a backup was restored", now)
    for waiting in [live.prefetched for live in state.prefetched_jobs.values() if live.prefetched]:
        on_report(state, Unstarted(waiting.id), now)
    lost = state.attempts_on_nodes()
    for attempt_id in lost:
        on_report(state, Ended(attempt_id, now, failure=_LOST), now)
    state.ended_with_follow_ups.clear()  # They would start unasked, and may have run since the backup.
    store.writer.commit(cycle.decide(state, now, may_start=False))
    held = [job for job in jobs if job.id in state.live and state.live[job.id].job.policy.held]
    job_ids = {job.id for job in jobs}
    return Unfinished(
        held=[job.id for job in held if not job.policy.held],
        held_before=[job.id for job in held if job.policy.held],
        ended=[job.id for job in jobs if job.id not in state.live],
        lost_attempts=sum(attempt_id.job_id in job_ids for attempt_id in lost),
        paused_schedules=active,
    )


def _skip_used_numbers(store: Store, previous: _Previous) -> None:
    """Only the backup's own home knows which numbers were used since. Any other home takes them from the clock.

    Those are higher than the numbers of every home so far, even of one into which this backup was restored before.
    """
    used = [previous.numbers] if previous.numbers else []
    if not previous.is_origin or not previous.numbers or _is_behind(previous.numbers, store):
        seconds = time.time() - _CLOCK_START
        last_id = int(seconds * _IDS_A_SECOND)
        used.append(
            Numbers(job=last_id, internal_job=last_id, operation=last_id, event=int(seconds * _EVENTS_A_SECOND))
        )
    store.restorer.skip_past(used)


def _remove_revoked_tokens(home: Home, staged: Home, store: Store, previous: _Previous) -> list[str]:
    """A token that was revoked since the backup must not work again. Returns the names of those."""
    revoked_since = {*previous.revoked, *tokens.revoked_in(home)} - tokens.revoked_in(staged)
    tokens.note_revoked(staged, revoked_since)
    return tokens.remove_revoked(store.tokens, staged)


def _settle_identity(staged: Home, store: Store, previous: _Previous) -> None:
    """The backup's own home may still be in use, so any other home gets an id of its own."""
    if not previous.is_origin:
        store.restorer.set_home_id(secrets.token_hex(16))
    staged.identity.write_text(store.restorer.home_id())


def _foreign_files(home: Home, job_ids: set[int], unfinished: list[int], store: Store) -> Iterator[Path]:
    """The files of a home that the restored database does not know.

    They are the directories of other jobs than these, the logs of attempts that began after the backup, and blobs.
    """
    logs = LogStore(home.logs)
    blobs = BlobStore(home.blobs)
    for parent in (home.logs, home.scratch):
        yield from (path for job_id, path in job_directories(parent).items() if job_id not in job_ids)
    for job_id in job_ids.intersection(unfinished):
        attempts = store.reader.all_attempts_after(AttemptId(job_id, -1, 0), one_task=False)
        yield from logs.files_of_other_attempts(job_id, (attempt.id for attempt in attempts if attempt.slot))
    for digests in in_steps(blobs.digests()):
        yield from map(blobs.path, store.blobs.unowned(digests))


def _merge_segments(
    home: Home, staged: Home, store: Store, same_jobs: set[int], running: Collection[AttemptKey]
) -> None:
    """Leaves in the staged segments the logs of the backup's attempts, whether the backup or the home has them.

    An attempt that was running in the backup may have ended since, and so be in a segment that its row does not name.
    """
    of_home = LogStore(home.logs).segments
    of_backup = LogStore(staged.logs).segments
    for number in sorted({*of_home.numbers(), *of_backup.numbers()}):
        logs = {attempt: log for attempt, log in of_home.logs_in(number).items() if attempt[0] in same_jobs}
        logs |= of_backup.logs_in(number)
        for attempt, log in logs.items():
            if attempt in running and store.retention.place_of_log(attempt)[1] is None:
                store.restorer.set_place_of_log(attempt, len(log.data), number)
        named = {attempt: log for attempt, log in logs.items() if store.retention.place_of_log(attempt)[1] == number}
        of_backup.write(number, named)


def _files_of(database: Path) -> list[Path]:
    return [database.with_name(f"{database.name}{suffix}") for suffix in ("-wal", "-shm", "")]


def _remove(path: Path) -> None:
    if path.is_dir():
        files.remove_tree(path)
    else:
        path.unlink()


def _move(path: Path, target: Path) -> None:
    """Logs and scratch directories may lie on another disk, and be too deep for `shutil.move` to copy."""
    if path.is_symlink() or not path.is_dir():
        shutil.move(path, target)
        return
    try:
        path.rename(target)
    except OSError:
        files.copy_tree(str(path), str(target))
        files.remove_tree(path)


def _swap(home: Home, staged: Home, outdated: list[Path]) -> Path | None:
    """Moves the staged files into the home. Returns the directory that has what they replace, if there was anything.

    The old database goes first and the new one comes last, so a crash leaves neither with the other's logs.
    """
    aside = home.path / time.strftime(f"before-restore-%Y%m%d-%H%M%S-{os.getpid()}")
    unpacked = (*job_directories(staged.logs).values(), *staged.logs.glob(SEGMENTS), *staged.blobs.glob("*"))
    arriving = {home.path / path.relative_to(staged.path): path for path in unpacked}
    staged.revoked_tokens.replace(home.revoked_tokens)
    # The runners' journals go too. They no longer list the attempts that ended since, which would count as unstarted.
    replaced = [*_files_of(home.database), home.runners, home.logs / SEGMENTS, *arriving, *outdated]
    for path in filter(os.path.lexists, replaced):
        target = aside / path.relative_to(home.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        _move(path, target)
    for target, path in arriving.items():
        target.parent.mkdir(exist_ok=True)
        _move(path, target)
    if home.blobs.exists():
        for path in (home.blobs, *home.blobs.glob("*")):
            durable.sync(path)
    engines.disown_attempts(home)
    staged.identity.replace(home.identity)
    durable.rename(staged.database, home.database)
    return aside if aside.exists() else None
