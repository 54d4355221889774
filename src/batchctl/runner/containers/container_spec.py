"""The container of one step as it is to be made, in terms that every runtime shares."""

import csv
import fcntl
import io
import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from batchctl import units
from batchctl.errors import quoted
from batchctl.runner.containers import init_script, volumes
from batchctl.runner.containers.forks import StepFailure
from batchctl.runner.containers.images import Image
from batchctl.runner.errors import NOT_FOUND, NOT_RUNNABLE, CannotStart, as_start_error
from batchctl.runner.launch_options import HOSTS_FILE, Bind, Container, SandboxPlan
from batchctl.runner.outputs.staging import writable_directory
from batchctl.runner.processes import commands, environment
from batchctl.runner.protocol import HOSTS_VARIABLE, Launch, Step

# Its directory is mounted, and not the file, so that a task can write under another name and rename that.
RESULT_INSIDE = Path("/.batchctl/result/result.json")
VARIABLE_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)  # as a shell takes it
_ANY_SHELL = ["/bin/sh", "-c", 'command -v bash >/dev/null && exec bash "$0" "$@"; exec /bin/sh "$0" "$@"']
# Mounting one of these from the node would hide the image's own programs and libraries.
_SYSTEM_PATHS = {"/", "/bin", "/sbin", "/lib", "/lib64", "/usr", "/usr/bin", "/usr/lib", "/usr/local", "/etc", "/var"}
_KERNEL_PATHS = ("/proc/", "/sys/", "/dev/")


@dataclass(frozen=True, slots=True)
class SandboxedAttempt:
    """An attempt with containers or volumes."""

    launch: Launch
    plan: SandboxPlan
    directory: Path
    name: str  # No other attempt on the node has it.

    def container_name(self, index: int) -> str:
        """Also the name of the image that keeps what the step has changed."""
        return f"batchctl-{self.name}-{index}"

    def file(self, index: int, kind: str) -> Path:
        return self.directory / f"{index}.{kind}"


@dataclass(frozen=True, slots=True)
class ContainerSpec:
    attempt: SandboxedAttempt
    index: int  # of the step
    container: Container
    image: Image
    argv: list[str]  # entrypoint and all. Empty if neither the step nor the image names a program.
    env: dict[str, str]
    binds: list[Bind]
    runs_a_shell: bool

    @property
    def name(self) -> str:
        return self.attempt.container_name(self.index)

    @property
    def workdir(self) -> str:
        return workdir_of(self.container, self.image)

    @property
    def gpus(self) -> list[str]:
        return environment.granted_gpus(self.env) if self.attempt.plan["has_gpus"] else []

    @property
    def earlier_setups(self) -> list[int]:
        """The setup steps whose changes to the image it sees."""
        return [index for index in self._steps_in_image() if index < self.index and self._is_setup(index)]

    @property
    def keeps_changes(self) -> bool:
        """What a setup step installs must be there for the steps that follow in the same image."""
        return self._is_setup(self.index) and self.index < self._steps_in_image()[-1]

    def temporary_directories(self) -> Iterator[str]:
        """The directories that the container may write in, and that batchctl moves or removes afterwards."""
        launch, plan, directory = self.attempt.launch, self.attempt.plan, self.attempt.directory
        yield from (str(directory / supply["path"]) for supply in plan["supplies"])
        if result_directory(directory).exists():
            yield str(result_directory(directory))
        if launch["output_dir"]:
            yield writable_directory(self.env["BATCH_OUTPUT"])
        if plan.get("is_workdir_a_copy"):
            yield launch["workdir"]

    def file(self, kind: str) -> Path:
        return self.attempt.file(self.index, kind)

    def _steps_in_image(self) -> list[int]:
        containers = enumerate(self.attempt.plan["containers"])
        return [index for index, other in containers if other and other["image"] == self.container["image"]]

    def _is_setup(self, index: int) -> bool:
        step = self.attempt.launch["steps"][index]
        return step["setup"] and not step["background"]


