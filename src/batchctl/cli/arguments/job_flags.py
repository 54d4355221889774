"""The flags that describe a job or a pool. They are made from `spec.options`, and give the SDK's options."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, cast

import click

from batchctl import units
from batchctl.cli.arguments import parsing
from batchctl.cli.arguments.signatures import Argument, Option, OptionGroup
from batchctl.errors import quoted
from batchctl.spec.fields import Field, Kind, Section
from batchctl.spec.options import FIELDS, JobOptions

_AFTER = re.compile(
    r"((?:\d{1,18}|last)(?:\.\d{1,9})?)(?::(?:succeeded|failed|finished|unsuccessful|started|same_index)(?:\+(.+))?)?",
    re.ASCII,
)


def _dependencies(flag: str, texts: list[str]) -> list[tuple[str, str]]:
    """Parses each --after into its job, as in 12, 12.3 or `last`, and its condition. A server resolves `last`."""
    found = []
    for text in texts:
        if not (match := _AFTER.fullmatch(text.lower())):
            problem = f"{quoted(text)} is not a job's id or `last`, alone or with :succeeded, :failed or :finished."
            more = "There are also :unsuccessful, :started and :same_index, as in 12.3:started+5m for task 3."
            raise click.BadParameter(f"{problem} {more}", param_hint=flag)
        if match[2]:
            parsing.duration(match[2])
        found.append((match[1], match[0].partition(":")[2] or "succeeded"))
    return found


def _grid(flag: str, texts: list[str]) -> dict[str, str]:
    if len(grid := parsing.pairs(flag, texts)) < len(texts):
        raise click.BadParameter("names a parameter twice. Give all its values at once, as x=1,2.", param_hint=flag)
    return grid


class _Syntax(NamedTuple):
    """How one kind of option is written on the command line."""

    metavar: str = "TEXT"
    parser: Callable[[str], object] | None = None
    list_parser: Callable[[str, list[str]], object] | None = None  # of a flag that may be repeated


_BY_KIND = {
    **dict.fromkeys((Kind.COUNT, Kind.LIMIT), _Syntax("N")),
    **dict.fromkeys((Kind.DURATION, Kind.TIMEOUT), _Syntax("DURATION", parsing.duration)),
    **dict.fromkeys((Kind.LABELS, Kind.VARIABLES), _Syntax("K=V", list_parser=parsing.pairs)),
    **dict.fromkeys((Kind.TEXTS, Kind.SECRETS), _Syntax("K", list_parser=lambda _, texts: texts)),
    Kind.TIME: _Syntax("WHEN", parsing.moment),
    Kind.CPUS: _Syntax("X", parsing.cpus),
    Kind.GPUS: _Syntax("X", parsing.gpus),
    # With its unit, or the SDK would take a small size for a mistake.
    Kind.SIZE: _Syntax("SIZE", lambda text: f"{parsing.size(text)}B"),
    Kind.AMOUNTS: _Syntax("NAME=N", list_parser=parsing.amounts),
    Kind.EXIT_CODES: _Syntax("CODES", list_parser=parsing.exit_codes),
    Kind.INDEXES: _Syntax("N|A-B[:STEP],...", parsing.indexes),
    Kind.GRID: _Syntax("NAME=A,B", list_parser=_grid),
    Kind.DEPENDENCIES: _Syntax("ID[:HOW]", list_parser=_dependencies),
}
_BY_NAME = {"notify_on": _Syntax(list_parser=lambda _, texts: parsing.split_at_commas(texts))}


def flag_for(name: str) -> Option:
    """The flag for one option of `spec.options`."""
    field = FIELDS[name]
    syntax = _syntax_of(name)
    help = field.help
    if field.default:
        is_duration = field.kind in (Kind.DURATION, Kind.TIMEOUT)
        help += f" Default: {units.duration(field.default) if is_duration else units.number(field.default)}."
    metavar = field.metavar or syntax.metavar
    return Option(field.flag, metavar=metavar, parser=_parser_of(field, syntax), help=help, section=field.section)


def flags_for(options: type) -> OptionGroup:
    """The flags for one of the classes of `spec.options`. The command gets their values as one dict."""
    flags = {name: Annotated[_type_of(name), flag_for(name)] for name in options.__annotations__ if FIELDS[name].flag}
    return OptionGroup(flags, _with_lists_parsed)


def _type_of(name: str) -> object:
    if FIELDS[name].kind is Kind.SWITCH:
        return bool
    return list[str] if _syntax_of(name).list_parser else str


def _parser_of(field: Field, syntax: _Syntax) -> Callable[[str], object] | None:
    if field.kind is Kind.CHOICE:
        return lambda text: parsing.choice(text, field.metavar.split("|"))
    if field.kind in (Kind.COUNT, Kind.LIMIT):
        return lambda text: parsing.count(text, field.maximum)
    return syntax.parser


def _syntax_of(name: str) -> _Syntax:
    return _BY_NAME.get(name) or _BY_KIND.get(FIELDS[name].kind, _Syntax())


def _with_lists_parsed(given: dict[str, Any]) -> dict[str, Any]:
    parsed = {}
    for name, value in given.items():
        parse = _syntax_of(name).list_parser
        parsed[name] = parse(FIELDS[name].flag, value) if parse else value
    return parsed


Command = Annotated[
    list[str] | None, Argument("-- PROGRAM ARG", help="Run exactly this, with no shell.", is_program=True)
]


def check_what_runs(
    command: list[str] | None, given: Mapping[str, Any], others: str = "", *, is_required: bool
) -> None:
    """Refuses more than one of a program, -c and --pool. `others` names the command's further ways, for the error."""
    ways = bool(command) + ("run" in given) + ("pool" in given)
    if ways > 1 or (is_required and not ways and "image" not in given):
        choices = ", or ".join(filter(None, ("-- PROGRAM ARG...", "-c 'SHELL LINE'", others)))
        raise click.UsageError(f"say what to run: either {choices}.")


