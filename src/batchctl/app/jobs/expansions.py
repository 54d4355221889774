"""Lists the inputs of the jobs with `expand_at_start` that have become ready, each as its owner.

Nothing is stored until a list is whole. So a new server, or this one after a failed commit, simply lists them again.
"""

import asyncio
import json
import logging
import re
from collections import defaultdict
from functools import partial

from msgspec.structs import replace

from batchctl import buckets, os_users, units
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.commits.watchers import EXPANDABLE, Watchers
from batchctl.app.config.settings import Settings
from batchctl.app.launching import transfers
from batchctl.app.principals import account_of
from batchctl.buckets.credentials import Access
from batchctl.core.inputs import submit
from batchctl.errors import Unavailable, UserError
from batchctl.inputs import raise_if_shortage
from batchctl.spec import checks, job_checks, sweep_checks
from batchctl.spec.spec import JobSpec, Lists
from batchctl.store.job_cache import JobCache
from batchctl.store.lists import ListBuilder
from batchctl.store.store import StoreError

logger = logging.getLogger(__name__)

_LISTINGS_AT_ONCE = 2  # for each OS user, so that one user's slow file system delays no other's jobs
_RETRY_DELAY = 3.0
_MOST_STARS_IN_THREAD = 3


class Expansions:
    def __init__(self, commits: CommitLoop, job_cache: JobCache, watchers: Watchers, settings: Settings) -> None:
        self._commits = commits
        self._job_cache = job_cache
        self._watchers = watchers
        self._settings = settings
        self._allowed = settings.spec_limits
        self._under_way: dict[int, asyncio.Task[None]] = {}
        self._turns: dict[str | None, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_LISTINGS_AT_ONCE))
        self._had_due_jobs = False  # as of the last decision

    def after_decision(self) -> None:
        """Wakes `start_due` while any job waits for its list, and once more after the last."""
        has_due_jobs = bool(self._commits.state.index.expandable)
        if has_due_jobs or self._had_due_jobs:
            self._watchers.wake([EXPANDABLE])
        self._had_due_jobs = has_due_jobs

    async def start_due(self) -> None:
        """Starts a listing for each job that waits for one, and cancels those of jobs that no longer wait."""
        due = await self._commits.read(lambda state: {*state.index.expandable})
        for job_id in self._under_way.keys() - due:
            self._under_way[job_id].cancel()
        if not self._commits.is_dispatching:
            return
        for job_id in sorted(due - self._under_way.keys()):
            self._under_way[job_id] = asyncio.create_task(self._expand(job_id))
            self._under_way[job_id].add_done_callback(partial(self._forget, job_id))

    def _forget(self, job_id: int, _: object) -> None:
        del self._under_way[job_id]
        self._watchers.wake([EXPANDABLE])  # The job may still wait, as after a failed commit.

    async def _expand(self, job_id: int) -> None:
        try:
            await self._list_and_commit(job_id)
        except (Unavailable, StoreError, OSError):
            await asyncio.sleep(_RETRY_DELAY)

    async def _list_and_commit(self, job_id: int) -> None:
        try:
            spec, lists, note = await self._list(job_id)
        except StoreError:
            raise
        except (UserError, OSError) as error:
            if isinstance(error, OSError):
                raise_if_shortage(error)
            problem = f"its inputs could not be listed: {error}"
        except Exception:
            logger.exception("internal error; the job fails", extra={"job_id": job_id})
            problem = "its inputs could not be listed because of an error in the server, which its log shows"
        else:
            await self._commits.apply(lambda state, now: submit.on_listed(state, job_id, spec, lists, note, now))
            return
        await self._commits.apply(lambda state, now: submit.on_not_listed(state, job_id, problem, now))

    async def _list(self, job_id: int) -> tuple[JobSpec, Lists, str]:
        """Returns the spec with its inputs, their lists, and a note for the job's events."""
        job = self._job_cache.job(job_id)
        submission = self._job_cache.submission(job_id)
        submitted = submission.spec
        access = None
        if buckets.is_url(submitted.each_file) or buckets.is_url(submitted.output_dir):
            access = transfers.bucket_access(submission, job, self._settings)
        async with self._turns[job.os_user]:
            inputs, root, input_warnings = await _list_inputs(submitted, job.os_user, access)
            columns, rows, row_warnings = await _read_table(submitted, job.os_user)
            spec, lists = await asyncio.to_thread(self._with_lists, submitted, inputs, root, columns, rows)
        found = []
        if spec.each_file or spec.each_line:
            found.append(units.count(len(inputs), "input"))
        if rows:
            found.append(units.count(len(rows), "row"))
        note = "; ".join([f"found {' and '.join(found)} to process", *input_warnings, *row_warnings])
        return spec, lists, note

    def _with_lists(
        self, spec: JobSpec, inputs: list[str], root: str, columns: list[str], rows: list[dict[str, str]]
    ) -> tuple[JobSpec, Lists]:
        """Checks what was found, as it would be checked in a request, and puts it into the spec."""
        if not inputs and (spec.each_file or spec.each_line):
            return spec, {}
        checks.check_limit("inputs", len(inputs), "entries", self._allowed.tasks)
        job_checks.check_inputs(inputs, 0, root)
        for row in rows:
            checks.check_env("each_row", row)
        lists = {}
        for field, entries in (("inputs", inputs), ("task_env", list(map(json.dumps, rows)))):
            if entries:
                builder = ListBuilder()
                builder.extend(entries)
                digest, chunks = builder.finish()
                lists[digest] = chunks
                spec = replace(spec, **{field: digest})
        policy = replace(spec.policy, task_count=len(inputs), awaits_inputs=False)
        spec = replace(spec, input_root=root, policy=policy)
        if spec.sweep:
            spec = replace(spec, sweep=replace(spec.sweep, columns=tuple(columns)))
            spec = sweep_checks.with_sweep_tasks(spec, {"inputs": len(inputs), "task_env": len(rows)})
        job_checks.check_spec(spec, None, self._allowed)
        return spec, lists


