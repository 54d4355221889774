"""Each user's share: what their tasks hold now, plus what they have held lately.

Both are parts of the cluster, from 0 to 1. The second is an average over time, in which older use counts less. So a
user who had the whole cluster for one half-life starts half a cluster behind one who had none of it.
"""

from collections.abc import Mapping

from batchctl.core.model.records import RecentUse
from batchctl.core.state.capacity import amounts
from batchctl.core.state.ledger import Ledger
from batchctl.core.state.live import LiveSlot

# Decay reorders the users, so it is applied in steps of this many half-lives. Too low ranks all users anew in every
# commit; too high overstates older use.
_STEP = 0.01
# A user's use is stored once it has grown by this part, so that a stream of short jobs adds no write to each commit.
_STORED_PRECISION = 0.01
_NEGLIGIBLE_SHARE = 1e-4  # A smaller share is stored no more precisely than this one.


class FairShare:
    def __init__(self, ledger: Ledger, half_life: float | None, stored: Mapping[str, RecentUse]) -> None:
        """With no `half_life`, only what users hold now counts."""
        self._ledger = ledger
        self._half_life = half_life
        self._recent = dict(stored)
        self._unstored: dict[str, float] = {}
        self._worth_storing: dict[str, RecentUse] = {}
        self._decayed_to = 0.0

    def share_of(self, user: str) -> float:
        return self._ledger.share_of(user) + self.recent_use_of(user, self._decayed_to)

    def recent_use_of(self, user: str, now: float) -> float:
        use = self._recent.get(user)
        if use is None or not self._half_life:
            return 0
        return use.share * float(0.5 ** (max(now - use.at, 0) / self._half_life))

    def decay(self, now: float) -> bool:
        """Lets older use count less, if enough time has passed. Returns whether the shares have changed."""
        if not self._half_life or abs(now - self._decayed_to) < _STEP * self._half_life:
            return False
        self._decayed_to = now
        return True

    def charge(self, slot: LiveSlot) -> None:
        """Adds the use of a slot that has been freed."""
        if not self._half_life or slot.used_until <= slot.used_since:
            return
        weight = 1 - 0.5 ** ((slot.used_until - slot.used_since) / self._half_life)
        added = self._ledger.dominant_share(amounts(slot.shape)) * weight
        use = RecentUse(self.recent_use_of(slot.user, slot.used_until) + added, slot.used_until)
        self._recent[slot.user] = use
        unstored = self._unstored.pop(slot.user, 0) + added
        if unstored >= _STORED_PRECISION * max(use.share, _NEGLIGIBLE_SHARE):
            self._worth_storing[slot.user] = use
        else:
            self._unstored[slot.user] = unstored

    def take_worth_storing(self) -> dict[str, RecentUse]:
        taken, self._worth_storing = self._worth_storing, {}
        return taken
