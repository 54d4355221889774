"""Lists, sets and removes users' limits."""

from batchctl.app.commits.loop import CommitLoop
from batchctl.core.inputs import limits
from batchctl.core.inputs.limits import LimitView
from batchctl.core.model.declared import Limit
from batchctl.core.model.principal import Principal
from batchctl.core.state.limits import DEFAULT
from batchctl.core.state.state import State
from batchctl.errors import Invalid
from batchctl.spec import checks


class Limits:
    """A `user` of None means the default limit."""

    def __init__(self, commits: CommitLoop) -> None:
        self._commits = commits

    async def all(self) -> list[LimitView]:
        """Anybody may see the limits, as they explain why jobs wait and reveal no more than the queue does."""
        return await self._commits.read(limits.views)

    async def set(self, user: str | None, changes: Limit, by: Principal) -> LimitView:
        key = _key_of(user)
        if changes == Limit():
            names = ("cpus", "gpus", "memory", "queued", "priority", "timeout")
            listed = ", ".join(f"`{name}`" for name in names)
            raise Invalid("limit", f"sets nothing. Give one of {listed}.", mentions=names)

        def change(state: State, now: float) -> LimitView:
            limits.on_set(state, key, changes, now)
            return limits.view_of(state, key)

        return await self._commits.apply(change, by)

    async def remove(self, user: str | None, by: Principal) -> None:
        key = _key_of(user)
        await self._commits.apply(lambda state, now: limits.on_remove(state, key, now), by)


def _key_of(user: str | None) -> str:
    if user is None:
        return DEFAULT
    if not user:
        raise Invalid("user", "is empty. Name a user, or ask for the default limit.")
    checks.check_label("user", user)  # The name of an OS user can have characters that a token's cannot.
    return user
