"""Gives the runner a submitter's umask and limits, for the instant in which it starts a process."""

import os
import resource

Limits = dict[str, tuple[int, int, int]]  # by name: the number, the soft limit and the hard one


def own_limits() -> Limits:
    return {
        name.removeprefix("RLIMIT_").lower(): (number, *resource.getrlimit(number))
        for name, number in vars(resource).items()
        if name.startswith("RLIMIT_")
    }


class Submitter:
    """A context manager that can be entered again and again, as all tasks of a job share one."""

    def __init__(self, own: Limits, umask: int, limits: dict[str, int]) -> None:
        self.umask, self.limits = umask, limits
        self._own_umask = 0
        self._changes: list[tuple[int, int, int, int]] = []
        for name, wanted in limits.items():
            number, soft, hard = own[name]
            allowed = wanted if hard == resource.RLIM_INFINITY or 0 <= wanted <= hard else hard
            if allowed != soft:
                self._changes.append((number, soft, allowed, hard))

    def __enter__(self) -> None:
        self._own_umask = os.umask(self.umask)
        try:
            for number, _, allowed, hard in self._changes:
                resource.setrlimit(number, (allowed, hard))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for number, soft, _allowed, hard in self._changes:
            resource.setrlimit(number, (soft, hard))
        os.umask(self._own_umask)
