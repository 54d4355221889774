"""The manual says what the code does."""

import re
import socket
from pathlib import Path

import pytest

from batchctl.core.states import JOB_MOVES, TASK_MOVES
from harness import outside

PAGES = [outside.ROOT / "README.md", *outside.ROOT.glob("docs/*.md")]


def shell_blocks(page):
    return re.findall(r"```sh\n(.*?)```", (outside.ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("moves", [JOB_MOVES, TASK_MOVES], ids=["jobs", "attempts"])
def test_the_tables_of_states_are_those_of_the_code(moves):
    rows = [f"| {old.name} | {', '.join(new.name for new in moves[old])} |\n" for old in moves if moves[old]]
    assert f"|---|---|\n{''.join(rows)}\n" in (outside.ROOT / "docs/concepts.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(("page", "output"), [("README.md", '"logLine": "hello\\n"'), ("docs/api.md", '"total": 2')])
def test_the_grpcurl_examples_work_as_typed(cli, page, output):
    directory = Path(outside.program("grpcurl")).parent
    [block] = [block for block in shell_blocks(page) if "grpcurl" in block]
    script = f"set -eo pipefail\n{block.replace('scripts/dev.sh ', '')}"
    assert output in cli.shell(script, env={"PATH": f"{cli.env['PATH']}:{directory}"}).stdout


def test_the_examples_of_tokens_tls_and_backups_work_as_typed(cli):
    path = {
        "PATH": f"{cli.env['PATH']}:{Path(outside.program('grpcurl')).parent}:{Path(outside.program('openssl')).parent}"
    }
    (tokens, tls), [backups] = shell_blocks("docs/access.md"), shell_blocks("docs/operating.md")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        tls = tls.replace("50443", str(probe.getsockname()[1])).replace(" &\n", " &>/dev/null &\n")

    assert "hello" in cli.shell(f"set -e\n{tokens}").stdout
    assert "restored" in cli.shell(f"set -e\n{backups}").stderr
    assert "JOB_STATUS_SUCCEEDED" in cli.shell(f"set -e\n{tls}", env=path).stdout


@pytest.mark.parametrize(("page", "output"), [("docs/pools.md", "TWO"), ("docs/clusters.md", "rank 1 of 2")])
def test_the_examples_of_pools_gangs_and_drains_work_as_typed(cli, page, output):
    assert output in cli.shell("\n".join(["set -e", *shell_blocks(page)])).stdout
