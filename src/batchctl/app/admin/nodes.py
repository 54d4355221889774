"""Lists and drains nodes, and sets the totals of named resources."""

from batchctl.app.commits.loop import CommitLoop
from batchctl.app.monitoring.sampling import Sampling
from batchctl.core.inputs import limits, nodes
from batchctl.core.inputs.nodes import NodeView
from batchctl.core.model.principal import Principal
from batchctl.core.state.state import State
from batchctl.spec import checks


class Nodes:
    def __init__(self, commits: CommitLoop, sampling: Sampling) -> None:
        self.refresh_gpus = sampling.refresh_gpus
        self._commits = commits

    @property
    def trouble(self) -> str | None:
        """Why the cluster or some of its nodes cannot be reached, if that is so."""
        cluster = self._commits.state.cluster
        return cluster.why_unreachable(sorted(cluster.silent))

    def all(self) -> list[NodeView]:
        state = self._commits.state
        return [nodes.view_of(state, name) for name in sorted(state.cluster.nodes)]

    def named(self, name: str) -> NodeView:
        return nodes.view_of(self._commits.state, name)

    async def drain(self, name: str, within: float | None, by: Principal) -> NodeView:
        """Starts no more tasks on the node. Those that still run after `within` seconds are stopped."""

        def change(state: State, now: float) -> NodeView:
            nodes.on_drain(state, name, None if within is None else now + within)
            return nodes.view_of(state, name)

        return await self._commits.apply(change, by)

    async def undrain(self, name: str, by: Principal) -> NodeView:
        def change(state: State, _: float) -> NodeView:
            nodes.on_undrain(state, name)
            return nodes.view_of(state, name)

        return await self._commits.apply(change, by)

    def resources(self) -> list[tuple[str, int, int]]:
        """The named resources, each with its total and how much is in use."""
        ledger = self._commits.state.ledger
        return [(name, total, ledger.used(name)) for name, total in sorted(ledger.totals.items())]

    async def set_total(self, name: str, total: int | None, by: Principal) -> None:
        """Sets how much there is of a named resource. None deletes it."""
        checks.check_resource_name("name", name)
        checks.check_not_negative("total", total or 0)
        await self._commits.apply(lambda state, _: limits.on_set_total(state, name, total), by)
