"""Reads options as `getopt_long` does, and lists those of `sbatch` and `srun` by what becomes of them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from batchctl.compat.slurm.values import VERSION, SlurmError, count

Options: TypeAlias = dict[str, str]  # by long name. A switch has an empty value.

# In a table, `t/time=` is -t and --time, which take a value. After `?`, a value is optional.
_HONOURED = """b/begin= D/chdir= C/constraint= c/cpus-per-task= cpus-per-gpu= d/dependency= e/error= x/exclude=
    exclusive? export= G/gpus= gpus-per-node= gpus-per-task= gres= H/hold J/job-name= L/licenses= mail-type= mail-user=
    mem= mem-per-cpu= mem-per-gpu= mincpus= nice? w/nodelist= N/nodes= n/ntasks= ntasks-per-gpu= ntasks-per-node=
    tasks-per-node= open-mode= o/output= O/overcommit Q/quiet signal= t/time= test-only i/input="""
_RECORDED = """A/account= acctg-freq= M/clusters= cluster= comment= contiguous S/core-spec= cores-per-socket= cpu-freq=
    delay-boot= m/distribution= B/extra-node-info= gpu-bind= gpu-freq= gres-flags= hint= k/no-kill? mcs-label=
    mem-bind= network= ntasks-per-core= ntasks-per-socket= s/oversubscribe p/partition= prefer= profile= propagate?
    q/qos= reservation= sockets-per-node= spread-job switches= thread-spec= threads-per-core= time-min= tmp=
    use-min-nodes v/verbose wckey="""
_REFUSED = """bb= bbf= cluster-constraint= container= deadline= gid= gpus-per-socket= F/nodefile= power= priority=
    reboot uid= het-group="""
_OF_SBATCH = (
    "a/array= kill-on-invalid-dep= no-requeue parsable requeue W/wait wrap=",
    "get-user-env? ignore-pbs wait-all-nodes=",
    "batch= export-file=",
)
_OF_SRUN = (
    """exact I/immediate? jobid= K/kill-on-bad-exit? l/label mpi= overlap E/preserve-env pty r/relative= u/unbuffered
    W/wait=""",
    "accel-bind= cpu-bind= cpu_bind= X/disable-status msg-timeout= quit-on-interrupt slurmd-debug= T/threads=",
    "bcast? epilog= multi-prog Z/no-allocate prolog= resv-ports? task-epilog= task-prolog=",
)
_SYNONYMS = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters", "cpu_bind": "cpu-bind"}
_OPPOSITES = {"requeue": "no-requeue", "no-requeue": "requeue"}
_ADVICE = {
    "container": "Use `batchctl submit --image`, or call the container's runtime in the script.",
    "deadline": "Use --time.",
    "priority": "Use --nice.",
    "uid": "Submit as that user.",
    "multi-prog": "Choose the program by $SLURM_PROCID in a script.",
}
_ENTRY = re.compile(r"(?:(\w)/)?([\w-]+)([=?]?)")


class Syntax:
    """The options of one program."""

    def __init__(
        self,
        program: str,
        honoured: str,
        ignored: str = "",
        refused: str = "",
        *,
        code: int = 1,
        lists: Sequence[str] = (),
    ) -> None:
        """`code` is the exit code for a bad command line. If one of `lists` is repeated, its values add up."""
        self.program = program
        self._code = code
        self._lists = lists
        self.honoured, self.ignored, self.refused = (
            [name for _, name, _ in _ENTRY.findall(table)] for table in (honoured, ignored, refused)
        )
        entries = _ENTRY.findall(f"h/help usage V/version {honoured} {ignored} {refused}")
        self._takes = {name: takes for _, name, takes in entries}
        self._names = {letter: name for letter, name, _ in entries if letter}

    def parse(self, words: Sequence[str], *, permutes: bool = True) -> tuple[Options, list[str]]:
        """Returns the options and the other words. Unless it `permutes`, the first such word ends the options."""
        options: Options = {}
        others: list[str] = []
        rest = iter(words)
        for word in rest:
            if word == "--":
                others += rest
            elif word.startswith("-") and word != "-":
                read = self._long if word.startswith("--") else self._short
                for name, value in read(word, rest):
                    self._add(options, _SYNONYMS.get(name, name), value)
            elif permutes:
                others.append(word)
            else:
                others += [word, *rest]
        return options, others

    def _add(self, options: Options, name: str, value: str) -> None:
        if name in self.refused:
            what = "heterogeneous jobs (--het-group) are" if name == "het-group" else f"--{name} is"
            raise SlurmError(f"{what} not supported by batchctl. {_ADVICE.get(name, 'Leave it out.')}", name)
        if name in ("help", "usage", "version"):
            print(f"slurm {VERSION}" if name == "version" else self._help())
            raise SystemExit(0)
        if name in self._lists and name in options:
            value = f"{options[name]},{value}"
        options.pop(_OPPOSITES.get(name, ""), None)
        options[name] = value

    def _long(self, word: str, rest: Iterator[str]) -> Iterator[tuple[str, str]]:
        prefix, has_value, value = word[2:].partition("=")
        names = [prefix] if prefix in self._takes else sorted(name for name in self._takes if name.startswith(prefix))
        if not names:
            raise self._misuse(f"unrecognized option '{word}'")
        if len({_SYNONYMS.get(name, name) for name in names}) > 1:
            raise self._misuse(f"option '{word}' is ambiguous; possibilities: " + " ".join(f"'--{n}'" for n in names))
        name = names[0]
        takes = self._takes[name]
        if has_value and not takes:
            raise self._misuse(f"option '--{name}' doesn't allow an argument")
        if takes == "=" and not has_value:
            value = self._next(rest, f"option '--{name}' requires an argument")
        yield name, value

    def _short(self, word: str, rest: Iterator[str]) -> Iterator[tuple[str, str]]:
        for end, letter in enumerate(word[1:], 2):
            if not (name := self._names.get(letter)):
                raise self._misuse(f"invalid option -- '{letter}'")
            if takes := self._takes[name]:
                value = word[end:]
                if takes == "=" and not value:
                    value = self._next(rest, f"option requires an argument -- '{letter}'")
                yield name, value
                return
            yield name, ""

    def _next(self, rest: Iterator[str], problem: str) -> str:
        if (value := next(rest, None)) is None:
            raise self._misuse(problem)
        return value

    def _misuse(self, problem: str) -> SlurmError:
        advice = f'\nTry "{self.program} --help" for more information'
        return SlurmError(problem, code=self._code, is_bare=True, prefix=f"{self.program}: ", suffix=advice)

    def _help(self) -> str:
        letters = {name: f"-{letter}, " for letter, name in self._names.items()}
        values = {"=": "=VALUE", "?": "[=VALUE]", "": ""}
        lines = [f"Usage: {self.program} [OPTIONS...]", f"Slurm's {self.program}, answered by batchctl."]
        for title, names in (("Honoured", self.honoured), ("Ignored", self.ignored), ("Refused", self.refused)):
            if names:
                lines.append(f"\n{title}:")
            lines += (f"  {letters.get(name, ''):4}--{name}{values[self._takes[name]]}" for name in sorted(names))
        return "\n".join(lines)


def _submitting(program: str, own: Sequence[str]) -> Syntax:
    tables = (f"{shared} {more}" for shared, more in zip((_HONOURED, _RECORDED, _REFUSED), own, strict=True))
    return Syntax(program, *tables, code=255)


SBATCH, SRUN = _submitting("sbatch", _OF_SBATCH), _submitting("srun", _OF_SRUN)
HETEROGENEOUS = "heterogeneous jobs are not supported by batchctl. Submit each component as a job of its own."


def from_variables(env: Mapping[str, str], prefix: str, names: str) -> Options:
    """Reads options from variables. Each of `names` is an option, or `option:NAME` if its variable has another name."""
    options = {}
    for entry in names.split():
        option, _, name = entry.partition(":")
        if value := env.get(prefix + (name or option.upper().replace("-", "_"))):
            options[option] = value
    return options


def number(options: Options, option: str, default: int = 0) -> int:
    return count(options[option], option) if option in options else default
