"""Makes a Click command of a function, whose docstring is its help.

Each parameter is `Annotated` with an `Option`, an `Argument` or an `OptionGroup`, or is a dataclass of such
fields. A `bool` is a flag, a `list` may be repeated, and one without a default is required. Any other is text,
unless it has a `parser`.

Typer does the same, but loads Pydantic for it, which takes about as long as a whole command may.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any, NamedTuple, get_args, get_origin

import click
from click.shell_completion import CompletionItem

from batchctl.errors import quoted
from batchctl.spec.fields import Section

_Parser = Callable[[str], object]
_Choices = Callable[[str], list[CompletionItem]]
_MOST_IN_ONE_LIST = 20  # A help with more options than this has sections.


class Option:
    """Declares a parameter as an option, such as --name."""

    def __init__(
        self,
        *flags: str,
        help: str,
        metavar: str | None = None,
        parser: _Parser | None = None,
        section: Section | None = None,
    ) -> None:
        self.flags = flags
        self.help = help
        self.metavar = metavar
        self.parser = parser
        self.section = section


class OptionGroup:
    """Several options for one parameter, which gets what `collect` makes of the values that were given, by name."""

    def __init__(self, options: Mapping[str, object], collect: Callable[[dict[str, Any]], object] = dict) -> None:
        """`options` has the annotation of each."""
        keyword = inspect.Parameter.KEYWORD_ONLY
        self.parameters = [inspect.Parameter(name, keyword, default=None, annotation=options[name]) for name in options]
        self.collect = collect


class Argument(NamedTuple):
    """Declares a parameter as a positional argument."""

    metavar: str
    help: str
    parser: _Parser | None = None
    choices: _Choices | None = None  # for completion
    is_program: bool = False  # If it is the first argument, any option after it belongs to the program.


class Command(click.Command):
    def __init__(self, name: str, function: Callable[..., None]) -> None:
        super().__init__(name, help=inspect.getdoc(function), callback=lambda **given: _call(function, given))
        self.arguments: list[Argument] = []
        self._section_of: dict[str | None, Section | None] = {}
        for parameter in _parameters(function):
            kind, declared = get_args(parameter.annotation)
            if isinstance(declared, Argument):
                self.arguments.append(declared)
                self.params.append(_argument(parameter, kind, declared))
            else:
                self._section_of[parameter.name] = declared.section
                self.params.append(_option(parameter, kind, declared))
        self.allow_interspersed_args = not (self.arguments and self.arguments[0].is_program)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # Click parses that way during completion.
            self._check_globs_were_quoted(ctx, args)
        return super().parse_args(ctx, args)

    def _check_globs_were_quoted(self, ctx: click.Context, args: list[str]) -> None:
        """If the shell has expanded a glob, its second match would be mistaken for the program or a job's id."""
        options = {flag: one for one in self.params if isinstance(one, click.Option) for flag in one.opts}
        words = iter(enumerate(args))
        for index, word in words:
            if word == "--" or not (word.startswith("-") or self.allow_interspersed_args):
                return
            if word not in options or options[word].is_flag:
                continue
            next(words, None)
            kind = (options[word].metavar or "").strip("'")
            if kind in ("GLOB", "FILE", "DIR") and _are_matches(args[index + 1 :], is_pattern=kind == "GLOB"):
                first, second = args[index + 1 : index + 3]
                example = quoted(os.path.join(os.path.dirname(first), f"*{os.path.splitext(first)[1]}"))
                fix = f"Quote it, as in {example}." if kind == "GLOB" else "Give only one."
                if not self.allow_interspersed_args:
                    fix += f" If {quoted(second)} is the program, put -- before it."
                problem = f"the shell has expanded the glob to {quoted(first)}, {quoted(second)} and so on."
                raise click.BadParameter(f"{problem} {fix}", ctx, param_hint=word)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.arguments:
            with formatter.section("Arguments"):
                formatter.write_dl([(argument.metavar, argument.help) for argument in self.arguments])
        for heading, options in self.sections(self.get_params(ctx)).items():
            with formatter.section(heading):
                formatter.write_dl([row for option in options if (row := option.get_help_record(ctx))])

    def sections(self, parameters: Iterable[click.Parameter]) -> dict[str, list[click.Option]]:
        """The options among these, under the headings of the help."""
        is_long = len(self._section_of) > _MOST_IN_ONE_LIST
        found: dict[Section | None, list[click.Option]] = {section: [] for section in (None, *Section)}
        for parameter in parameters:
            if isinstance(parameter, click.Option):
                found[self._section_of.get(parameter.name) if is_long else None].append(parameter)
        return {section.value if section else "Options": options for section, options in found.items() if options}


