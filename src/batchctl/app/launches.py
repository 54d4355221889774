"""Works out what an attempt starts with. Its environment is built from empty, never from the server's."""

import os
import pwd
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from batchctl.core.decision import Start
from batchctl.core.spec import MILLI, Inheritance, Submission
from batchctl.engines.engine import Launch
from batchctl.home import Home
from batchctl.logs.layout import log_path
from batchctl.runner.protocol import MARKER

# Holds what we set OMP_NUM_THREADS to, so that a job which this task submits can tell ours from its user's.
_OUR_THREADS = "BATCHCTL_THREADS"
# These describe the submitter, not the new job. Other BATCH_* names, such as BATCH_SIZE, are the user's.
_NOT_INHERITED = {
    *("BATCH_JOB_ID", "BATCH_TASK_INDEX", "BATCH_TASK_COUNT", "BATCH_TASK_RETRY_ATTEMPT"),
    *("BATCH_INPUT", "BATCH_OUTPUT", "BATCHCTL_TOKEN", MARKER, _OUR_THREADS),
}


@dataclass(frozen=True, slots=True)
class Account:
    """The OS user as whom the server and its tasks run."""

    name: str
    directory: str

    @classmethod
    def current(cls) -> Self:
        name, directory = str(os.geteuid()), os.path.expanduser("~")
        with suppress(KeyError):  # A container may run as a user who has no name.
            name = pwd.getpwuid(os.geteuid()).pw_name
        return cls(name, directory if os.path.isdir(directory) else "/")

    def resolve(self, path: str) -> str:
        """Makes a caller's path absolute, as if it was typed in this user's home directory."""
        if path == "~" or path.startswith("~/"):
            path = path[2:].lstrip("/")
        return os.path.join(self.directory, path) if path else self.directory


class Launches:
    def __init__(self, home: Home, account: Account, path: str) -> None:
        self._logs = home.logs
        self._account = account
        self._bare = Inheritance(
            env={
                "PATH": path,
                "HOME": account.directory,
                "USER": account.name,
                "LOGNAME": account.name,
                "LANG": "C.UTF-8",
                "BATCHCTL_HOME": str(home.path),
            }
        )

    def of(self, start: Start, submission: Submission) -> Launch:
        spec, inheritance = submission.spec, submission.inheritance or self._bare
        attempt_id, policy = start.attempt.id, start.job.policy
        workdir = self._account.resolve(spec.workdir)
        env = {"PYTHONUNBUFFERED": "1", **_inherited(inheritance.env), "PWD": workdir, **spec.env}
        if "OMP_NUM_THREADS" not in env:
            env["OMP_NUM_THREADS"] = env[_OUR_THREADS] = str(max(policy.shape.cpu_milli // MILLI, 1))
        env["BATCH_JOB_ID"] = str(attempt_id.job_id)
        env["BATCH_TASK_INDEX"] = str(attempt_id.task_index)
        env["BATCH_TASK_COUNT"] = str(policy.task_count)
        env["BATCH_TASK_RETRY_ATTEMPT"] = str(attempt_id.number)
        return Launch(
            attempt_id=attempt_id,
            steps=spec.steps,
            env=env,
            workdir=workdir,
            umask=inheritance.umask,
            limits=inheritance.limits,
            grace=spec.grace,
            log=log_path(self._logs, *attempt_id),
        )


def _inherited(env: dict[str, str]) -> dict[str, str]:
    kept = {key: value for key, value in env.items() if key not in _NOT_INHERITED}
    if env.get(_OUR_THREADS) == env.get("OMP_NUM_THREADS"):
        kept.pop("OMP_NUM_THREADS", None)
    return kept
