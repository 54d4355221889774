"""The signatures of what the package exports. Types go by their bare names, so that modules may move."""

import inspect
import types
import typing

import batchctl
import batchctl.worker
from batchctl.v1 import job_pb2

from .facts import REQUIRED

_SPECIAL = ("__enter__", "__aenter__")


def read():
    surface = {}
    for module in (batchctl, batchctl.worker):
        for name in module.__all__:
            describe = of_class if inspect.isclass(exported := getattr(module, name)) else of_function
            surface |= describe(f"{module.__name__}.{name}", exported)
    return surface


def of_class(name, cls):
    bases = [base.__name__ for base in cls.__mro__[1:] if base.__name__ in (*batchctl.__all__, "Exception")]
    surface = {name: [f"is {base}" for base in bases]}
    is_handed_out = name.endswith(("Handle", ".Task"))
    if inspect.isfunction(cls.__init__) and not is_handed_out:
        surface |= _parameters(name, cls.__init__)
    for member in set(dir(cls)) - set(dir(Exception)):
        if member in _SPECIAL or not member.startswith("_"):
            is_method = callable(value := getattr(cls, member))
            surface |= of_function(f"{name}.{member}", value) if is_method else {f"{name}.{member}": ["attribute"]}
    return surface


def of_function(name, function):
    result = _written(_hints(function).get("return", typing.Any))
    if inspect.iscoroutinefunction(function):
        result = f"Awaitable[{result}]"
    elif ".Async" not in name:  # A blocking method wraps the one that it drives.
        result = result.replace("Async", "")
    return {name: [f"returns {result}"], **_parameters(name, function)}


def _parameters(name, function):
    hints, surface = _hints(function), {}
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, parameter in enumerate(parameters, start=1):
        hint = hints.get(parameter.name, typing.Any)
        if typing.get_origin(hint) is typing.Unpack:
            [options] = typing.get_args(hint)
            for key, kind in _hints(options).items():
                surface[f"{name}({key})"] = ["by name", *_takes(kind), *[REQUIRED] * (key in options.__required_keys__)]
            continue
        facts = [] if parameter.kind is parameter.KEYWORD_ONLY else [f"at position {position}"]
        facts += [] if parameter.kind is parameter.POSITIONAL_ONLY else ["by name"]
        default = REQUIRED if parameter.default is parameter.empty else f"default {parameter.default!r}"
        surface[f"{name}({parameter.name})"] = [*facts, *_takes(hint), default]
    return surface


def _hints(annotated):
    """Some modules import the messages only for the type checker."""
    return typing.get_type_hints(inspect.unwrap(annotated), localns=vars(job_pb2))


def _takes(hint):
    """A fact for each choice, so that one more is an addition."""
    return sorted(f"takes {_written(choice)}" for choice in _choices(hint))


def _choices(hint):
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _written(hint):
    """The same in every version of Python, which `repr` is not."""
    if len(choices := _choices(hint)) > 1:
        return " | ".join(sorted(map(_written, choices)))
    if origin := typing.get_origin(hint):
        return f"{_written(origin)}[{', '.join(map(_written, typing.get_args(hint)))}]"
    return "None" if hint is types.NoneType else getattr(hint, "__name__", repr(hint))
