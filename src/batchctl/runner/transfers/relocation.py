"""Points the paths of a launch at a copy of its working directory."""

import os
from typing import NamedTuple

from batchctl.runner.containers.images import ARCHIVES
from batchctl.runner.launch_options import Bind, Container, SandboxPlan
from batchctl.runner.protocol import Launch


def relocated(launch: Launch, workdir: str) -> Launch:
    return _Move(launch["workdir"].rstrip("/"), workdir).launch(launch)


class _Move(NamedTuple):
    """Rewrites paths on the node. Those inside a container stay as their user wrote them."""

    old: str
    new: str

    def launch(self, launch: Launch) -> Launch:
        plan = launch.get("sandbox")
        return launch | {
            "workdir": self.new,
            "env": launch["env"] | {"PWD": self.new},
            "steps": [step | {"script_path": self._path(step["script_path"])} for step in launch["steps"]],
            "sandbox": self._plan(plan) if plan else None,
        }

    def _plan(self, plan: SandboxPlan) -> SandboxPlan:
        return plan | {
            "containers": [self._container(container) if container else None for container in plan["containers"]],
            "roots": list(map(self._path, plan["roots"])),
            "supplies": [supply | {"copy_of": self._path(supply["copy_of"])} for supply in plan["supplies"]],
            "volumes": [self._bind(bind) | {"target": self._path(bind["target"])} for bind in plan["volumes"]],
            "is_workdir_a_copy": self.new != os.path.expanduser("~"),
        }

    def _container(self, container: Container) -> Container:
        kind, _, archive = container["image"].partition(":")
        workdir = [Bind(source=self.new, target=self.old, read_only=False)] if container["shares_workdir"] else []
        return container | {
            "image": f"{kind}:{self._path(archive)}" if f"{kind}:" in ARCHIVES else self._path(container["image"]),
            "shares_workdir": False,
            "binds": [*workdir, *map(self._bind, container["binds"])],
            "script_path": self._path(container["script_path"]),
        }

    def _bind(self, bind: Bind) -> Bind:
        return bind | {"source": self._path(bind["source"])}

    def _path(self, path: str) -> str:
        is_below = path and f"{path}/".startswith(f"{self.old}/")
        return f"{self.new}{path.removeprefix(self.old)}" if is_below else path
