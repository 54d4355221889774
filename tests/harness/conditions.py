"""Waiting for a condition, and asking the kernel about processes."""

import os
import time

WAIT_TIMEOUT = 60.0


def until(condition):
    """Returns the first true value of `condition()`."""
    value = comes_true(condition)
    assert value, "the condition never came true"
    return value


def comes_true(condition):
    """The same, but it returns the last false value after the timeout."""
    start = time.monotonic()
    while not (value := condition()) and (waited := time.monotonic() - start) < WAIT_TIMEOUT:
        time.sleep(min(max(waited / 4, 0.01), 0.25))  # A long wait must not take the CPU from what it waits for.
    return value


def proc_file(pid, name):
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def is_alive(pid):
    fields = proc_file(pid, "stat").rpartition(b")")[2].split()
    return bool(fields) and fields[0] not in b"ZX"


def counter(pid, file, name):
    """A number from a file such as /proc/PID/status or /proc/PID/io."""
    lines = proc_file(pid, file).decode().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def pids_running(*words):
    """The processes whose arguments hold all of `words`."""
    wanted = [os.fsencode(word) for word in words]
    lines = {int(name): proc_file(name, "cmdline") for name in os.listdir("/proc") if name.isdigit()}
    return [pid for pid, line in lines.items() if line and all(word in line for word in wanted)]


def stays_asleep(*pids):
    """Whether none of the processes wakes up for a while."""
    before = [counter(pid, "status", "voluntary_ctxt_switches") for pid in pids]
    time.sleep(1.5)
    return [counter(pid, "status", "voluntary_ctxt_switches") for pid in pids] == before
