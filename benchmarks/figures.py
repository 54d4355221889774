"""A result, as a line of a Markdown table."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

HEADER = "| Work | batchctl | Baseline | Ratio | Target | Result |\n|---|---|---|---|---|---|"
_TESTS = {"at least": operator.ge, "at most": operator.le, "above": operator.gt}


@dataclass(frozen=True)
class Target:
    relation: str
    bound: float

    def verdict(self, values: Sequence[float]) -> str:
        """The median decides."""
        holds = _TESTS[self.relation]
        word = "met" if holds(median(values), self.bound) else "missed"
        return word if len({holds(value, self.bound) for value in values}) == 1 else f"{word}, not in every round"


@dataclass(frozen=True)
class Figure:
    """`ours` and `theirs` have a value for each round. With no baseline, the target is for `ours` itself."""

    work: str
    unit: str = ""
    ours: Sequence[float] = ()
    baseline: str = ""
    theirs: Sequence[float] = ()
    target: Target | None = None
    allowance: float = 0  # taken off ours before the ratio

    def line(self) -> str:
        ours = baseline = ratio = target = verdict = ""
        if self.baseline:
            judged = [(our - self.allowance) / their for our, their in zip(self.ours, self.theirs, strict=False)]
            ours = f"{number(median(self.ours))} {self.unit}"
            baseline = f"{self.baseline}: {number(median(self.theirs))}" if judged else self.baseline
            ratio = _spread(judged) if judged else ""
        elif judged := self.ours:
            ours = f"{_spread(judged)} {self.unit}"
        if self.target:
            target = f"{self.target.relation} {self.target.bound:g}"
        if not judged:
            verdict = "not measured"
        elif self.target:
            verdict = self.target.verdict(judged)
        return f"| {' | '.join([self.work, ours, baseline, ratio, target, verdict])} |"


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _spread(values: Sequence[float]) -> str:
    middle = number(median(values))
    return f"{middle} ({number(min(values))} to {number(max(values))})" if len(values) > 1 else middle
