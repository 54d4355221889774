"""Parses Google's language of filters (aip.dev/160).

In it, OR binds more tightly than AND, and two terms side by side must both hold.
"""

import re
from collections import deque
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from batchctl.errors import Invalid, quoted

_Item = TypeVar("_Item")
Test = Callable[[_Item], bool]

_LONGEST = 64 * 1024
_DEEPEST = 32
# Each comparison is made for each stored job, and one with a `*` costs the most.
_MOST_COMPARISONS = 1000
_MOST_WILDCARDS = 100
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_TOKEN = re.compile(
    rf"""(?: (?P<word> [()-] | (?:AND|OR|NOT)(?=[\s(]|$) )
           | (?P<field> \w++ (?:\.(?:[\w-]++|{_QUOTED}))*+ ) \s* (?P<operator> [<>!]=|[=<>:] ) \s*
             (?P<value> {_QUOTED} | [^\s()"'=<>!][^\s()"']* )
         ) \s*""",
    re.VERBOSE,
)


class Comparison(NamedTuple):
    field: str  # up to its first dot
    member: str  # after that dot
    operator: str
    value: str


def parse(text: str, test_for: Callable[[Comparison], Test[_Item]]) -> Test[_Item]:
    """An empty filter lets everything through."""
    if len(text) > _LONGEST:
        raise Invalid("filter", f"has more than {_LONGEST:,} characters, the limit. Ask in several calls.")
    tokens = _tokens(text.strip())
    if not tokens:
        return lambda _: True
    values = [token.value for token in tokens if isinstance(token, Comparison)]
    if len(values) > _MOST_COMPARISONS or sum(value.count("*") for value in values) > _MOST_WILDCARDS:
        limit = f"{_MOST_COMPARISONS:,} comparisons or {_MOST_WILDCARDS} wildcards"
        raise Invalid("filter", f"has more than {limit}, the limit. Ask in several calls.")
    test = _Parser(tokens, test_for).conjunction(depth=0)
    if tokens:
        raise Invalid("filter", "closes a parenthesis that it never opened. Remove that.")
    return test


class _Parser(Generic[_Item]):
    def __init__(self, tokens: deque[str | Comparison], test_for: Callable[[Comparison], Test[_Item]]) -> None:
        self._tokens = tokens
        self._test_for = test_for

    def conjunction(self, depth: int) -> Test[_Item]:
        tests = [self._disjunction(depth)]
        while self._tokens and self._tokens[0] != ")":
            self._take("AND")
            tests.append(self._disjunction(depth))
        return lambda item: all(test(item) for test in tests)

    def _disjunction(self, depth: int) -> Test[_Item]:
        tests = [self._term(depth)]
        while self._take("OR"):
            tests.append(self._term(depth))
        return lambda item: any(test(item) for test in tests)

    def _term(self, depth: int) -> Test[_Item]:
        if depth > _DEEPEST:
            raise Invalid("filter", f"is nested more than {_DEEPEST} deep. Simplify it.")
        if self._take("NOT") or self._take("-"):
            negated = self._term(depth + 1)
            return lambda item: not negated(item)
        if self._take("("):
            test = self.conjunction(depth + 1)
            if not self._take(")"):
                raise Invalid("filter", "opens a parenthesis that it never closes. Close it.")
            return test
        token = self._tokens.popleft() if self._tokens else None
        if not isinstance(token, Comparison):
            raise Invalid("filter", f"lacks a comparison {f'before {token}' if token else 'at its end'}. Add one.")
        return self._test_for(token)

    def _take(self, word: str) -> bool:
        if is_next := bool(self._tokens) and self._tokens[0] == word:
            self._tokens.popleft()
        return is_next


def _tokens(text: str) -> deque[str | Comparison]:
    tokens: deque[str | Comparison] = deque()
    position = 0
    while position < len(text):
        if (match := _TOKEN.match(text, position)) is None:
            raise Invalid("filter", f'cannot be read from {quoted(text[position:])} on. Write terms as FIELD="VALUE".')
        if match["word"]:
            tokens.append(match["word"])
        else:
            field, _, member = match["field"].partition(".")
            tokens.append(Comparison(field, _unquoted(member), match["operator"], _unquoted(match["value"])))
        position = match.end()
    return tokens


def _unquoted(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text[1:-1]) if text.startswith(("'", '"')) else text