async def _read_table(spec: JobSpec, os_user: str | None) -> tuple[list[str], list[dict[str, str]], list[str]]:
    """Returns the columns and rows of `each_row`, and warnings."""
    from batchctl.inputs import at_start  # Slow to load.

    if not spec.each_row:
        return [], [], []
    account = account_of(os_user)
    path = account.resolve(spec.each_row, account.resolve(spec.workdir))
    return await os_users.call_as(os_user, at_start.read_table, path)


async def _list_inputs(spec: JobSpec, os_user: str | None, access: Access | None) -> tuple[list[str], str, list[str]]:
    """Returns the inputs of `each_file` or `each_line`, the directory that they lie below, and warnings."""
    from batchctl.inputs import at_start  # Slow to load.

    if not (spec.each_file or spec.each_line):
        return [], "", []
    account = account_of(os_user)
    workdir = account.resolve(spec.workdir)
    output_dir = spec.output_dir and account.resolve(spec.output_dir, workdir)
    if spec.each_line:
        path = account.resolve(spec.each_line, workdir)
        return await os_users.call_as(os_user, at_start.list_lines, path, workdir, output_dir, spec.input_root)
    command = "\n".join(text for step in spec.steps for text in (step.script, *step.command))
    # Even the server's own user may need a separate process. A bucket is listed with the job's variables, and a slow
    # match in a thread would hold the GIL and stop the whole server.
    needs_process = access is not None or _may_match_slowly(spec.each_file)
    run_as = (os_users.other(os_user) or os_users.own()) if needs_process else os_user
    return await os_users.call_as(
        run_as,
        at_start.list_files,
        spec.each_file,
        workdir,
        output_dir,
        command,
        access,
        skip_existing=spec.skip_existing,
    )


def _may_match_slowly(pattern: str) -> bool:
    """An extglob group can take exponential time, and each further `*` multiplies it by the length of a name."""
    return "(" in pattern or len(re.findall(r"\*+", pattern)) > _MOST_STARS_IN_THREAD
