"""Starts the steps of an attempt that has containers or volumes.

`Sandbox` runs in the runner, and never blocks. `_ForkedWork` is what its forks do.
"""

import os
import pickle
import shutil
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from batchctl.errors import quoted
from batchctl.runner import protocol
from batchctl.runner.containers import cleanup, client, forks, images, namespace, volumes
from batchctl.runner.containers.apptainer import Apptainer
from batchctl.runner.containers.container_spec import (
    RESULT_INSIDE,
    SandboxedAttempt,
    check_output_is_finished,
    result_directory,
    spec_of,
    workdir_of,
)
from batchctl.runner.containers.docker import Docker
from batchctl.runner.containers.forks import ContainerMonitor, StepFailure
from batchctl.runner.containers.images import Image
from batchctl.runner.context import Context
from batchctl.runner.errors import CannotStart, NotRunning, Shortage, as_start_error
from batchctl.runner.files import with_umask
from batchctl.runner.launch_options import RUNTIMES, Container, SandboxPlan
from batchctl.runner.processes import environment, proc
from batchctl.runner.processes.cgroup import Cgroup
from batchctl.runner.processes.environment import Variables
from batchctl.runner.processes.process_tree import ProcessTree
from batchctl.runner.processes.spawn import Spawner, Stdio
from batchctl.runner.protocol import MARKER, RESULT_VARIABLE, Launch, Step

Runtime = Docker | Apptainer
_APPTAINERS = ("apptainer", "singularity")
_PREPARED = "prepared"
_START_POLL_INTERVAL = 0.05


def choose_runtime(setting: str, submitter_env: Mapping[str, str], references: Collection[str]) -> Runtime:
    """Returns the first runtime that is installed, answers, and can run these images. Blocks.

    Each attempt chooses anew, as nodes differ and an engine can be down for a while.
    """
    env = client.environment(submitter_env)
    wanted = RUNTIMES if setting == "auto" else (setting,)
    need = "no container runtime"
    if special := next(filter(images.needs_apptainer, references), None):
        wanted = tuple(name for name in wanted if os.path.basename(name) in _APPTAINERS)
        need = f"no Apptainer, which alone runs an image such as {quoted(special)},"
    problems = []
    for name in wanted:
        if program := shutil.which(name, path=env["PATH"]):
            found = client.Client(os.path.abspath(program), env)
            runtime = Apptainer.connect(found) if os.path.basename(name) in _APPTAINERS else Docker.connect(found)
            if not isinstance(runtime, str):
                return runtime
            problems.append(f"{name} is installed but does not work: {runtime}")
    if problems:
        advice = f"{'. '.join(problems)}."
    elif setting == "auto":
        advice = f"Install {'it' if special else 'Docker, Podman or Apptainer'}, or put it in the PATH."
    else:
        advice = f"The setting container_runtime is {quoted(setting)}. Install that, or change the setting."
    raise StepFailure("no_runtime", f"{need} works on this machine. {advice}")