def spec_of(
    attempt: SandboxedAttempt, index: int, container: Container, image: Image, env: dict[str, str]
) -> ContainerSpec:
    step, directory = attempt.launch["steps"][index], attempt.directory
    binds = [
        bind | {"source": env[HOSTS_VARIABLE]} if bind["source"] == HOSTS_FILE else volumes.located(bind, directory)
        for bind in container["binds"]
    ]
    for bind in _implied_binds(attempt.launch, attempt.plan, container, env):
        if not _is_reachable(bind, binds):
            binds.append(bind)
    if (for_result := result_directory(directory)).exists():
        binds.append(Bind(source=str(for_result), target=str(RESULT_INSIDE.parent), read_only=False))
    if step["script"] or step["script_path"]:
        argv = _script_argv(step, container, script := attempt.file(index, "script"))
        is_shell = init_script.implies_a_shell(argv)
        binds.append(Bind(source=str(script), target=init_script.STEP_SCRIPT, read_only=True))
    else:
        entrypoint, command = image.entrypoint, step["command"] or image.command
        if (given := container["entrypoint"]) is not None:
            entrypoint = [given] if given else []
            command = step["command"]  # As in Docker, another entrypoint drops the image's command.
        argv = [*entrypoint, *command]
        names_a_shell = bool(command) and init_script.is_shell(command[0])
        is_shell = names_a_shell or _is_shell_program(argv, workdir_of(container, image), binds)
    runs_a_shell = is_shell and not os.isatty(0)  # The init script would keep a terminal from the program.
    spec = ContainerSpec(attempt, index, container, image, argv, env, volumes.outermost_first(binds), runs_a_shell)
    _check_is_text(spec)
    volumes.make_inner_mount_points(spec.binds)
    return spec


def result_directory(of_attempt: Path) -> Path:
    """The directory of BATCH_RESULT. It lies beside the attempt's, which is removed before the result is read."""
    return Path(f"{of_attempt}.result")


def workdir_of(container: Container, image: Image) -> str:
    return container["workdir"] or image.workdir or "/"


