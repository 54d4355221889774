"""Who is calling, and which jobs they may change."""

from dataclasses import dataclass

from batchctl.core.errors import Forbidden, echo
from batchctl.core.records import Job
from batchctl.store.tokens import Role


@dataclass(frozen=True, slots=True)
class Caller:
    user: str
    role: Role
    has_token: bool  # Otherwise it is the server's own OS user.

    def may_change(self, job: Job) -> bool:
        return self.role is Role.ADMIN or job.user == self.user

    def check_may_change(self, job: Job) -> None:
        if not self.may_change(job):
            raise Forbidden(f"{job.title} belongs to {echo(job.user)}. Only they or an administrator may change it.")
