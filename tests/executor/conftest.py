import subprocess
import sys
import textwrap

import pytest

import batchctl


@pytest.fixture
def client(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with batchctl.Client(home=server.home, start_server=False) as client:
        yield client


@pytest.fixture(scope="module")
def pool(local_server):
    """Tests share it, so they must leave no call behind."""
    with batchctl.Executor(2, client=batchctl.Client(home=local_server.home, start_server=False)) as pool:
        yield pool


@pytest.fixture
def script(tmp_path):
    """Starts a Python script, with a pipe for its output."""
    processes = []

    def start(text, env):
        (path := tmp_path / "script.py").write_text(textwrap.dedent(text))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen([sys.executable, "-u", path], env=env, cwd=tmp_path, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()
