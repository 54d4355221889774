"""The manual says what the code does, and leaves nothing out."""

import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from batchctl.cli.main import app
from batchctl.core.model.transitions import JOB_MOVES, TASK_MOVES
from batchctl.spec.options import JobOptions
from harness import manual, outside
from harness.outside import ROOT


def test_the_references_are_up_to_date():
    outside.program("buf")
    result = subprocess.run(
        [sys.executable, ROOT / "scripts/gen_references.py", "--check"], capture_output=True, check=False
    )
    assert result.returncode == 0, result.stderr.decode()


def test_every_rpc_has_a_grpcurl_line_that_is_run():
    declared = set()
    for proto in (path.read_text() for path in ROOT.glob("proto/**/*.proto")):
        package = re.search(r"^package (\S+);", proto, re.MULTILINE)[1]
        for service, body in re.findall(r"^service (\w+) \{(.*?)^\}", proto, re.MULTILINE | re.DOTALL):
            declared |= {f"{package}.{service}/{name}" for name in re.findall(r"^ *rpc (\w+)", body, re.MULTILINE)}
    script = "".join(code for _, code in manual.blocks("docs/guides/grpc.md", "sh"))

    assert {"batchctl.v1.JobService/CreateJob", "jobs.v1.JobsService/TailLogs"} <= declared
    assert set(re.findall(r'^grpcurl .* "\$server" (\S+/\w+)', script, re.MULTILINE)) == declared


@pytest.mark.parametrize("moves", [JOB_MOVES, TASK_MOVES], ids=["jobs", "attempts"])
def test_the_tables_of_states_are_those_of_the_code(moves):
    rows = [f"| {old.name} | {', '.join(new.name for new in moves[old])} |\n" for old in moves if moves[old]]
    assert f"|---|---|\n{''.join(rows)}\n" in manual.prose("docs/concepts/jobs.md")


def help_of(*words):
    return CliRunner().invoke(app, [*words, "--help"], terminal_width=80).output


def test_the_help_names_every_command_on_one_screen():
    printed = help_of()
    assert set(app.commands) <= set(re.findall(r"\w+", printed))
    assert len(printed.splitlines()) <= 30


def test_only_a_long_help_has_sections_and_the_common_options_come_first():
    common, _, rest = help_of("submit").partition("\nMany tasks:\n")
    assert {"--cpus", "--each-file", "--retries"} <= set(common.split())
    assert len(re.findall(r"(?m)^  -", common)) <= 20
    assert re.search(r"\nRetries:\n(  .*\n)*  --retry-on ", rest)
    assert re.findall(r"(?m)^(\w.*):$", help_of("retry")) == ["Arguments", "Options"]


def test_the_page_of_the_sdk_names_every_option():
    assert [
        name for name in JobOptions.__annotations__ if f"`{name}`" not in manual.prose("docs/reference/sdk.md")
    ] == []


def test_the_index_leads_to_every_page():
    index = manual.prose("docs/index.md")
    pages = {page.removeprefix("docs/") for page in manual.PAGES if page.startswith("docs/")} - {"index.md"}
    assert sorted(page for page in pages if f"]({page})" not in index) == []


def test_the_links_of_the_readme_lead_somewhere():
    """MkDocs checks those of all other pages."""
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", manual.prose("README.md"))
    assert links
    assert [link for link in links if not (ROOT / link.partition("#")[0]).exists()] == []


def test_commands_that_are_only_quoted_exist_with_their_options():
    top, unknown = app, []
    for page in manual.PAGES:
        quoted = re.findall(r"`([^`\n]+)`", manual.prose(page))
        shown = [line for _, code in manual.blocks(page, "text") for line in code.replace("\\\n", "").splitlines()]
        for line in (line for line in quoted + shown if re.match(r"batchctl [a-z]", line)):
            command, words = top, re.split(r" (?:--|-c|\||#) ", line)[0].split()[1:]
            while command and hasattr(command, "commands") and words:
                command = command.commands.get(words.pop(0))
            flags = {flag for parameter in command.params for flag in parameter.opts} if command else set()
            if not command or any(re.fullmatch(r"--?[a-z-]+", word) and word not in flags for word in words):
                unknown.append((page, line))
    assert unknown == []


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/concepts/architecture.md"])
def test_the_pages_for_contributors_name_code_that_is_there(page):
    prose = manual.prose(page)
    names = [
        (name, (ROOT / page).parent / path)
        for dotted, path in re.findall(r"\[`([\w.]+)(?<!\.py)`\]\(([^)]+\.py)\)", prose)
        for name in dotted.split(".")
    ]
    paths = re.findall(r"`(\w+/[\w/.]*)`", prose)

    assert names
    assert [name for name, file in names if not re.search(rf"(?m)(def |class |^){name}\b", file.read_text())] == []
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "src/batchctl" / path).exists())] == []
