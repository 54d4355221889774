"""A spot machine makes a job preemptible only if its file also asks to run again after a preemption."""

import pytest


@pytest.mark.parametrize(
    ("resources", "is_preemptible"),
    [
        ("use_spot: true", False),
        ("use_spot: true, job_recovery: FAILOVER", True),
        ("use_spot: false, job_recovery: FAILOVER", False),
    ],
)
def test_skypilot(dry_run, resources, is_preemptible):
    result = dry_run(f"resources: {{{resources}}}\nrun: echo\n")
    assert (result.job.get("preemptible", False), "use_spot" in result.warnings) == (is_preemptible, not is_preemptible)


@pytest.mark.parametrize(
    ("model", "retries", "is_preemptible"), [("SPOT", 1, True), ("SPOT", 0, False), ("STANDARD", 1, False)]
)
def test_cloud_batch(dry_run, model, retries, is_preemptible):
    task = {"runnables": [{"script": {"text": "echo"}}], "maxRetryCount": retries}
    machines = {"instances": [{"policy": {"provisioningModel": model}}]}
    result = dry_run({"taskGroups": [{"taskSpec": task}], "allocationPolicy": machines})
    assert result.job.get("preemptible", False) == is_preemptible
    assert ("provisioningModel" in result.warnings) != is_preemptible
