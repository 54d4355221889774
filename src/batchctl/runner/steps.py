"""Starts the steps of one attempt, each with its variables, under its memory limit and in its container."""

import os
from contextlib import nullcontext, suppress
from typing import cast

from batchctl.runner import files, protocol, results
from batchctl.runner.containers.forks import StepFailure
from batchctl.runner.containers.sandbox import Sandbox
from batchctl.runner.context import Context
from batchctl.runner.errors import NotRunning, as_start_error
from batchctl.runner.event_loop import Callback, Timer
from batchctl.runner.launch_options import FileNames
from batchctl.runner.output_files import filled, redirected
from batchctl.runner.processes import environment, proc
from batchctl.runner.processes.cgroup import Cgroup
from batchctl.runner.processes.memory import MemoryGuard
from batchctl.runner.processes.process_tree import ProcessTree
from batchctl.runner.processes.scripts import ScriptFile
from batchctl.runner.processes.spawn import Stdio
from batchctl.runner.protocol import GPUS_VARIABLE, HOSTS_VARIABLE, MARKER, RESULT_VARIABLE, Assignment, Launch, Step
from batchctl.runner.results import ResultBuilder

# An attempt with no memory limit gets its cgroup only after this long, since making one costs more than a short task.
_WEIGHT_DELAY = 0.1


