"""Tells of the nodes, and drains them."""

from batchctl.app.commits.loop import CommitLoop
from batchctl.core import nodes
from batchctl.core.nodes import NodeView
from batchctl.core.state import State


class Nodes:
    def __init__(self, commits: CommitLoop) -> None:
        self._commits = commits

    @property
    def trouble(self) -> str | None:
        return self._commits.state.cluster.trouble

    def all(self) -> list[NodeView]:
        state = self._commits.state
        return [nodes.view_of(state, name) for name in sorted(state.cluster.nodes)]

    def named(self, name: str) -> NodeView:
        return nodes.view_of(self._commits.state, name)

    async def drain(self, name: str, within: float | None) -> NodeView:
        def change(state: State, now: float) -> NodeView:
            nodes.on_drain(state, name, None if within is None else now + within)
            return nodes.view_of(state, name)

        return await self._commits.apply(change)

    async def undrain(self, name: str) -> NodeView:
        def change(state: State, _: float) -> NodeView:
            nodes.on_undrain(state, name)
            return nodes.view_of(state, name)

        return await self._commits.apply(change)