@dataclasses.dataclass(frozen=True)
class JobFlags:
    """The flags of `submit` and `run`. `given` has those that are options of the SDK."""

    command: Command = None
    file: Annotated[
        str | None,
        Option("-f", "--file", metavar="FILE", help="A job file or a Slurm script. - is stdin."),
    ] = None
    file_format: Annotated[
        str | None,
        Option(
            "--format",
            metavar="NAME",
            help="The format of --file: native, cloud-batch, skypilot or slurm. Default: detected.",
            section=Section.OTHER,
        ),
    ] = None
    given: Annotated[dict[str, Any], flags_for(JobOptions)] = dataclasses.field(default_factory=dict)
    dry_run: Annotated[bool, Option("--dry-run", help="Print the job as a native file, and submit nothing.")] = False

    def to_options(self) -> JobOptions:
        """The SDK's options for these flags, without the command and the dependencies."""
        given = self.given
        for name in ("workdir", "image", "pool"):
            if given.get(name) == "":
                problem = "is empty, as from a variable that is not set. Give a value."
                raise click.BadParameter(problem, param_hint=FIELDS[name].flag)
        check_what_runs(self.command, given, "-f FILE, or --pool NAME", is_required=self.file is None)
        if self.file_format is not None and self.file is None:
            raise click.UsageError("--format says how to read a job file. Name one with -f.")
        paths = {"-f": self.file, "--each-line": given.get("each_line"), "--each-row": given.get("each_row")}
        if len(both := [flag for flag, path in paths.items() if path == "-"]) > 1:
            raise click.UsageError(f"{both[0]} and {both[1]} cannot both read stdin. Put one of them in a file.")
        if len(lists := [FIELDS[name].flag for name in ("array", "each_line", "each_file") if name in given]) > 1:
            raise click.UsageError(f"{lists[0]} and {lists[1]} both say which tasks there are. Give only one.")
        has_names = "output_dir" in given and given.keys() & {"each_file", "each_row", "grid"}
        if "skip_existing" in given and self.file is None and not has_names:
            raise click.UsageError("--skip-existing needs --each-file, --each-row or --grid, and --output-dir.")
        return cast(JobOptions, {name: value for name, value in given.items() if name != "after"})

    def with_options(self, **options: object) -> "JobFlags":
        return dataclasses.replace(self, given=self.given | options)

    def dependencies(self) -> list[tuple[str, str]]:
        return list(self.given.get("after", ()))