def with_init_script(spec: ContainerSpec, relays_signals: bool, exports: Mapping[str, str]) -> ContainerSpec:
    """Starts a step that runs a shell below the init script, which also sets the variables in `exports`."""
    if not spec.runs_a_shell:
        return spec
    launch, steps = spec.attempt.launch, spec.attempt.launch["steps"]
    is_awaited = launch["output_dir"] and not steps[spec.index]["setup"]  # A setup step may leave daemons.
    output = writable_directory(spec.env["BATCH_OUTPUT"]) if is_awaited else ""
    script = init_script.text(launch["grace"], output, spec.index == len(steps) - 1, relays_signals, exports)
    if fcntl.fcntl(0, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:  # Docker would make that an empty input.
        script = f"exec 0>/dev/null\n{script}"
    spec.file("init").write_bytes(script.encode())
    spec.file("init").chmod(0o644)  # The image may have a user of its own.
    binds = [*spec.binds, Bind(source=str(spec.file("init")), target=init_script.PATH, read_only=True)]
    if output:
        spec.file("unfinished").touch()
        spec.file("unfinished").chmod(0o666)
        binds.append(Bind(source=str(spec.file("unfinished")), target=init_script.UNFINISHED, read_only=False))
    return replace(spec, argv=init_script.command(spec.argv), binds=binds)


def check_output_is_finished(spec: ContainerSpec) -> None:
    """Raises StepFailure if the init script found a process that was still writing when the step had run."""
    if spec.file("unfinished").exists() and spec.file("unfinished").stat().st_size:
        grace = units.duration(spec.attempt.launch["grace"])
        problem = f"it left a process running, and its output was not finished after {grace}"
        raise StepFailure("output", f"{problem}. End the script with `wait`, or stop that program first", exit_code=0)


def mount_flag(bind: Bind) -> str:
    """All three runtimes read `--mount` as a line of CSV, so a path may hold any character."""
    line, fields = io.StringIO(), ["type=bind", f"source={bind['source']}", f"destination={bind['target']}"]
    csv.writer(line).writerow([*fields, "readonly"] if bind["read_only"] else fields)
    return f"--mount={line.getvalue().removesuffix(csv.excel.lineterminator)}"


def not_started(runtime: str, reason: str) -> CannotStart:
    is_missing = "not found" in reason or "no such file" in reason.lower()
    return CannotStart(f"{runtime} cannot start its container: {reason}", NOT_FOUND if is_missing else NOT_RUNNABLE)


def _implied_binds(launch: Launch, plan: SandboxPlan, container: Container, env: dict[str, str]) -> Iterator[Bind]:
    """The paths that batchctl itself gives a task, as in BATCH_INPUT."""
    if container["shares_workdir"] and not os.path.isdir(launch["workdir"]):
        raise CannotStart(f"cannot enter the working directory {quoted(launch['workdir'])}: there is none", NOT_FOUND)
    writable = [launch["workdir"]] if container["shares_workdir"] else []
    readable = [plan["input_root"], env.get(HOSTS_VARIABLE, "")]
    if os.path.isabs(given := env.get("BATCH_INPUT", "")):
        readable += [given, os.path.realpath(given)]
    if launch["output_dir"]:
        writable.append(writable_directory(env["BATCH_OUTPUT"]))
    for path in (*writable, *readable):
        target = os.path.normpath(path)
        is_foreign = target not in _SYSTEM_PATHS and not f"{target}/".startswith(_KERNEL_PATHS)
        if os.path.isabs(path) and os.path.exists(path) and (is_foreign or target.startswith("/dev/shm/")):
            yield Bind(source=path, target=target, read_only=path not in writable)


def _bind_above(path: str, binds: list[Bind]) -> Bind | None:
    above = [bind for bind in binds if Path(path).is_relative_to(bind["target"])]
    return max(above, key=lambda bind: len(bind["target"]), default=None)


def _is_reachable(wanted: Bind, binds: list[Bind]) -> bool:
    """Whether the binds already give the container that path, or put something else at exactly its target."""
    nearest = _bind_above(wanted["target"], binds)
    if nearest is None or nearest["target"] == wanted["target"]:
        return nearest is not None
    is_same_tree = os.path.normpath(nearest["source"]) == nearest["target"]
    return is_same_tree and (wanted["read_only"] or not nearest["read_only"])


def _script_argv(step: Step, container: Container, script: Path) -> list[str]:
    if step["script"]:
        script.write_bytes(os.fsencode(step["script"]))
    else:
        original = script.parent / container["script_path"]
        problem = f"cannot read the script {quoted(step['script_path'])}"
        with as_start_error(problem):
            if not stat.S_ISREG(original.stat().st_mode):  # A device may have no end.
                raise CannotStart(f"{problem}: it is not an ordinary file")
            shutil.copyfile(original, script)
    script.chmod(0o644)  # The image may have a user of its own.
    chosen = [step["interpreter"]] if step["interpreter"] else _ANY_SHELL
    return [*(_shebang_of(script) or chosen), init_script.STEP_SCRIPT, *step.get("arguments", ())]


def _is_shell_program(argv: list[str], workdir: str, binds: list[Bind]) -> bool:
    """By its name, or by its `#!` line if it lies on the node."""
    program = next((word for word in argv if os.path.basename(word) != "env" and "=" not in word), "")
    if init_script.is_shell(program) or program.endswith(".sh"):
        return True
    inside = Path(os.path.normpath(os.path.join(workdir, program)))
    if "/" in program and (bind := _bind_above(str(inside), binds)):
        with suppress(OSError):
            path = Path(bind["source"], inside.relative_to(bind["target"]))
            return path.is_file() and init_script.implies_a_shell(_shebang_of(path))
    return False


def _shebang_of(script: Path) -> list[str]:
    with open(script, "rb") as file:
        return commands.shebang_of(file.read(commands.LONGEST_SHEBANG))


def _check_is_text(spec: ContainerSpec) -> None:
    """Refuses variables, paths and arguments that are not UTF-8. Every runtime would change them silently."""
    texts = {f"the variable {quoted(name)}": f"{name}={value}" for name, value in spec.env.items()}
    texts |= {f"the path {quoted(bind[end])}": bind[end] for bind in spec.binds for end in ("source", "target")}
    texts |= {"an argument": "".join(spec.argv)}
    for what, text in texts.items():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise CannotStart(f"{what} is not UTF-8, and no container can be given that. Rename it.") from None