class StepStarter:
    def __init__(
        self, host: Context, launch: Launch, assignment: Assignment, tree: ProcessTree, output: int, channel: int | None
    ) -> None:
        self._host = host
        self._launch = launch
        self._assignment = assignment
        self._tree = tree
        self.stdio = Stdio(host.spawner.unreadable if launch.get("unreadable_stdin") else -1, output, output)
        self._position = 0  # of the latest step that has started
        self._channel = channel
        self._memory: MemoryGuard | None = None
        self._cgroup: Cgroup | None = None  # for its CPU weight, if no memory limit has given it one
        self._weight_timer: Timer | None = None
        self._scripts: dict[int, ScriptFile] = {}  # by position
        plan = launch.get("sandbox")
        self._sandbox = Sandbox(host, assignment["id"], launch, plan, tree, output) if plan else None
        self.steps = self._sandbox.steps if self._sandbox else launch["steps"]
        self._result = ""  # the path of the file
        if not (launch["worker"] or launch.get("probe")):
            for_containers = self._sandbox.share_result() if self._sandbox and self.pulls_images else ""
            self._result = assignment["identity"][RESULT_VARIABLE] = for_containers or self._path_of("result")

    @property
    def pulls_images(self) -> bool:
        return self._sandbox is not None and self._sandbox.has_images

    @property
    def peak_memory(self) -> int | None:
        # With a container, the largest process may be the runtime's.
        return max(0 if self.pulls_images else self._tree.largest, self._memory.peak if self._memory else 0) or None

    @property
    def gpus(self) -> list[str]:
        return list(filter(None, self._assignment["identity"].get(GPUS_VARIABLE, "").split(",")))

    def without_own(self, env: dict[str, str]) -> dict[str, str]:
        """Leaves out the variables that say which task this is, as `env` may come from another task of the gang."""
        identity = self._assignment["identity"]
        own = {name for name in identity if name.startswith(("BATCH_", MARKER)) or name.endswith("NODE_RANK")}
        own.update(environment.GPU_VARIABLES if GPUS_VARIABLE in identity else ())
        return {name: value for name, value in env.items() if name not in own}

    def is_preparation(self, step: Step) -> bool:
        """Whether this is the step that the sandbox adds before the user's steps."""
        return self._sandbox is not None and step is self.steps[0]

    def start(self, position: int, on_excess: Callback, stdio: Stdio | None = None) -> int:
        """Returns the step's leader. Raises CannotStart or Shortage.

        `on_excess` is called when the attempt passes its memory limit. Without `stdio`, the step writes to the log.
        """
        step, stdio = self.steps[position], stdio or self.stdio
        if self._assignment["hosts"] and HOSTS_VARIABLE not in self._assignment["identity"]:
            self._write_hosts(self._path_of("hosts"))
        env, own_env = self.variables_of(step)
        cgroup = None if self.is_preparation(step) else self._confine(on_excess)
        proc.stamp_children(self._tree.stamp)
        pid = self._sandbox.start(position, env, own_env, cgroup, stdio) if self._sandbox else None
        if pid is None:
            script_file = self._take_script(position) if step["script"] and not step["command"] else ""
            # Only the first step shares its search for the program, as a step may install what follows it.
            job_id = "" if position else self._assignment["id"].partition(".")[0]
            pid = self._host.spawner.spawn(step, self._launch, env, script_file, stdio, cgroup, self._channel, job_id)
        self._host.process_trees.add_leader(self._tree, pid)
        self._position = position
        return pid

    def exec(
        self, command: list[str], more_env: dict[str, str], stdio: Stdio, workdir: str, files: FileNames | None
    ) -> int:
        """Starts a program where the latest step runs, and returns its leader. Raises CannotStart or Shortage."""
        step = self.steps[self._position]
        if self.is_preparation(step):
            raise NotRunning("is still pulling its images or making its volumes. Try again when it has")
        env, own_env = self.variables_of(step)
        launch = self._launch | {"workdir": os.path.join(self._launch["workdir"], workdir)} if workdir else self._launch
        # With a container or volumes, the directory can be entered only from the inside.
        inside = ["/bin/sh", "-c", 'cd -- "$0" && exec "$@"', workdir] if workdir else []
        cgroup = self._memory.cgroup if self._memory else self._cgroup
        proc.stamp_children(self._tree.stamp)
        step = step | {"command": inside + command, "env": more_env}
        with redirected(stdio, files, env | more_env, launch) if files else nullcontext(stdio) as own_stdio:
            pid = self._sandbox.exec(self._position, step, env, own_env, cgroup, own_stdio) if self._sandbox else None
            if pid is None:
                pid = self._host.spawner.spawn(
                    step | {"command": command}, launch, env | more_env, "", own_stdio, cgroup
                )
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
        if self._weight_timer:
            self._weight_timer.cancel()
        if self._cgroup:
            self._cgroup.remove()
            self._cgroup = None
        while self._scripts:
            self._host.scripts.give_back(self._scripts.popitem()[1])
        if self._assignment["hosts"]:
            with suppress(OSError):
                os.unlink(self._path_of("hosts"))
        return not (self._sandbox and self._sandbox.take_down())

    def take_result(self, outcome: ResultBuilder) -> None:
        """Call it after `clean_up`, which makes readable what a container has written."""
        if self._result:
            results.take_file(self._result, outcome)
            if self.pulls_images:
                files.remove_tree(os.path.dirname(self._result))

    def variables_of(self, step: Step) -> tuple[dict[str, str], dict[str, str]]:
        """All that the step has on the node, and those of them that the launch does not hold."""
        own_env = {**self._assignment["env"], **step["env"], **self._assignment["identity"]}
        shared = self._launch["env"]
        if patterns := self._launch.get("env_patterns"):
            own_env = filled(patterns, shared | own_env) | own_env
            shared = {name: value for name, value in shared.items() if name not in patterns}
        return environment.confine_to_gpus({**shared, **own_env}, self._assignment["identity"]), own_env

    def _write_hosts(self, path: str) -> None:
        with as_start_error("cannot save the hosts file"), open(path, "w") as file:
            os.fchmod(file.fileno(), 0o644)  # A container may run as another user.
            file.writelines(f"{address}\n" for address in self._assignment["hosts"])
        self._assignment["identity"][HOSTS_VARIABLE] = path

    def _confine(self, on_excess: Callback) -> Cgroup | None:
        """Returns the cgroup in which the next step starts."""
        if self._launch["memory"]:
            return self._guard_memory(on_excess)
        if self._host.subtree and not self._weight_timer:
            self._weight_timer = self._host.reactor.after(_WEIGHT_DELAY, self._weigh)
        return self._cgroup

    def _weigh(self) -> None:
        self._cgroup = self._new_cgroup()
        if self._cgroup:
            self._cgroup.admit(lambda: self._host.process_trees.members(self._tree))

    def _new_cgroup(self) -> Cgroup | None:
        if not (subtree := self._host.subtree):
            return None
        cpu_milli = cast(int, self._launch["shape"].get("cpu_milli", 1000))  # A shape leaves out its defaults.
        return subtree.create(self._host.name, self._assignment["id"], self._launch["memory"], cpu_milli / 1000)

    def _guard_memory(self, on_excess: Callback) -> Cgroup | None:
        if not self._memory:
            host, tree, limit = self._host, self._tree, self._launch["memory"]
            cgroup = self._new_cgroup()
            self._memory = MemoryGuard(host.reactor, host.sampling, host.process_trees, tree, limit, cgroup, on_excess)
        return self._memory.cgroup

    def _take_script(self, position: int) -> str:
        if position not in self._scripts:  # A start is tried again after a shortage.
            self._scripts[position] = self._host.scripts.take(self.steps[position]["script"])
        return self._scripts[position].path

    def _path_of(self, name: str) -> str:
        return f"{self._host.directory}/{protocol.SCRIPTS}/{self._assignment['id']}.{name}"
