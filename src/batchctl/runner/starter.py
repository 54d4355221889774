"""Starts the steps of one attempt, each with its variables, under its memory limit and in its container."""

import os
from contextlib import suppress

from batchctl.runner import gpus, proc, protocol
from batchctl.runner.cgroup import Cgroup
from batchctl.runner.containers.forks import StepFailure
from batchctl.runner.containers.sandbox import Sandbox
from batchctl.runner.errors import NotRunning, as_start_error
from batchctl.runner.host import Host
from batchctl.runner.memory import MemoryGuard
from batchctl.runner.process_tree import ProcessTree
from batchctl.runner.protocol import HOSTS_VARIABLE, Assignment, Launch, Step
from batchctl.runner.reactor import Callback
from batchctl.runner.spawn import Stdio


class Starter:
    def __init__(
        self, host: Host, launch: Launch, assignment: Assignment, tree: ProcessTree, output: int, channel: int | None
    ) -> None:
        self._host = host
        self._launch = launch
        self._assignment = assignment
        self._tree = tree
        self._stdio = Stdio(host.spawner.unreadable if launch.get("unreadable_stdin") else -1, output, output)
        self._position = 0  # of the latest step that has started
        self._channel = channel
        self._memory: MemoryGuard | None = None
        self._files: list[str] = []  # that may have been written for it
        plan = launch.get("sandbox")
        self._sandbox = Sandbox(host, assignment["id"], launch, plan, tree, output) if plan else None
        self.steps = self._sandbox.steps if self._sandbox else launch["steps"]

    @property
    def pulls_images(self) -> bool:
        return self._sandbox is not None and self._sandbox.has_images

    @property
    def peak_memory(self) -> int | None:
        # With a container, the largest process may be the runtime's.
        return max(0 if self.pulls_images else self._tree.largest, self._memory.peak if self._memory else 0) or None

    def is_preparation(self, step: Step) -> bool:
        """Whether this is the step that the sandbox adds before the user's steps."""
        return self._sandbox is not None and step is self.steps[0]

    def start(self, position: int, on_excess: Callback, stdio: Stdio | None = None) -> int:
        """Returns the step's leader. Raises CannotStart or Shortage.

        `on_excess` is called when the attempt passes its memory limit. Without `stdio`, the step writes to the log.
        """
        step, stdio = self.steps[position], stdio or self._stdio
        if self._assignment["hosts"] and HOSTS_VARIABLE not in self._assignment["identity"]:
            self._write_hosts(self._new_file("hosts"))
        env, own_env = self._variables_of(step)
        cgroup = self._guard_memory(on_excess) if self._launch["memory"] and not self.is_preparation(step) else None
        proc.stamp_children(self._tree.stamp)
        pid = self._sandbox.start(position, env, own_env, cgroup, stdio) if self._sandbox else None
        if pid is None:
            script_file = self._new_file(position) if step["script"] else ""
            pid = self._host.spawner.spawn(step, self._launch, env, script_file, stdio, cgroup, self._channel)
        self._host.process_trees.add_leader(self._tree, pid)
        self._position = position
        return pid

    def exec(self, command: list[str], more_env: dict[str, str], stdio: Stdio) -> int:
        """Starts a program where the latest step runs, and returns its leader. Raises CannotStart or Shortage."""
        step = self.steps[self._position]
        if self.is_preparation(step):
            raise NotRunning("is still pulling its images or making its volumes. Try again when it has")
        env, own_env = self._variables_of(step)
        step = step | {"command": command, "env": more_env}
        cgroup = self._memory.cgroup if self._memory else None
        proc.stamp_children(self._tree.stamp)
        pid = self._sandbox.exec(self._position, step, env, own_env, cgroup, stdio) if self._sandbox else None
        if pid is None:
            pid = self._host.spawner.spawn(step, self._launch, env | more_env, "", stdio, cgroup)
        self._host.process_trees.add_leader(self._tree, pid)
        return pid

    def on_exit(self, pid: int, status: int, is_ending: bool) -> StepFailure | None:
        """Returns the sandbox's error, if that is why the leader failed."""
        if self._memory:
            self._memory.check()
        return self._sandbox.on_exit(pid, status, is_ending) if self._sandbox else None

    def clean_up(self) -> bool:
        """Call it when the attempt's processes are gone. Returns False if it has started a cleaner. Raises Shortage."""
        if self._memory:
            self._memory.close()
        while self._files:
            with suppress(OSError):
                os.unlink(self._files.pop())
        return not (self._sandbox and self._sandbox.take_down())

    def _variables_of(self, step: Step) -> tuple[dict[str, str], dict[str, str]]:
        """All that the step has on the node, and those of them that the launch does not hold."""
        own_env = {**self._assignment["env"], **step["env"], **self._assignment["identity"]}
        return gpus.confine({**self._launch["env"], **own_env}, self._assignment["identity"]), own_env

    def _write_hosts(self, path: str) -> None:
        with as_start_error("cannot save the hosts file"), open(path, "w") as file:
            os.fchmod(file.fileno(), 0o644)  # A container may run as another user.
            file.writelines(f"{address}\n" for address in self._assignment["hosts"])
        self._assignment["identity"][HOSTS_VARIABLE] = path

    def _guard_memory(self, on_excess: Callback) -> Cgroup | None:
        if not self._memory:
            host, tree, limit = self._host, self._tree, self._launch["memory"]
            cgroup = host.subtree.create(host.name, self._assignment["id"], limit) if host.subtree else None
            self._memory = MemoryGuard(host.reactor, host.sampling, host.process_trees, tree, limit, cgroup, on_excess)
        return self._memory.cgroup

    def _new_file(self, name: int | str) -> str:
        self._files.append(f"{self._host.directory}/{protocol.SCRIPTS}/{self._assignment['id']}.{name}")
        return self._files[-1]
