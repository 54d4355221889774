"""Starts the steps of one attempt, each with its variables, under its memory limit and in its container."""

import os
from contextlib import ExitStack, suppress
from typing import cast

from batchctl.runner import files, protocol, results
from batchctl.runner.attempt_log import OutputPipe
from batchctl.runner.containers.forks import StepFailure
from batchctl.runner.containers.sandbox import Sandbox
from batchctl.runner.context import Context
from batchctl.runner.errors import NotRunning, as_start_error
from batchctl.runner.event_loop import Callback, Timer
from batchctl.runner.launch_options import FileNames
from batchctl.runner.output_files import redirected
from batchctl.runner.processes import environment, proc
from batchctl.runner.processes.cgroup import Cgroup
from batchctl.runner.processes.environment import Variables
from batchctl.runner.processes.memory import MemoryGuard
from batchctl.runner.processes.process_tree import ProcessTree
from batchctl.runner.processes.scripts import ScriptFile
from batchctl.runner.processes.spawn import Child, Stdio
from batchctl.runner.protocol import HOSTS_VARIABLE, RESULT_VARIABLE, Step
from batchctl.runner.results import ResultBuilder
from batchctl.runner.slots import Work

# An attempt with no memory limit gets its cgroup only after this long, since making one costs more than a short task.
_CPU_WEIGHT_DELAY = 0.1


