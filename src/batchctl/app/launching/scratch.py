"""Gives a job that names no working directory one of its own, and keeps its paths out of the server's files.

The home directory of a service's user is often the server's home itself, where `rm -rf logs` would erase every log.
"""

import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from batchctl import buckets, os_users
from batchctl.app.config.settings import Settings
from batchctl.app.principals import own_user
from batchctl.core.model.principal import Account
from batchctl.engines.local.user_files import UserFiles, give_to_user
from batchctl.errors import Invalid, WrongState, quoted
from batchctl.home import Home
from batchctl.spec.spec import JOB_WORKDIR, JobSpec, Step, Submission


def account_of_jobs(account: Account, home: Home) -> Account:
    """The account that jobs see. If its home directory is the server's home, they get a directory of their own."""
    is_shared = account.name == own_user().user and os.path.realpath(account.directory) == os.path.realpath(home.path)
    return account._replace(directory=str(home.jobs_home)) if is_shared else account


def user_files_of(home: Home, settings: Settings) -> UserFiles:
    return UserFiles(home.logs, home.users, Path(settings.users_directory))


def directory_of(job_id: int, home: Home, os_user: str | None, settings: Settings) -> str:
    """Makes the job's scratch directory. If that fails, its attempts will say that they cannot enter it."""
    directory = f"{home.scratch}/{job_id}"
    with suppress(OSError, WrongState):
        if user := os_users.other(os_user):
            directory = str(user_files_of(home, settings).path_of("scratch", str(job_id)))
            give_to_user(Path(directory), user)
        else:
            os.makedirs(directory, exist_ok=True)
    return directory


def with_workdir(submission: Submission, job_id: int, home: Home, account: Account, settings: Settings) -> JobSpec:
    """The job's spec, with its scratch directory as the working directory if it names none.

    It also makes the directories that the runner cannot make.
    """
    spec = submission.spec
    if account.directory == str(home.jobs_home):
        with suppress(OSError):  # At each launch, since a job may have removed it.
            home.jobs_home.mkdir(exist_ok=True)
    if spec.workdir or spec.policy.pool:  # A task of a pool runs in its worker's directory.
        return spec
    # A runner of ours makes the directory itself, which spares the event loop. A Ray node must find it there already.
    if submission.os_user or settings.engine == "ray":
        workdir = directory_of(job_id, home, submission.os_user, settings)
    else:
        workdir = f"{home.scratch}/{job_id}"
    return replace(
        spec,
        workdir=workdir,
        # Outputs must outlive the job, and the scratch directory does not.
        output_dir=spec.output_dir and account.resolve(spec.output_dir),
        steps=tuple(map(_in_workdir_of_image, spec.steps)),
    )


def check_paths(spec: JobSpec, home: Home, account: Account) -> None:
    """Refuses a relative path that leads into the server's home, which its user cannot foresee. Absolute ones pass."""
    if account.name != own_user().user:  # The kernel keeps that user out, and root must not follow their links.
        return
    for field, given in (("workdir", spec.workdir), ("output_dir", spec.output_dir)):
        is_absolute = os.path.isabs(given) or buckets.is_url(given)
        if not given or is_absolute or (os.path.isabs(spec.workdir) and not given.startswith("~")):
            continue
        of_jobs = account_of_jobs(account, home)
        resolved = of_jobs.resolve(spec.workdir)
        if field == "output_dir":
            resolved = of_jobs.resolve(given, start=resolved)
        path = Path(os.path.realpath(resolved))
        if path.is_relative_to(home.path.resolve()) and not path.is_relative_to(home.jobs_home.resolve()):
            problem = f"{quoted(given)} would lie among the server's own files, in {home.path}."
            raise Invalid(field, f"{problem} Give an absolute path outside it.")


def _in_workdir_of_image(step: Step) -> Step:
    """A container keeps its image's working directory, since the image's own command may need the files there."""
    if step.container and step.container.workdir == JOB_WORKDIR:
        return replace(step, container=replace(step.container, workdir=""))
    return step