@dataclass(frozen=True, slots=True)
class _ForkedWork(SandboxedAttempt):
    """Each method here runs in a fork of its own, and blocks."""

    spawner: Spawner

    def prepare(self) -> None:
        if self.plan["problem"]:
            raise CannotStart(self.plan["problem"])
        containers = [container for container in self.plan["containers"] if container]
        runtime = None
        if containers:
            references = [container["image"] for container in containers]
            runtime = choose_runtime(self.plan["runtime"], self.plan["submitter_env"], references)
        volumes.prepare(self.launch, self.plan, self.directory)
        found: dict[str, Image] = {}
        for container in containers:
            if runtime and container["image"] not in found:
                images.check_file(container["image"])
                found[container["image"]] = runtime.fetch(container, self.directory)
        if isinstance(runtime, Docker) and any(container["internal_network"] for container in containers):
            runtime.make_network(self)
        (self.directory / _PREPARED).write_bytes(pickle.dumps((runtime, found)))

    def run_in_container(self, index: int, container: Container, env: dict[str, str]) -> int:
        monitor = ContainerMonitor(partial(self.spawner.as_submitter, self.launch), shares_stdio=os.isatty(0))
        runtime, found = self._prepared()
        spec = spec_of(self, index, container, found[container["image"]], env)
        docker = runtime if isinstance(runtime, Docker) and self.launch["artifacts"] and os.geteuid() else None
        # What we could not read before is not the step's, such as a database's directory, and must keep its owner.
        foreign = cleanup.unreadable_artifacts(self.launch, env) if docker else set()
        try:
            code = runtime.run(spec, monitor)
        finally:
            if docker:
                written = cleanup.unreadable_artifacts(self.launch, env) - foreign
                docker.chown(spec, self.launch["workdir"], sorted(written))
        check_output_is_finished(spec)
        return code

    def run_with_volumes(self, index: int, env: dict[str, str]) -> NoReturn:
        self._prepared()
        step, launch = self.launch["steps"][index], self.launch
        is_scratch = launch["is_scratch"] and os.path.isdir(launch["workdir"])
        os.chdir(launch["workdir"] if is_scratch else "/")
        # Through a descriptor, since a volume may hide our directory.
        with open(self.file(index, "script"), "wb") as script:
            result_dir, result_name = os.path.split(env.get(RESULT_VARIABLE, ""))
            for_result = os.open(result_dir, os.O_PATH) if os.path.isdir(result_dir) else None
            with with_umask(launch["umask"]):
                namespace.mount_privately(self.plan["volumes"], self.directory)
            if for_result is not None and not os.path.isdir(result_dir):
                os.set_inheritable(for_result, True)  # By our pid, as the step's children may close theirs.
                env = env | {RESULT_VARIABLE: f"/proc/{os.getpid()}/fd/{for_result}/{result_name}"}
            if is_scratch and not os.path.isdir(launch["workdir"]):  # A volume at ~ hides the server's home.
                launch = launch | {"workdir": "."}
            is_hidden = bool(step["script"]) and not os.path.exists(script.name)
            os.set_inheritable(script.fileno(), is_hidden)
            self.spawner.become(step, launch, env, f"/dev/fd/{script.fileno()}" if is_hidden else script.name)

    def exec_in_container(self, index: int, container: Container, leader: int, step: Step, env: dict[str, str]) -> int:
        """`step` has the command and the further variables. It waits for the container below `leader` to start."""
        monitor = ContainerMonitor(partial(self.spawner.as_submitter, self.launch), shares_stdio=True)
        runtime, found = self._prepared()
        workdir = workdir_of(container, found[container["image"]])
        while proc.inspect(leader):
            if isinstance(runtime, Docker):
                code = runtime.exec(self.container_name(index), step["command"], step["env"], monitor)
            else:
                code = runtime.exec(leader, step["command"], env | step["env"], workdir, monitor)
            if code is not None:
                return code
            time.sleep(_START_POLL_INTERVAL)
        raise CannotStart("the task's container has ended")

    def exec_with_volumes(self, leader: int, step: Step, env: dict[str, str]) -> NoReturn:
        while proc.is_fork(leader):  # It is still mounting them.
            time.sleep(_START_POLL_INTERVAL)
        with as_start_error("cannot reach the task's volumes"):
            namespace.enter(leader)
        launch = self.launch if os.path.isdir(self.launch["workdir"]) else self.launch | {"workdir": "."}
        self.spawner.become(step, launch, env | step["env"], "")

    def remove_container(self, index: int) -> None:
        cleanup.undo(self.directory, f"container-{index}")

    def clean_up(self) -> None:
        for problem in cleanup.clean_up(self.directory):
            os.write(2, f"batchctl: {problem}\n".encode())

    def _prepared(self) -> tuple[Runtime, dict[str, Image]]:
        try:
            runtime, found = pickle.loads((self.directory / _PREPARED).read_bytes())
        except FileNotFoundError:  # This step runs even after a failure.
            raise CannotStart("its images and volumes are not there") from None
        return runtime, found


