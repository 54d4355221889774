"""Parses the expression of `where` into a test of a row. It is never handed to SQL or to Python.

either      := both ("or" both)*
both        := single ("and" single)*
single      := "not" single | "(" either ")" | COLUMN comparison
comparison  := OPERATOR value | ["not"] "in" "(" value ("," value)* ")" | "is" ["not"] value
"""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from batchctl import cells
from batchctl.errors import Invalid, quoted
from batchctl.spec import checks

Row = Sequence[Any]
Test = Callable[[Row], bool]
_Value = Callable[[Row], Any]

_TOKEN = re.compile(r"""\s*("[^"]*"|'[^']*'|`[^`]*`|[=!<>]=|<>|&&|\|\||[^\s=!<>(),&|"'`]+|\S)""")
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    **dict.fromkeys(("=", "==", "!=", "<>"), operator.eq),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MISSING = ("null", "nan")
_SIGNS = "=!<>(),&|\"'`"
_DEEPEST = 32
_EXAMPLE = "score > 0.9 and model == 'small'"


def comparable(cell: Any) -> float | str | None:
    """A number where the cell is or spells one. None if it is missing, NaN, empty or no single value."""
    if isinstance(cell, str):
        number = cells.number_in(cell)
        return (cell or None) if number is None else number
    return cell if isinstance(cell, int | float) and cell == cell else None


def parse(text: str, names: Sequence[str], position_of: Callable[[str], int], state: str) -> tuple[Test, list[int]]:
    """Returns the test, and the positions of the columns that it reads. A row for it has only those.

    `position_of` raises for a name that is not in `names`. The column `state` is compared in any case.
    """
    checks.check_label("where", text)
    parser = _Parser(_TOKEN.findall(text), names, position_of, state)
    test = parser.either(0)
    parser.expect("", "`and`, `or` or the end")
    return test, parser.positions


class _Parser:
    def __init__(self, tokens: list[str], names: Sequence[str], position_of: Callable[[str], int], state: str) -> None:
        self.positions: list[int] = []
        self._tokens = ["", *reversed(tokens)]
        self._names = names
        self._position_of = position_of
        self._state = state

    def either(self, depth: int) -> Test:
        tests = [self._both(depth)]
        while self._accept("or", "||", "|"):
            tests.append(self._both(depth))
        return tests[0] if len(tests) == 1 else lambda row: any(test(row) for test in tests)

    def expect(self, token: str, wanted: str) -> None:
        if self._tokens[-1] != token:
            raise self._unexpected(wanted)
        self._tokens.pop()

    def _both(self, depth: int) -> Test:
        tests = [self._single(depth)]
        while self._accept("and", "&&", "&"):
            tests.append(self._single(depth))
        return tests[0] if len(tests) == 1 else lambda row: all(test(row) for test in tests)

    def _single(self, depth: int) -> Test:
        if depth > _DEEPEST:
            raise Invalid("where", f"is nested more than {_DEEPEST} levels deep, the limit. Simplify it.")
        if self._accept("not", "!"):
            return _negated(self._single(depth + 1))
        if self._accept("("):
            test = self.either(depth + 1)
            self.expect(")", "`and`, `or` or `)`")
            return test
        return self._comparison(self._column(self._word("the name of a column")))

    def _column(self, word: str) -> int:
        """Its place in the rows that the test gets."""
        if (position := self._position_of(_unquoted(word))) not in self.positions:
            self.positions.append(position)
        return self.positions.index(position)

    def _comparison(self, column: int) -> Test:
        if (sign := self._tokens[-1]) in _OPERATORS:
            test = self._compared(column, _OPERATORS[self._tokens.pop()])
            return _negated(test) if sign in ("!=", "<>") else test
        has_is, is_negated = self._accept("is"), self._accept("not")
        if has_is:
            tests = [self._compared(column, operator.eq)]
        elif self._accept("in"):
            self.expect("(", "`(`")
            tests = [self._compared(column, operator.eq)]
            while self._accept(","):
                tests.append(self._compared(column, operator.eq))
            self.expect(")", "`,` or `)`")
        else:
            raise self._unexpected("one of == != < <= > >= and `in`")
        return lambda row: any(test(row) for test in tests) != is_negated

    def _compared(self, column: int, compare: Callable[[Any, Any], bool]) -> Test:
        """With the value that comes next. A number is neither less nor more than text, or than a missing value."""
        word, is_state = self._word("a value"), self._names[self.positions[column]] == self._state
        text = _unquoted(word).upper() if is_state else _unquoted(word)
        if word[0] in "'\"" or is_state:
            return lambda row: isinstance(row[column], str) and compare(row[column], text)
        if word.lower() in ("true", "false") and compare is operator.eq:  # A parameter has it as text.
            return lambda row: str(row[column]).lower() == word.lower()
        other = self._value(word, may_be_text=compare is operator.eq)

        def test(row: Row) -> bool:
            left, right = comparable(row[column]), other(row)
            if left is None or right is None:
                return left is right and compare is operator.eq
            return isinstance(left, str) == isinstance(right, str) and compare(left, right)

        return test

    def _value(self, word: str, *, may_be_text: bool) -> _Value:
        if (number := cells.number_in(word)) is not None or word.lower() in _MISSING:
            return lambda _: number
        if may_be_text and word[0] != "`" and word not in self._names:
            return lambda _: word
        column = self._column(word)
        return lambda row: comparable(row[column])

    def _word(self, wanted: str) -> str:
        token = self._tokens[-1]
        if not token or (token[0] in _SIGNS and not _is_quoted(token)):
            raise self._unexpected(wanted)
        return self._tokens.pop()

    def _accept(self, *words: str) -> bool:
        if is_next := self._tokens[-1].lower() in words:
            self._tokens.pop()
        return is_next

    def _unexpected(self, wanted: str) -> Invalid:
        found = f"has {quoted(self._tokens[-1])}" if self._tokens[-1] else "ends"
        return Invalid("where", f"{found} where it needs {wanted}. Write it like {_EXAMPLE}.")


def _negated(test: Test) -> Test:
    return lambda row: not test(row)


def _is_quoted(token: str) -> bool:
    return len(token) > 1 and token[0] in "\"'`"


def _unquoted(token: str) -> str:
    return token[1:-1] if _is_quoted(token) else token