class StepStarter:
    def __init__(
        self,
        context: Context,
        work: Work,
        tree: ProcessTree,
        pipe: OutputPipe,
        on_excess_memory: Callback,
        worker_fd: int | None,
    ) -> None:
        launch, _, assignment = work
        self.identity = assignment["identity"]
        self._context = context
        self._launch = launch
        self._assignment = assignment
        self._tree = tree
        self._on_excess_memory = on_excess_memory
        self._worker_fd = worker_fd
        self._position = 0  # of the latest step that has started
        self._scripts: dict[int, ScriptFile] = {}  # by position
        self._memory: MemoryGuard | None = None
        self._cpu_cgroup: Cgroup | None = None  # for its CPU weight, if no memory limit has given it a cgroup
        self._cpu_timer: Timer | None = None

        self.steps = launch["steps"]
        self.has_images = False
        self._sandbox: Sandbox | None = None
        if plan := launch.get("sandbox"):
            self._sandbox = Sandbox(context, assignment["id"], launch, plan, tree, pipe.write_end)
            self.steps = self._sandbox.steps
            self.has_images = self._sandbox.has_images

        self._result_file = ""
        if not (launch["worker"] or launch.get("probe")):  # Workers and replicas have no result.
            if self._sandbox and self.has_images:
                self._result_file = self._sandbox.share_result()
            else:
                self._result_file = self._path_of("result")
            self.identity[RESULT_VARIABLE] = self._result_file

    def start(self, position: int, stdio: Stdio) -> int:
        """Starts `steps[position]`, and returns the pid of its leader. Raises CannotStart or Shortage."""
        step = self.steps[position]
        if self._assignment["hosts"] and HOSTS_VARIABLE not in self.identity:
            self._write_hosts_file()
        variables = self.variables_of(step)
        cgroup = None if self.is_preparation(step) else self._cgroup_for_next_step()
        proc.stamp_children(self._tree.stamp)
        pid = self._sandbox.start(position, variables, cgroup, stdio) if self._sandbox else None
        if pid is None:
            script_file = self._script_file(position) if step["script"] and not step["command"] else ""
            # Only the first step shares its search for the program, as a step may install what follows it.
            job_id = "" if position else self._assignment["id"].partition(".")[0]
            child = Child(variables.all, stdio, cgroup, script_file, self._worker_fd)
            pid = self._context.spawner.spawn(step, self._launch, child, job_id)
        self._context.process_trees.add_leader(self._tree, pid)
        self._position = position
        return pid

    def variables_of(self, step: Step) -> Variables:
        return environment.variables_of(self._launch, self._assignment, step)

    def is_preparation(self, step: Step) -> bool:
        """Whether this is the step that a sandbox adds before the user's steps, to pull images and make volumes."""
        return self._sandbox is not None and step is self.steps[0]

    def on_exit(self, pid: int, status: int, is_ending: bool) -> StepFailure | None:
        """Returns the sandbox's error, if that is why the leader failed."""
        if self._memory:
            self._memory.check()
        return self._sandbox.on_exit(pid, status, is_ending) if self._sandbox else None

    def clean_up(self) -> bool:
        """Call it when the attempt's processes are gone. Returns False if it has started a cleaner. Raises Shortage."""
        if self._memory:
            self._memory.close()
        if self._cpu_timer:
            self._cpu_timer.cancel()
        if self._cpu_cgroup:
            self._cpu_cgroup.remove()
            self._cpu_cgroup = None
        while self._scripts:
            self._context.scripts.give_back(self._scripts.popitem()[1])
        if self._assignment["hosts"]:
            with suppress(OSError):
                os.unlink(self._path_of("hosts"))
        return self._sandbox.clean_up() if self._sandbox else True

    def read_task_result(self, result: ResultBuilder) -> None:
        """Reads the file BATCH_RESULT. Call it after `clean_up`, which makes readable what a container has written."""
        if self._result_file:
            results.take_file(self._result_file, result)
            if self.has_images:
                files.remove_tree(os.path.dirname(self._result_file))

    @property
    def peak_memory(self) -> int | None:
        sampled = self._memory.peak if self._memory else 0
        if self.has_images:  # The largest process may be the runtime's.
            return sampled or None
        return max(sampled, self._tree.largest) or None

    def start_exec(
        self, command: list[str], more_env: dict[str, str], stdio: Stdio, workdir: str, names: FileNames | None
    ) -> int:
        """Starts a program where the latest step runs, and returns its leader. Raises CannotStart or Shortage."""
        step = self.steps[self._position]
        if self.is_preparation(step):
            raise NotRunning("is still pulling its images or making its volumes. Try again when it has")
        variables = self.variables_of(step)
        env = variables.all | more_env
        launch, command_in_sandbox = self._launch, command
        if workdir:
            launch = launch | {"workdir": os.path.join(launch["workdir"], workdir)}
            # With a container or volumes, the directory can be entered only from the inside.
            command_in_sandbox = ["/bin/sh", "-c", 'cd -- "$0" && exec "$@"', workdir, *command]
        cgroup = self._memory.cgroup if self._memory else self._cpu_cgroup
        proc.stamp_children(self._tree.stamp)
        with ExitStack() as open_files:
            if names:
                stdio = open_files.enter_context(redirected(stdio, names, env, launch))
            pid = None
            if self._sandbox:
                program = step | {"command": command_in_sandbox, "env": more_env}
                pid = self._sandbox.exec(self._position, program, variables, cgroup, stdio)
            if pid is None:
                pid = self._context.spawner.spawn(step | {"command": command}, launch, Child(env, stdio, cgroup))
        self._context.process_trees.add_leader(self._tree, pid)
        return pid

    def _script_file(self, position: int) -> str:
        if position not in self._scripts:  # A start is tried again after a shortage.
            self._scripts[position] = self._context.scripts.take(self.steps[position]["script"])
        return self._scripts[position].path

    def _write_hosts_file(self) -> None:
        path = self._path_of("hosts")
        with as_start_error("cannot save the hosts file"), open(path, "w") as file:
            os.fchmod(file.fileno(), 0o644)  # A container may run as another user.
            file.writelines(f"{address}\n" for address in self._assignment["hosts"])
        self.identity[HOSTS_VARIABLE] = path

    def _path_of(self, name: str) -> str:
        return f"{self._context.directories.own}/{protocol.SCRIPTS}/{self._assignment['id']}.{name}"

    def _cgroup_for_next_step(self) -> Cgroup | None:
        """Also begins to enforce the memory limit, or else sets the timer that gives the attempt its CPU weight."""
        context = self._context
        if limit := self._launch["memory"]:
            if not self._memory:
                self._memory = MemoryGuard(
                    reactor=context.reactor,
                    budget=context.sampling,
                    process_trees=context.process_trees,
                    tree=self._tree,
                    limit=limit,
                    cgroup=self._new_cgroup(),
                    on_excess=self._on_excess_memory,
                )
            return self._memory.cgroup
        if context.cgroups and not self._cpu_timer:
            self._cpu_timer = context.reactor.after(_CPU_WEIGHT_DELAY, self._move_to_cpu_cgroup)
        return self._cpu_cgroup

    def _move_to_cpu_cgroup(self) -> None:
        self._cpu_cgroup = self._new_cgroup()
        if self._cpu_cgroup:
            self._cpu_cgroup.admit(lambda: self._context.process_trees.members(self._tree))

    def _new_cgroup(self) -> Cgroup | None:
        if not (cgroups := self._context.cgroups):
            return None
        cpus = cast(int, self._launch["shape"].get("cpu_milli", 1000)) / 1000  # A shape leaves out its defaults.
        return cgroups.create(self._context.runner_name, self._assignment["id"], self._launch["memory"], cpus)