class Sandbox:
    """The containers and volumes of one attempt. Its `steps` are the launch's, after one that prepares all those."""

    def __init__(
        self, context: Context, attempt_id: str, launch: Launch, plan: SandboxPlan, tree: ProcessTree, output: int
    ) -> None:
        self.has_images = any(plan["containers"])
        preparation = _preparation_step(setup=self.has_images or launch["steps"][0]["setup"])
        self.steps = [preparation, *launch["steps"]]
        self._plan = plan
        self._has_mounts = any(map(namespace.is_needed, plan["volumes"]))
        self._process_trees = context.process_trees
        self._tree = tree
        self._stdio = Stdio(-1, output, output)
        self._directory = Path(context.directories.own, protocol.SANDBOXES, attempt_id)
        self._forked = _ForkedWork(
            launch, plan, self._directory, f"{context.runner_name}-{attempt_id}", context.spawner
        )
        self._index_of: dict[int, int] = {}  # by leader; that of the preparation is -1
        self._needs_cleanup = self._has_result = False

    def share_result(self) -> str:
        """Gives its containers a directory for the task's result, and returns the path of that file on the node."""
        self._has_result = True
        return str(result_directory(self._directory) / RESULT_INSIDE.name)

    def start(self, position: int, variables: Variables, cgroup: Cgroup | None, stdio: Stdio) -> int | None:
        """Starts `steps[position]`, and returns its leader. Returns None if it has no container and needs no mount."""
        index = position - 1  # among the launch's steps
        report = self._forked.file(index, "failure")
        if index < 0:
            with as_start_error("cannot make a directory for its containers and volumes"):
                self._directory.mkdir(parents=True, exist_ok=True)
                if self._has_result:
                    result_directory(self._directory).mkdir(exist_ok=True)
                    result_directory(self._directory).chmod(0o777)  # The image may have a user of its own.
            self._needs_cleanup = True
            pid = forks.start(self._forked.prepare, stdio, report)
        elif container := self._plan["containers"][index]:
            env = self._variables_in(container, variables.own)
            pid = forks.start(partial(self._forked.run_in_container, index, container, env), stdio, report)
            if cgroup:  # It would be charged for the runtime too.
                cgroup.has_every_step = False
            self._tree.monitors.add(pid)
        elif self._plan["problem"] or self._has_mounts:
            pid = forks.start(partial(self._forked.run_with_volumes, index, variables.all), stdio, report, cgroup)
        else:
            return None
        self._index_of[pid] = index
        return pid

    def exec(self, position: int, step: Step, variables: Variables, cgroup: Cgroup | None, stdio: Stdio) -> int | None:
        """As `start`, for a `step` that is to run beside `steps[position]`, in its container or with its volumes."""
        index = position - 1
        container = self._plan["containers"][index]
        if not (container or self._has_mounts):
            return None
        leader = next((pid for pid, own in self._index_of.items() if own == index), None)
        if leader is None:
            raise NotRunning("is between two steps. Try again when the next has started")
        if not container:
            return forks.start(
                partial(self._forked.exec_with_volumes, leader, step, variables.all), stdio, None, cgroup
            )
        env = self._variables_in(container, variables.own)
        pid = forks.start(partial(self._forked.exec_in_container, index, container, leader, step, env), stdio, None)
        self._tree.monitors.add(pid)
        return pid

    def on_exit(self, pid: int, status: int, is_ending: bool) -> StepFailure | None:
        """Returns the step's failure, unless its exit code says all."""
        index = self._index_of.pop(pid, None)
        if index is None:
            return None
        if index >= 0 and self._plan["containers"][index] and os.WIFSIGNALED(status) and not is_ending:
            with suppress(Shortage):  # The container has outlived its monitor, and must not run beside the next step.
                self._start_cleaner(partial(self._forked.remove_container, index))
        return StepFailure.load(self._forked.file(index, "failure"))

    def clean_up(self) -> bool:
        """Call it when the attempt's processes are gone. Returns False if it has started a cleaner. Raises Shortage."""
        if not self._needs_cleanup:
            return True
        self._start_cleaner(self._forked.clean_up)
        self._needs_cleanup = False
        return False

    def _start_cleaner(self, work: Callable[[], None]) -> None:
        proc.stamp_children(self._tree.stamp)
        pid = forks.start(work, self._stdio, self._directory / "cleanup.failure")
        self._process_trees.add_leader(self._tree, pid)
        self._tree.cleaners.add(pid)

    def _variables_in(self, container: Container, own_env: dict[str, str]) -> dict[str, str]:
        result = {RESULT_VARIABLE: str(RESULT_INSIDE)} if self._has_result else {}
        env = environment.confine_to_gpus({**container["env"], **self._plan["env"], **own_env, **result}, own_env)
        return {name: value for name, value in env.items() if name != MARKER}


def _preparation_step(setup: bool) -> Step:
    return Step(
        barrier=None,
        command=[],
        script="",
        script_path="",
        interpreter="",
        setup=setup,
        ignore_exit_status=False,
        background=False,
        always_run=False,
        timeout=None,
        env={},
    )
