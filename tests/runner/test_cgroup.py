"""Memory limits and CPU weights. A tree of plain files stands in for the kernel's, so no test touches a real cgroup.

As a program, this file is a runner that works in such a tree.
"""

import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from batchctl.runner import __main__ as runner_main
from batchctl.runner import journal, protocol
from batchctl.runner.ipc import json_lines
from batchctl.runner.processes import cgroup
from harness.conditions import WAIT_TIMEOUT, is_alive, until

MIB = 2**20
LIMIT = 150 * MIB
HOG = f"""exec {sys.executable} -c 'import time; x = b"x" * (200 << 20); time.sleep(600)'"""
FILES = {
    "cgroup.controllers": "cpu memory pids",
    "cgroup.procs": "",
    "cgroup.subtree_control": "",
    "cgroup.threads": "",
    "cpu.weight": "100",
    "memory.events": "oom 0\noom_kill 0\n",
    "memory.events.local": "oom 0\noom_kill 0\n",
    "memory.max": "max",
    "memory.oom.group": "0",
    "memory.stat": "anon 0\nfile 0\nshmem 0\n",
    "memory.swap.max": "max",
}


def read(file):
    return file.read_text().split()


def put(file, text):
    """In one step, since the runner may be reading."""
    new = file.with_name(f"new-{os.getpid()}")
    new.write_text(text)
    new.replace(file)


class Tree:
    """Keeps the kernel's rules on where a process may be. It lacks the files that are named in `missing`."""

    def __init__(self, root, monkeypatch):
        self.root = root
        self.top = root / "sys/fs/cgroup/batchctl.service"
        self.missing = root / "missing"
        self._write_file = cgroup._write
        monkeypatch.setattr(cgroup, "_write", self._write)
        monkeypatch.setattr(Path, "mkdir", lambda path, exist_ok=False: self._mkdir(path, exist_ok))
        monkeypatch.setattr(Path, "rmdir", lambda path: self._rmdir(path))  # noqa: PLW0108

    def enter(self, name):
        (self.top / name).mkdir(exist_ok=True)
        (self.root / "proc/self/cgroup").write_text(f"1:name=systemd:/\n0::/{Path(self.top.name, name)}\n")

    def attempts(self):
        return list(self.top.glob("attempt-*"))

    def _mkdir(self, path, exist_ok):
        if not (exist_ok and path.exists()):
            os.mkdir(path)
            for name in FILES.keys() - read(self.missing):
                (path / name).write_text(FILES[name])

    def _rmdir(self, path):
        if any(map(is_alive, cgroup._pids(path))) or any(entry.is_dir() for entry in path.iterdir()):
            raise OSError(errno.EBUSY, "busy")
        shutil.rmtree(path)

    def _write(self, file, value):
        self._write_file(file, "")
        if file.name == "cgroup.subtree_control":
            if read(file.with_name("cgroup.procs")):
                raise OSError(errno.EBUSY, "busy")
            value = " ".join([*read(file), value.removeprefix("+")])
        elif file.name == "cgroup.procs":
            for other in self.top.rglob("cgroup.procs"):
                put(other, " ".join(pid for pid in read(other) if pid != str(value)))
            value = " ".join([*read(file), str(value)])
        put(file, str(value))


