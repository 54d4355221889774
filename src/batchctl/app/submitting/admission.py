"""Refuses a new job that this server cannot or may not run, and warns of the parts of a spec that have no effect.

The checks that depend on other jobs or on the nodes are in `core`, and run later, in the commit loop.
"""

import shutil

from batchctl import units
from batchctl.app.config.settings import Settings
from batchctl.app.launching import scratch, transfers, warnings
from batchctl.app.notifications.notifiers import Notifiers
from batchctl.app.principals import account_of
from batchctl.core.model.principal import Principal
from batchctl.engines.engine import Engine
from batchctl.errors import Exhausted
from batchctl.home import Home
from batchctl.spec import job_checks
from batchctl.spec.spec import JobSpec, Submission


class SubmissionLimits:
    """Stops new work while the server has too many unfinished jobs, or too little free disk."""

    def __init__(self, home: Home, settings: Settings) -> None:
        self._home = home
        self._settings = settings

    def check(self, unfinished: int, new: int) -> None:
        most = self._settings.max_unfinished_jobs
        if unfinished + new > most:
            limit = "which is the limit" if unfinished == most else f"and {new:,} more would pass the limit, {most:,}"
            raise Exhausted(
                f"{unfinished:,} jobs are unfinished, {limit}. Make one job of many tasks, or wait for some to "
                "end. The server's setting max_unfinished_jobs raises the limit.",
                setting="max_unfinished_jobs",
            )
        self.check_free_disk()

    def check_free_disk(self) -> None:
        free = shutil.disk_usage(self._home.path).free
        if free < self._settings.min_free_disk:
            raise Exhausted(
                f"the server's disk has {units.size(free)} free, and it takes no new jobs below "
                f"{units.size(self._settings.min_free_disk)} (the setting min_free_disk). Free some space there, as "
                "with `batchctl rm`.",
                setting="min_free_disk",
            )


class Admission:
    def __init__(
        self, home: Home, settings: Settings, limits: SubmissionLimits, notifiers: Notifiers, engine: Engine
    ) -> None:
        self.limits = limits
        self._home = home
        self._settings = settings
        self._notifiers = notifiers
        self._engine = engine

    def check(self, submission: Submission, by: Principal) -> None:
        spec = submission.spec
        job_checks.check_spec(spec, submission.inheritance, self._settings.spec_limits)
        if submission.retry_of:
            # Its notifiers and buckets are not checked: a retry has no way to leave out one that has been removed.
            self._check_can_run_as(spec, submission.os_user)
        else:
            self.check_access(spec, by.os_user, by)
            transfers.check_buckets(submission, by, self._settings)

    def check_access(self, spec: JobSpec, os_user: str | None, by: Principal) -> None:
        """Raises unless the volumes, secrets, paths and notifiers that the spec names exist and may be used."""
        self._check_can_run_as(spec, os_user)
        self._notifiers.check_named(spec, by)

    def warnings(self, spec: JobSpec, *, is_worker: bool = False) -> list[str]:
        return warnings.about_job(spec, self._engine.cluster, is_worker)

    def _check_can_run_as(self, spec: JobSpec, os_user: str | None) -> None:
        self._settings.volumes_and_secrets.check_grants(spec, os_user)
        self._settings.check_provides(spec)
        scratch.check_paths(spec, self._home, account_of(os_user))