def _are_matches(words: list[str], *, is_pattern: bool) -> bool:
    """Whether the first two words look like the matches of one glob, and not like a path and then a program."""
    if len(words) < 2 or words[1].startswith("-") or not all(map(os.path.lexists, words[:2])):
        return False
    import shutil  # Slow to load.

    first, second = words[:2]
    if (suffix := os.path.splitext(first)[1]) and second.endswith(suffix):
        return True
    if not is_pattern:
        return os.path.isdir(first) == os.path.isdir(second) and not shutil.which(second)
    share_a_part = any(one == other for one, other in zip(os.path.split(first), os.path.split(second), strict=True))
    after_paths = next((word for word in words if not os.path.lexists(word)), None)
    return share_a_part or after_paths in ("--", "-c") or not shutil.which(second)


def _parameters(function: Any) -> Iterator[inspect.Parameter]:
    """One for each option and argument, with dataclasses and groups flattened."""
    for parameter in inspect.signature(function).parameters.values():
        if is_dataclass(parameter.annotation):
            yield from _parameters(parameter.annotation)
        elif isinstance(declared := parameter.annotation.__metadata__[0], OptionGroup):
            yield from declared.parameters
        else:
            yield parameter


def _call(function: Any, given: dict[str, object]) -> object:
    """Calls it with the values that Click has parsed, gathered into its dataclasses and groups again."""
    values = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if is_dataclass(parameter.annotation):
            values[name] = _call(parameter.annotation, given)
        elif isinstance(declared := parameter.annotation.__metadata__[0], OptionGroup):
            members = {one.name: _value(given[one.name]) for one in declared.parameters}
            values[name] = declared.collect({k: v for k, v in members.items() if v is not None and v is not False})
        else:
            values[name] = _value(given[name])
    return function(**values)


def _value(given: object) -> object:
    return (list(given) or None) if isinstance(given, tuple) else given


def _option(parameter: inspect.Parameter, kind: object, declared: Option) -> click.Option:
    names = [*declared.flags, parameter.name]
    if kind is bool:
        return click.Option(names, is_flag=True, help=declared.help)
    is_required = parameter.default is parameter.empty
    default: dict[str, Any] = {} if is_required or parameter.default is None else {"default": str(parameter.default)}
    return click.Option(
        names,
        type=declared.parser,
        metavar=declared.metavar,
        help=declared.help,
        required=is_required,
        multiple=_is_list(kind),
        show_default=True,
        shell_complete=None if declared.parser else lambda _, __, start: _files(start),
        **default,
    )


def _argument(parameter: inspect.Parameter, kind: object, declared: Argument) -> click.Argument:
    is_required = parameter.default is parameter.empty
    return click.Argument(
        [parameter.name],
        type=declared.parser,
        metavar=(declared.metavar if is_required else f"[{declared.metavar}]") + ("..." if _is_list(kind) else ""),
        required=is_required,
        nargs=-1 if _is_list(kind) else 1,
        shell_complete=None if declared.parser else lambda _, __, start: (declared.choices or _files)(start),
    )


def _is_list(kind: object) -> bool:
    return any(get_origin(one) is list for one in (kind, *get_args(kind)))


def _files(start: str) -> list[CompletionItem]:
    """Leaves the completion of file names to the shell."""
    return [CompletionItem(start, type="file")]
