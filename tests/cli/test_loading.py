"""A command's time goes on loading modules, so the common ones must do without those that are slow."""

import pytest

SLOW = (
    *("msgspec", "rich", "sqlalchemy", "yaml", "importlib.metadata", "google.protobuf.json_format"),
    *("batchctl.api", "batchctl.app", "batchctl.core", "batchctl.jobfiles"),
)
# Python's -X importtime does not report what `importlib` loads, and -v does.
REPORT_IMPORTS = {"PYTHONVERBOSE": "1"}


@pytest.mark.parametrize(
    "command", ["status {}", "ls --name loading", "submit true", "wait {}", "logs {}", "cancel {}"]
)
def test_a_common_command_loads_no_other_and_nothing_slow(server, b, command):
    job_id = server.wait(server.submit("true", name="loading")).job_id

    report = b(*command.format(job_id).split(), env=REPORT_IMPORTS).stderr

    loaded = [line.split("'")[1] for line in report.splitlines() if line.startswith("import '")]
    assert len([name for name in loaded if name.startswith("batchctl.cli.commands.")]) == 1
    assert [name for name in loaded if name in SLOW] == []
