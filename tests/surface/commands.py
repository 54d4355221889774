"""The commands, with their options, arguments and exit codes. Help is text for people, and is left out."""

from click import UsageError

from batchctl.cli import exit_codes
from batchctl.cli.main import app

from .facts import REQUIRED


def read():
    return of_program("batchctl", app) | of_exit_codes(vars(exit_codes) | {"WRONG_USAGE": UsageError.exit_code})


def of_exit_codes(constants):
    codes = {name: code for name, code in constants.items() if name.isupper() and isinstance(code, int)}
    return {f"exit code {name}": [str(code)] for name, code in codes.items()}


def of_program(name, group):
    return dict(_of_command(name, group, None))


def _of_command(name, command, parent):
    context = command.context_class(command, parent, **command.context_settings)
    yield name, []
    parameters = command.get_params(context)
    for position, argument in enumerate((one for one in parameters if one.param_type_name == "argument"), start=1):
        yield f"{name} argument {position}", _facts(argument)
    for option in (one for one in parameters if one.param_type_name == "option"):
        facts = ["a switch" if option.is_flag else "takes a value", *_facts(option)]
        long_names = [word for word in option.opts if word.startswith("--")]
        for word in (*option.opts, *option.secondary_opts):
            yield f"{name} {word}", facts + [f"means {long}" for long in long_names if not word.startswith("--")]
    for word in command.list_commands(context) if hasattr(command, "list_commands") else ():
        yield from _of_command(f"{name} {word}", command.get_command(context, word), context)


def _facts(parameter):
    facts = ["repeats"] if parameter.multiple or parameter.nargs == -1 else []
    if parameter.required:
        return [*facts, REQUIRED]
    has_default = parameter.default is not False and isinstance(parameter.default, str | int | float)
    return [*facts, f"default {parameter.default}"] if has_default else facts
