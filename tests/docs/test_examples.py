"""What the manual shows works as typed. A block that cannot run here is marked `text`.

A command that is meant to fail ends in a comment such as `# exits 100`.
"""

import re
import shlex
import shutil
import socket
from pathlib import Path

import pytest

from harness import manual, outside
from harness.cli import Cli
from harness.outside import ROOT

# Every page must run without an error. These must also print this, in this order.
PRINTS = {
    "README.md": ["hello\n", '"logLine": "hello\\n"'],
    "docs/tutorial.md": ["hello\n", "2 of 3 tasks succeeded", "task 2 failed", "Expecting value", '"jam"', "http://"],
    "docs/guides/access.md": ["hello\n", "ann", "hello\n", "JOB_STATUS_SUCCEEDED"],
    "docs/guides/artifacts.md": ["results/0/square-0.txt", "results/2/square-2.txt", "4\n", "report.txt 3 b'ok\\n'"],
    "docs/guides/backups.md": ["restored"],
    "docs/guides/cloud-batch.md": ["SUCCEEDED {'SUCCEEDED': 3}", '"taskGroups"', '"STATUS_CHANGED"', '"delete"'],
    "docs/guides/failures.md": ["exited with code 1", "missing.txt", "THREE\n", "attempt 0\n", "attempt 1\n"],
    "docs/guides/exec.md": ["small\n", "sent from here\n", "2 b\n", "0 b'2\\n'"],
    "docs/guides/gangs.md": ["rank 1 of 2"],
    "docs/guides/grpc.md": ['"total": 2', "JOB_STATE_SUCCEEDED", '"path": "two.txt"', "one\n", '"logLine": "hello\\n"'],
    "docs/guides/job-files.md": ["retries: 2\n", "hello, world\n", "hello, Ada\n"],
    "docs/guides/many-inputs.md": ["b.txt.gz\n", "packing c.txt\n", "hello, Ada\n", "hello, Alan\n"],
    "docs/guides/pipelines.md": ["ready\n", "0\n1\n4\n9\n"],
    "docs/guides/pools.md": ["TWO"],
    "docs/guides/python.md": ["hello, Ada\nhello, Alan\nhello\n"],
    "docs/guides/resources.md": ["1 of licences", "cancelled 2 jobs"],
    "docs/guides/scripts.md": ["done\n", '"team": "sales"'],
    "docs/guides/sweeps.md": ["1e-3  3     30", "row1,model=small,width=064,seed=1", "1,SUCCEEDED,2,4\n", "'loss': 7"],
    "docs/reference/pools.md": ['"task_index"'],
    "examples/squares.py": [
        "3 of 4 succeeded\n1 squared is 1\n2 squared is 4\n4 squared is 16\n3 exited with code 1: I do not like 3\n"
    ],
}
TOO_LARGE_TO_INSTALL = re.compile(r"^(from|import) (airflow|torch)\b", re.MULTILINE)
CHANGES_THE_SERVER = re.compile(r"BATCHCTL_HOME|batchctl (serve|stop|drain|resource|token)")
# An example with a README of its own needs torch or a model, and is run on demand.
RUNNABLE = [page for page in manual.PAGES if manual.blocks(page, "sh", "python") and not page.startswith("examples/")]
SCRIPTS = [str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("examples/*.py"))]


def script_of(page):
    """Its blocks in order, as a reader would type them into one shell."""
    parts = []
    for language, code in manual.blocks(page, "sh", "python"):
        if language == "sh":
            # We are in that environment already, and in that run of the tests.
            lines = code.replace("scripts/dev.sh pytest\n", "").replace("scripts/dev.sh ", "")
            parts.append(re.sub(r"# exits (\d+)", r"&& false || test $? = \1", lines))
        elif TOO_LARGE_TO_INSTALL.search(code):
            compile(code, page, "exec")
        else:
            parts.append(f"python -c {shlex.quote(code)}")
    return with_free_ports("\n".join(parts))


def with_free_ports(script):
    for port in set(re.findall(r"--listen 127\.0\.0\.1(:[1-9]\d+)", script)):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            script = script.replace(port, f":{probe.getsockname()[1]}")
    return script


@pytest.fixture
def typed(request, cli):
    """Runs a script in an empty directory, and returns all that it printed."""

    def run(script, *programs, code=0, on_empty_home=False):
        home = cli.home if on_empty_home else request.getfixturevalue("server").home
        needed = [*programs, *(name for name in ("grpcurl", "openssl") if name in script)]
        path = ":".join([cli.env["PATH"], *(str(Path(outside.program(name)).parent) for name in needed)])
        # To a file, as a server in the background would keep a pipe open.
        line = f"bash -eo pipefail -c {shlex.quote(script)} &>printed; echo $?"
        status = int(cli.shell(line, env={"PATH": path, "BATCHCTL_HOME": str(home)}).stdout)
        printed = (cli.directory / "printed").read_text()
        assert status == code, printed
        assert "Traceback" not in printed
        return printed

    yield run
    for database in cli.directory.glob("*/batchctl.db"):
        Cli(cli.directory, home=database.parent).clean_up()


@pytest.mark.parametrize("name", sorted({*RUNNABLE, *SCRIPTS, *PRINTS}))
def test_it_works_as_typed(typed, name):
    script = f"python {shlex.quote(str(ROOT / name))}" if name in SCRIPTS else script_of(name)
    is_a_first_try = name in ("README.md", *SCRIPTS)
    printed = typed(script, on_empty_home=is_a_first_try or bool(CHANGES_THE_SERVER.search(script)))
    assert re.search(".*".join(map(re.escape, PRINTS.get(name, []))), printed, re.DOTALL), printed


def test_the_client_for_node_is_generated_and_follows_a_job(typed, cli):
    example, copy = ROOT / "examples/node", cli.directory / "examples/node"
    if not (example / "node_modules").is_dir():
        pytest.skip("needs the packages of examples/node: run scripts/install_peers.sh")
    shutil.copytree(example, copy, ignore=shutil.ignore_patterns("gen", "node_modules"))
    shutil.copytree(ROOT / "proto", cli.directory / "proto")
    (copy / "node_modules").symlink_to(example / "node_modules")
    [steps] = (code for _, code in manual.blocks("docs/guides/grpc.md", "text") if "npm ci\n" in code)
    failing = 'node client.js "$(batchctl address)" "exit 7"'

    printed = typed(steps.replace("npm ci\n", "") + failing, "buf", "node", "npm", code=7)

    assert re.search(r"hello from job (\d+)\njob \1 SUCCEEDED\njob \d+ FAILED\n$", printed), printed
