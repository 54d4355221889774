import json
import os
from dataclasses import dataclass

import pytest
import yaml
from click.testing import CliRunner

from batchctl.cli.main import app

collect_ignore = [] if os.environ.get("BATCHCTL_SAMPLES") else ["test_samples.py"]


@dataclass
class DryRun:
    text: str
    warnings: str

    @property
    def jobs(self):
        return list(yaml.safe_load_all(self.text))

    @property
    def job(self):
        [job] = self.jobs
        return job


def _bytes(content):
    if isinstance(content, dict):
        content = json.dumps(content, indent=2)
    return content if isinstance(content, bytes) else content.encode()


@pytest.fixture
def submit_here(tmp_path, monkeypatch):
    """`submit --dry-run -f job`, in this process, since an interpreter for each file would be slow."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHCTL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PATH", str(tmp_path))  # It finds no container runtime.
    monkeypatch.delenv("BATCHCTL_SERVER", raising=False)

    def submit(content, *flags):
        (tmp_path / "job").write_bytes(_bytes(content))
        result = CliRunner().invoke(app, ["submit", "--dry-run", "-f", "job", *flags], catch_exceptions=False)
        return result.exit_code, result.stdout, result.output.replace(result.stdout, "", 1)

    yield submit
    assert not (tmp_path / "home").exists()


@pytest.fixture
def dry_run(submit_here):
    """Of a valid file. What it prints must read back as the same."""

    def run(content, *flags):
        code, text, warnings = submit_here(content, *flags)
        assert code == 0, warnings
        assert submit_here(text)[:2] == (0, text)
        return DryRun(text, warnings)

    return run


@pytest.fixture
def refusal(submit_here):
    def run(content, *flags):
        code, text, complaint = submit_here(content, *flags)
        assert (code, text) == (125, "")
        return complaint.splitlines()[-1].removeprefix("error: ")

    return run


@pytest.fixture
def from_file(server, tmp_path):
    """Runs a command with `-f job` on the shared server, in a directory that is also its HOME."""

    def run(command, content, *flags, code=0, env=None):
        (tmp_path / "job").write_bytes(_bytes(content))
        env = {"HOME": str(tmp_path), **(env or {})}
        return server.cli(command, "-f", "job", *flags, code=code, cwd=tmp_path, env=env)

    return run
