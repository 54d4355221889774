"""Says whom an OS user acts as, and gives an OS user to the tokens and jobs that have none."""

import logging
import os
import pwd

from batchctl import os_users
from batchctl.app.access.tokens import Tokens
from batchctl.app.cancellation import uninterrupted
from batchctl.app.commits.loop import CommitLoop
from batchctl.app.config.settings import Settings
from batchctl.app.launching.environment import job_reference
from batchctl.app.notifications.notifiers import Notifiers
from batchctl.app.principals import own_user
from batchctl.core.inputs import os_user_assignment
from batchctl.core.model.principal import Account, Principal, Role
from batchctl.core.model.records import Job
from batchctl.errors import NotFound, quoted
from batchctl.store.job_cache import JobCache
from batchctl.store.tokens import TokenTable

logger = logging.getLogger(__name__)


class Users:
    def __init__(
        self,
        settings: Settings,
        tokens: Tokens,
        notifiers: Notifiers,
        table: TokenTable,
        commits: CommitLoop,
        job_cache: JobCache,
    ) -> None:
        self._settings = settings
        self._tokens = tokens
        self._notifiers = notifiers
        self._table = table
        self._commits = commits
        self._job_cache = job_cache
        self._uid = os.geteuid()

    def principal_of(self, uid: int, job: str = "") -> Principal | None:
        """For a caller who has no token, and whom the kernel names. `job` is its BATCHCTL_JOB, if it is in a task."""
        caller = self._by_uid(uid)
        if job and (found := self._job_with(job)) and self._runs_as(found, uid):
            return caller if caller and caller.owns(found) else self._owner_of(found, caller)
        return caller

    async def open(self) -> None:
        await self._tokens.open()
        if self._settings.runs_as_submitter:
            await self._commits.apply(os_user_assignment.on_require_os_users)

    async def assign(self, user: str, os_user: str, by: Principal) -> os_user_assignment.Assigned:
        """Gives the OS user to all that belongs to that name and has none. Safe to repeat."""
        os_users.other(os_user)
        return await uninterrupted(self._assign(user, os_user, by))

    async def _assign(self, user: str, os_user: str, by: Principal) -> os_user_assignment.Assigned:
        # First, so that a schedule which fires in between copies the OS user from its template.
        ended = await self._commits.write(self._table.assign, user, os_user)
        self._job_cache.forget()
        has_token = self._tokens.note_assigned(user, os_user)
        has_notifier = await self._notifiers.assign(user, os_user)
        assigned = await self._commits.apply(
            lambda state, now: os_user_assignment.on_assign(state, user, os_user, now), by
        )
        if not (assigned.jobs or assigned.running or ended or has_notifier or self._tokens.named(user)):
            raise NotFound(f"{quoted(user)} has no token, and nothing that lacks an OS user.", field="user")
        logger.info("assigned an OS user", extra={"user": user, "os_user": os_user, "by": by.user})
        return assigned._replace(jobs=assigned.jobs + ended, has_token=has_token)

    def _by_uid(self, uid: int) -> Principal | None:
        settings = self._settings
        if not settings.runs_as_submitter:
            return own_user() if uid == self._uid else None
        try:
            entry = pwd.getpwuid(uid)
        except KeyError:
            return None
        name = entry.pw_name
        if os_users.is_admin(name, settings.admins):
            role = Role.ADMIN
        elif settings.submitters is None or os_users.is_listed(name, settings.submitters):
            role = Role.READ_WRITE
        else:
            role = Role.READ_ONLY
        return Principal(name, role, Account(name, entry.pw_dir), os_user=name, is_trusted=False)

    def _job_with(self, reference: str) -> Job | None:
        """None for a job of another server, which a task's own test of batchctl may well name."""
        number = reference.partition("@")[0]
        if not (len(number) < 19 and number.isascii() and number.removeprefix("-").isdecimal()):
            return None
        live = self._commits.state.live.get(int(number))
        job = live.job if live else self._commits.find(int(number))
        return job if job and job_reference(job) == reference else None

    def _runs_as(self, job: Job, uid: int) -> bool:
        if job.os_user is None:
            return uid == self._uid
        try:
            return pwd.getpwnam(job.os_user).pw_uid == uid
        except KeyError:
            return False

    def _owner_of(self, job: Job, caller: Principal | None) -> Principal:
        """Any process of the job's OS user can name the job. So it makes nobody an administrator who was none."""
        token, is_admin = self._tokens.named(job.user), bool(caller and caller.role is Role.ADMIN)
        if token and token.os_user == job.os_user:
            role = min(token.role, Role.ADMIN if is_admin else Role.READ_WRITE)
        else:  # Its token has been revoked, or SkyPilot's AddJob named its user.
            role = Role.READ_WRITE if is_admin else Role.READ_ONLY
        return self._tokens.principal_for(job.user, role, job.os_user)._replace(has_token=False)
