"""Compiles a job's artifact patterns, so that the runner can match them with the standard library alone."""

import sys
from string import Template

from batchctl import patterns
from batchctl.runner.launch_options import ArtifactPattern, Component, Glob
from batchctl.spec import limits


def compiled(text: str) -> ArtifactPattern:
    template = Template(text)
    # Values are known only on the node. Until then, a character for private use stands for each.
    variables = {name: chr(sys.maxunicode - 2 - number) for number, name in enumerate(template.get_identifiers())}
    pattern = template.substitute(variables)
    try:
        globs = [_glob(one) for one in patterns.expand_braces(pattern, limits.ARTIFACT_EXPANSIONS) if one]
    except patterns.PatternError:  # A job that was stored before there was that limit.
        globs = [_glob(patterns.escape(pattern))]
    return ArtifactPattern(text=text, variables=variables, globs=globs)


def _glob(pattern: str) -> Glob:
    parts = pattern.split("/")
    is_directory = False
    while parts and parts[-1] in ("", patterns.ANY_DEPTH):  # A directory means all below it anyway.
        is_directory = True
        parts.pop()
    return Glob(components=list(map(_component, parts)), is_directory=is_directory)


def _component(part: str) -> Component:
    if part == patterns.ANY_DEPTH:
        return Component(kind="any_depth", text=part, regex="")
    if (name := patterns.literal(part)) is not None:
        return Component(kind="name", text=name, regex="")
    return Component(kind="wildcard", text=part, regex=patterns.component_regex(part))
