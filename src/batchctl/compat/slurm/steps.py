"""Where the ranks of a step go, and what each is started with."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import BinaryIO

from batchctl.client import processes, stdio
from batchctl.compat.slurm import layouts, translation, values
from batchctl.compat.slurm.entries import Entry
from batchctl.compat.slurm.options import Options, from_variables, number
from batchctl.compat.slurm.ranks import Rank
from batchctl.compat.slurm.values import SlurmError, escaped
from batchctl.v1.exec_service_pb2 import ExecStart, Share
from batchctl.wire_text import from_wire, to_wire

_MOST_RANKS = 10_000


class StepPlan:
    """Spreads a step's ranks over its job's nodes. `counts` says how many go on each node that it uses."""

    def __init__(self, entry: Entry, options: Options, command: Sequence[str], env: dict[str, str]) -> None:
        self.name = options.get("job-name") or os.path.basename(command[0])
        self._entry = entry
        self._command = command
        self._env = env
        self._shape = entry.job.spec.resources
        self._is_exact = bool(options.keys() & {"exact", "exclusive", "cpus-per-task"})
        self._nodes = self._allowed_nodes(options)
        asked = layouts.node_count(options) or len(values.hosts(options.get("nodelist", "")))
        if asked > len(self._nodes):
            raise SlurmError(f"Only allocated {len(self._nodes)} nodes asked for {asked}")
        of_job = from_variables(env, "SLURM_", "cpus-per-task gpus-per-task ntasks-per-node")
        if "ntasks-per-node" not in options and asked in (0, len(entry.hosts)):
            of_job |= from_variables(env, "SLURM_", "ntasks")
        self._options = of_job | options
        nodes = asked or min(len(self._nodes), number(self._options, "ntasks", len(self._nodes)))
        self.counts = layouts.spread(self._options, nodes, partial(translation.warn, "srun"))
        self._gpus = layouts.gpus_asked(self._options, self.counts)[0]
        self._check_fits(options)
        self._appends = translation.appends(self._options)
        self._open = cache(self._open_here)
        self._files_in_use: set[str] = set()

    def _check_fits(self, options: Options) -> None:
        cpus = self.counts[0] * number(options, "cpus-per-task", 1)
        if (cpus > math.ceil(self._shape.cpus) and "overcommit" not in options) or sum(self.counts) > _MOST_RANKS:
            raise self._refusal("More processors requested than permitted")
        if self._gpus > self._shape.gpus:
            raise self._refusal("Invalid generic resource (gres) specification")

    def _refusal(self, problem: str) -> SlurmError:
        return SlurmError(f"Unable to create step for job {self._entry.raw_id}: {problem}")

    def _allowed_nodes(self, options: Options) -> list[int]:
        """The nodes that the step may use, as positions among the job's nodes."""
        hosts = self._entry.hosts
        wanted, unwanted = layouts.hosts_named(options)
        first = values.count(options.get("relative", "0"), "relative", least=0)
        allowed = [
            n for n, host in enumerate(hosts) if n >= first and host in (wanted or hosts) and host not in unwanted
        ]
        if not allowed or not wanted.issubset(hosts):
            raise self._refusal("Requested node configuration is not available")
        return allowed

    def cpus_for(self, count: int) -> float:
        """As in Slurm, a step holds all of the job's CPUs on its nodes unless it says how many it needs."""
        exact = count * number(self._options, "cpus-per-task", 1)
        return min(exact, self._shape.cpus) if self._is_exact else self._shape.cpus

    def chosen_nodes(self, step_id: int) -> list[int]:
        """Steps that run side by side take the job's nodes in turn, from the last one that started alone."""
        allowed, count = self._nodes, len(self.counts)
        first = 0
        if count < len(allowed) and "relative" not in self._options:
            first = (step_id - self._last_step_started_alone(step_id)) * count
        return sorted(allowed[(first + n) % len(allowed)] for n in range(count))

    def _last_step_started_alone(self, step_id: int) -> int:
        attempt = self._entry.attempt
        found, busy_until = step_id, 0.0
        for group in self._entry.job.steps[attempt.task_index, attempt.attempt][: step_id + 1]:
            if group.start_time.ToNanoseconds() >= busy_until:
                found = group.number
            busy_until = max(busy_until, group.end_time.ToNanoseconds() or math.inf)
        return found

    def ranks(self, step_id: int) -> Iterator[Rank]:
        entry, options = self._entry, self._options
        nodes, first = self.chosen_nodes(step_id), 0
        env = self._shared_variables(step_id, [entry.hosts[node] for node in nodes])
        for position, (node, count) in enumerate(zip(nodes, self.counts, strict=True)):
            host, on_node = entry.hosts[node], range(first, first + count)
            first += count
            for local, rank in enumerate(on_node):
                own_variables = {
                    "SLURM_PROCID": str(rank),
                    "SLURM_LOCALID": str(local),
                    "SLURM_NODEID": str(position),
                    "SLURM_GTIDS": ",".join(map(str, on_node)),
                    "SLURM_CPUS_ON_NODE": str(math.ceil(self.cpus_for(count))),
                    "SLURMD_NODENAME": host,
                }
                start = ExecStart(
                    job_id=entry.job.id,
                    task_index=entry.attempt.task_index + node,
                    command=map(to_wire, self._command),
                    env=env | own_variables,
                    workdir=to_wire(os.path.abspath(options.get("chdir", ""))) if self._env else "",
                    share=self._share(step_id, local, count),
                    request_id=os.urandom(16).hex(),
                    tty="pty" in options and rank == 0,
                    size=processes.window_size(stdio.terminal_size()),
                )
                start.stdin = start.tty or self._reads_input(rank)
                letters = {"s": step_id, "J": f"{entry.raw_id}.{step_id}", "t": rank, "n": position, "N": host}
                yield self._with_output(rank, host, start, *self._files(letters))

    def _reads_input(self, rank: int) -> bool:
        reader = self._options.get("input", "0" if "pty" in self._options else "")
        return _has_input() and (not reader.isdecimal() or int(reader) == rank)

    def _with_output(self, rank: int, host: str, start: ExecStart, output: str, errors: str) -> Rank:
        """The node writes a rank's files. With `--label` this process does, since it adds the labels."""
        if "label" in self._options:
            width = len(str(sum(self.counts) - 1))
            streams = self._open(output) or sys.stdout.buffer, self._open(errors or output) or sys.stderr.buffer
            return Rank(host, start, streams, f"{rank:{width}}: ".encode())
        files = {output, errors} - {""}
        start.stdout_file, start.stderr_file = output, errors
        start.append_files = self._appends or bool(files & self._files_in_use)
        self._files_in_use |= files
        return Rank(host, start, (sys.stdout.buffer, sys.stderr.buffer))

    def _share(self, step_id: int, local: int, count: int) -> Share:
        if "overlap" in self._options:
            return Share()
        if "gpus-per-task" in self._options:  # Each rank sees only its own.
            cpus = math.floor(self.cpus_for(count) / count * 1000) / 1000
            return Share(group=f"{step_id}.{local}", cpus=cpus, gpus=self._gpus // self.counts[0])
        return Share(group=str(step_id), cpus=self.cpus_for(count), gpus=self._gpus)

    def _shared_variables(self, step_id: int, hosts: Sequence[str]) -> dict[str, str]:
        total, per_node = sum(self.counts), values.show_counts(self.counts)
        ours: dict[str, object] = {"STEP_ID": step_id, "STEPID": step_id, "STEP_NODELIST": values.show_hosts(hosts)}
        ours |= {"STEP_NUM_NODES": len(hosts), "STEP_NUM_TASKS": total, "STEP_TASKS_PER_NODE": per_node}
        address = self._env.get("BATCH_HOSTS", "127.0.0.1").partition(",")[0]
        if self._env or len(self._entry.hosts) == 1:  # Scripts take it for the first node's address.
            ours |= dict.fromkeys(("LAUNCH_NODE_IPADDR", "SRUN_COMM_HOST"), address)
        if "preserve-env" not in self._options:
            ours |= {"NTASKS": total, "NPROCS": total, "NNODES": len(hosts), "TASKS_PER_NODE": per_node}
        if "cpus-per-task" in self._options:
            ours["CPUS_PER_TASK"] = self._options["cpus-per-task"]
        env = self._env | translation.exported(self._options)[1] | {f"SLURM_{name}": str(ours[name]) for name in ours}
        return {to_wire(name): to_wire(value) for name, value in env.items()}

    def _files(self, of_rank: dict[str, object]) -> tuple[str, str]:
        """The native patterns for stdout and stderr. Each is empty unless it was given."""
        entry = self._entry
        facts = {"j": entry.raw_id, "A": entry.job.id, "a": entry.index or values.NO_INDEX, "u": entry.user}
        letters = {name: escaped(str(value)) for name, value in {**facts, "x": entry.name, **of_rank}.items()}
        names = (to_wire(self._options.get(option, "")) for option in ("output", "error"))
        output, errors = (values.file_pattern(name, letters) for name in names)
        return output, "" if errors == output else errors

    def _open_here(self, pattern: str) -> BinaryIO | None:
        if not pattern:
            return None
        path = os.path.join(self._options.get("chdir", ""), from_wire(pattern).replace("$$", "$"))
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        return open(path, "ab" if self._appends else "wb")


def _has_input() -> bool:
    """False for /dev/null, which is what a job's script has."""
    with suppress(OSError):
        return not os.path.samestat(os.fstat(0), os.stat(os.devnull))
    return False