class Runner:
    """A real runner, and a server's end of its socket."""

    def __init__(self, directory, *command):
        self.directory = directory
        os.makedirs(directory / protocol.SCRIPTS)
        journal.create(str(directory / protocol.JOURNAL))
        with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as connection:
            listener.bind("")
            listener.listen()
            connection.settimeout(WAIT_TIMEOUT)
            connection.connect(listener.getsockname())
            self._stream = connection.makefile("rwb")
            self.process = subprocess.Popen(
                [sys.executable, *command, directory, str(listener.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )

    def start(self, *steps, id="1.0.1", **launch):
        plain = dict.fromkeys(protocol.Step.__required_keys__) | {"env": {}}
        usual = {
            "env": {"PATH": os.defpath},
            "workdir": "/",
            "output_dir": "",
            "artifacts": [],
            "worker": None,
            "umask": 0o22,
            "limits": {},
        }
        usual |= {"steps": [plain | step for step in steps], "grace": 1, "timeout": None, "memory": LIMIT}
        usual |= {"shape": {"cpu_milli": 2500}, "stall_timeout": None}
        assignment = {"id": id, "slot": id, "env": {}, "identity": {}, "log": str(self.directory / id), "output": ""}
        assignment |= {"hosts": [], "is_for_worker": False}
        limits = {"cap": MIB, "disk_floor": 0}
        message = {"type": "start", "launch": usual | launch, "log_limits": limits, "assignments": [assignment]}
        self._stream.write(json_lines.encode(message))
        self._stream.flush()

    def next(self, kind):
        messages = (json_lines.Decoder().feed(line)[0] for line in self._stream)
        return next(message for message in messages if message["type"] == kind)

    def run(self, *steps, **launch):
        self.start(*steps, **launch)
        return self.next("ended")

    def log(self, id="1.0.1"):
        pieces = journal.load(str(self.directory / protocol.JOURNAL)).entries[id].printed
        return "".join(piece["text"] for piece in pieces)

    def stop(self):
        self.process.terminate()
        self.process.wait()
        self._stream.close()


@pytest.fixture
def tree(tmp_path, monkeypatch):
    tree = Tree(tmp_path, monkeypatch)
    os.makedirs(tree.top.parent)
    os.makedirs(tmp_path / "proc/self")
    tree.missing.touch()
    tree.enter("")
    try:
        os.setxattr(tree.top, "user.delegate", b"1")
    except OSError:
        pytest.skip("the temporary directory has no extended attributes")
    return tree


@pytest.fixture
def runner(tree):
    runner = Runner(tree.root / "abc", __file__, tree.root)
    yield runner
    runner.stop()


def test_a_cgroup_that_is_only_writable_is_not_ours(tree):
    os.removexattr(tree.top, "user.delegate")
    assert cgroup.delegated(tree.root) is None


def test_a_subtree_without_the_memory_controller_is_of_no_use(tree):
    put(tree.top / "cgroup.controllers", "cpu pids")
    assert cgroup.delegated(tree.root) is None


@pytest.mark.parametrize("name", ["init.scope", "other.service", "attempt-abc-1.0.1", "main/deeper", "main/.."])
def test_not_everything_below_a_delegated_cgroup_is_ours(tree, name):
    tree.enter("main")
    tree.enter(name)
    assert cgroup.delegated(tree.root) is None


def test_the_first_limit_moves_everyone_from_the_top_into_a_leaf(tree):
    put(tree.top / "cgroup.procs", "11 12")
    subtree = cgroup.delegated(tree.root)
    assert not (tree.top / "main").exists()

    path = subtree.create("abc", "1.0.1", LIMIT, cpus=1).path

    assert read(tree.top / "main/cgroup.procs") == ["11", "12"]
    assert read(tree.top / "cgroup.subtree_control") == ["memory", "cpu"]
    assert [read(path / f"memory.{name}") for name in ("max", "swap.max", "oom.group")] == [[str(LIMIT)], ["0"], ["1"]]


@pytest.mark.parametrize("leaf", ["main", "supervisor"])
def test_a_runner_that_starts_in_a_leaf_works_beside_an_older_one(tree, leaf):
    older = cgroup.delegated(tree.root).create("old", "1.0.1", LIMIT, cpus=1)
    tree.enter(leaf)

    newer = cgroup.delegated(tree.root).create("new", "2.0.1", LIMIT, cpus=1)

    assert sorted(tree.attempts()) == [newer.path, older.path]


def test_a_kernel_that_does_not_count_swap_will_do(tree):
    put(tree.missing, "memory.swap.max")
    assert cgroup.delegated(tree.root).create("abc", "1.0.1", LIMIT, cpus=1)


def test_a_step_is_in_its_cgroup_from_its_first_instruction_and_the_runner_never(tree, runner):
    runner.start({"command": ["cat", f"{tree.top}/attempt-abc-1.0.1/cgroup.procs"]})
    pid = runner.next("started")["pid"]

    assert runner.next("ended")["exit_code"] == 0
    assert runner.log() == str(pid)
    assert not tree.attempts()


@pytest.mark.parametrize("memory", [0, LIMIT])
def test_an_attempt_has_the_weight_of_its_cpus_with_all_its_processes(tree, runner, gate, memory):
    runner.start({"script": str(gate)}, memory=memory)
    [pid] = gate.wait_until_reached()

    path = until(lambda: next((path for path in tree.attempts() if pid in cgroup._pids(path)), None))
    assert (read(path / "cpu.weight"), read(path / "memory.max")) == (["250"], [str(memory or "max")])
    gate.open()
    assert runner.next("ended")["exit_code"] == 0
    assert not tree.attempts()


def test_a_subtree_without_the_cpu_controller_still_limits_memory(tree):
    put(tree.missing, "cpu.weight")
    assert read(cgroup.delegated(tree.root).create("abc", "1.0.1", LIMIT, cpus=1).path / "memory.max") == [str(LIMIT)]


def test_a_users_runner_gets_a_subtree_whose_weight_only_the_server_sets(tree):
    subtree = cgroup.delegated(tree.root)
    cgroup.hand_over("ann", os.getuid(), os.getgid(), tree.root)
    assert read(tree.top / "user-ann/main/cgroup.procs") == [str(os.getpid())]
    assert (subtree.weigh_user("ann", 3), subtree.weigh_user("bob", 3)) == (True, False)
    assert read(tree.top / "user-ann/cpu.weight") == ["300"]

    tree.enter("user-ann/main")
    made = cgroup.delegated(tree.root).create("abc", "1.0.1", 0, cpus=1)
    assert made.path.parent == tree.top / "user-ann"
    tree.enter("main")
    cgroup.remove_leftovers("abc", WAIT_TIMEOUT, tree.root)
    assert not made.path.exists()


def test_a_step_starts_the_same_with_a_cgroup_as_without(tree, runner):
    script = "pwd; umask; ulimit -n; ls /proc/self/fd; echo $(($(cut -d' ' -f6 /proc/$$/stat) - $$)) >&2"
    steps = [
        {"script": script},
        {"command": ["grep", "-E", "^SigBlk|^SigIgn:.*[1-9a-f].{0,6}$", "/proc/self/status"]},
        {"command": ["printenv", "no-shell-name"]},
    ]
    launch = {"workdir": str(tree.root), "umask": 0o27, "limits": {"nofile": 300}}
    launch["env"] = {"PATH": os.defpath, "no-shell-name": "kept"}

    assert runner.run(*steps, id="2.0.1", **launch)["exit_code"] == 0
    assert runner.run(*steps, id="1.0.1", memory=0, **launch)["exit_code"] == 0

    assert runner.log("2.0.1") == runner.log("1.0.1")


def test_a_program_that_cannot_run_fails_the_same_with_a_cgroup_as_without(tree, runner):
    step = {"command": [str(tree.missing)]}
    ends = [runner.run(step, id=str(memory), memory=memory) | {"id": "", "time": 0} for memory in (LIMIT, 0)]

    assert ends[0]["failure"]["kind"] == "could_not_start"
    assert ends[0] == ends[1]
    assert not tree.attempts()


@pytest.mark.parametrize(
    ("ooms", "kills", "kind"),
    [(1, 1, "memory_limit"), (0, 1, "signal"), (1, 0, "signal"), (0, 0, "signal")],
    ids=["this limit", "a limit above", "a refused allocation", "a plain kill"],
)
def test_only_a_kill_by_its_own_limit_is_the_memory_limit_and_the_tidying_still_runs(tree, runner, ooms, kills, kind):
    runner.start({"command": ["sleep", "600"]}, {"script": "echo skipped"}, {"script": "echo tidy", "always_run": True})
    pid = runner.next("started")["pid"]
    [path] = tree.attempts()

    runner.process.send_signal(signal.SIGSTOP)
    for name in ("memory.events", "memory.events.local"):
        put(path / name, f"oom {ooms}\noom_kill {kills}\n")
    os.kill(pid, signal.SIGKILL)
    runner.process.send_signal(signal.SIGCONT)

    ended = runner.next("ended")
    assert (ended["failure"]["kind"], ended["signal"], runner.log()) == (kind, signal.SIGKILL, "tidy\n")
    assert (ended["peak_memory"] == LIMIT) == (kind == "memory_limit")
    assert not tree.attempts()


def test_the_page_cache_is_no_part_of_the_peak(tree):
    made = cgroup.delegated(tree.root).create("abc", "1.0.1", LIMIT, cpus=1)
    put(made.path / "memory.stat", "anon 100\nfile 9000\nshmem 20\n")
    assert made.resident() == 120


@pytest.mark.parametrize("missing", ["memory.max", "memory.oom.group", "cgroup.procs", "memory.stat"])
def test_the_limit_is_kept_by_sampling_if_the_cgroup_fails(tree, runner, missing):
    put(tree.missing, missing)

    assert runner.run({"script": HOG})["failure"]["message"] == "passed its memory limit of 150MiB"
    assert not tree.attempts()


def test_a_dead_runners_cgroups_are_emptied_and_removed_but_a_server_in_them_is_spared(tree):
    subtree = cgroup.delegated(tree.root)
    dead, living = subtree.create("dead", "1.0.1", LIMIT, cpus=1), subtree.create("living", "2.0.1", LIMIT, cpus=1)
    (dead.path / "own").mkdir()
    task, other, server = (
        subprocess.Popen(["/bin/sleep", "600"], env={protocol.MARKER: marker}) for marker in ("", "", protocol.NOBODY)
    )
    try:
        until(lambda: cgroup.proc.marker_of(server.pid))
        for process, path in [(task, dead.path / "own"), (server, dead.path), (other, living.path)]:
            put(path / "cgroup.procs", str(process.pid))

        cgroup.remove_leftovers("dead", WAIT_TIMEOUT, tree.root)

        assert [is_alive(process.pid) for process in (task, other, server)] == [False, True, True]
        assert str(server.pid) in read(subtree.leaf / "cgroup.procs")
        assert tree.attempts() == [living.path]
    finally:
        for process in (task, other, server):
            process.kill()
            process.wait()


if __name__ == "__main__":
    subtree = cgroup.delegated(Tree(Path(sys.argv.pop(1)), pytest.MonkeyPatch()).root)
    cgroup.delegated = lambda: subtree
    listed = cgroup._pids

    def pids(directory):
        """In the kernel's tree, a child of the runner starts in the runner's leaf."""
        if directory != subtree.leaf:
            return listed(directory)
        elsewhere = {pid for path in subtree.top.glob("attempt-*") for pid in listed(path)}
        return [int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) not in elsewhere]

    cgroup._pids = pids
    runner_main.main()
