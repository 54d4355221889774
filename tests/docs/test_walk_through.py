"""The architecture page quotes the code on a job's path as it is."""

import ast
import re

from harness.outside import ROOT

PAGE = ROOT / "docs/concepts/architecture.md"


def source_of(dotted_name, path):
    text = (PAGE.parent / path).read_text()
    node = ast.parse(text)
    for name in dotted_name.split("."):
        (node,) = (child for child in node.body if getattr(child, "name", None) == name)
    return ast.get_source_segment(text, node)


def test_each_step_quotes_a_line_of_its_function():
    steps = re.findall(r"(?m)^\| \d+ \| \[`([\w.]+)`\]\(([^)]+)\) \|.*\| `(.+)` \|$", PAGE.read_text())

    assert len(steps) > 10
    assert [(name, line) for name, path, line in steps if line not in source_of(name, path)] == []


def test_the_commit_loop_makes_the_quoted_calls_in_that_order():
    path, block = re.search(r"(?s)\[`CommitLoop\._run`\]\(([^)]+)\).*?```text\n(.+?)\n```", PAGE.read_text()).groups()
    quoted = block.splitlines()
    lines = [line.strip() for line in source_of("CommitLoop._run", path).splitlines()]

    assert [line for line in lines if line in quoted] == quoted
