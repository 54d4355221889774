"""Job files that other people have published. They are not ours to keep, so BATCHCTL_SAMPLES names their directory.

Its `index.tsv` has a row for each, with the columns `path` and `shell_only`. Only what is marked so, or is named here,
is run.
"""

import csv
import os
import re
from pathlib import Path

import pytest

SAMPLES = Path(os.environ["BATCHCTL_SAMPLES"])
ROWS = list(csv.DictReader((SAMPLES / "index.tsv").read_text().splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE))
PATHS = {Path(row["path"]).stem: SAMPLES / row["path"] for row in ROWS}

# With what stands in the line that the refusal names.
REFUSED = {
    "barriers-background-mpi-template": "${_MAX_DURATION_SECONDS}",
    "gpu-lifecycle-template": "${_MAX_DURATION_SECONDS}",
    "lifecycle-notifications-template": "${_MAX_DURATION_SECONDS}",
    "container-empty-image": '"imageUri": ""',
    "container-trailing-comma": '"imageUri": ""',
    "terraform-template.yaml": "%{",
    "docker-null-bucket-name": "name:",
    "file-mounts-env-vars": "SECRETE_BUCKET_NAME:",
    "invalid-config-not-task": "jobs:",
    "invalid-jinja-placeholder": "{{",
    "job-group-parallel": "execution: parallel",
    "pipeline-train-eval-secrets": "WANDB_API_KEY:",
    "pool-null-env": "pool:",
    "service-unquoted-set-null-env": "HF_TOKEN:",
}
# The exit code of `wait`, what is printed, and what must not be.
RESULTS = {
    "echo-labels": (0, "setup\nrun\n", "error"),
    "setup-only": (0, "hello world\n", "error"),
    "resources-any-of": (0, "hi\n", "error"),
    "multi-node-hostname": (0, f"My hostname: {os.uname().nodename}", "error"),
    "multi-node-env-check": (0, "SKYPILOT_NODE_RANK is set to 1", "is not set"),
    "failing-setup": (100, "failed setup\n", "run\n"),
    "multi-node-failing-worker": (100, "My hostname", "error"),
    "pipeline-failing-setup": (100, "train ends", "setup for eval"),
    "pipeline-retry-no-header": (100, "Task 1 starting", "Task 2"),
}
SHELL_ONLY = [Path(row["path"]).stem for row in ROWS if row["shell_only"] == "yes"]


@pytest.mark.parametrize("name", PATHS)
def test_a_dry_run_passes_or_names_the_line_at_fault(dry_run, refusal, name):
    content = PATHS[name].read_bytes()
    if name in REFUSED:
        line = int(re.match(r"job, line (\d+): ", refusal(content))[1])
        assert REFUSED[name] in content.decode().splitlines()[line - 1]
    else:
        assert dry_run(content).jobs


@pytest.mark.parametrize("name", sorted(PATHS.keys() - REFUSED.keys()))
def test_the_lines_that_a_dry_run_asks_for_map_every_volume(submit_here, tmp_path, monkeypatch, name):
    content = PATHS[name].read_bytes()
    lines = set(re.findall(r"add the line: (.*)", submit_here(content)[2]))
    (home := tmp_path / "mapped").mkdir()
    (home / "config.toml").write_text("\n".join(["[volumes]", *lines]).replace("/path/to/directory", str(tmp_path)))
    monkeypatch.setenv("BATCHCTL_HOME", str(home))
    assert "config.toml" not in submit_here(content)[2]


@pytest.mark.parametrize("name", sorted({*SHELL_ONLY, *RESULTS}))
def test_one_that_needs_only_a_shell_runs_to_its_result(server, from_file, name):
    code, printed, absent = RESULTS.get(name, (0, "", "error"))
    ids = from_file("submit", PATHS[name].read_bytes()).stdout.split()
    server.cli("wait", *ids, code=code)
    output = "".join(server.cli("logs", "--all", job_id).stdout for job_id in ids)
    assert (printed in output, absent in output) == (True, False), output
