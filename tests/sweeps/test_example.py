"""examples/sweep works as its README says."""

import re
import shutil

from harness import manual, outside


def test_the_sweep_fails_in_part_and_its_retry_has_the_best_row(server, tmp_path):
    directory = shutil.copytree(outside.ROOT / "examples/sweep", tmp_path / "sweep")
    sweep, retry, best = (code for _, code in manual.blocks("examples/sweep/README.md", "sh"))
    failed = server.cli.shell(sweep, cwd=directory)
    assert re.search(r"corpus=large order=2 smoothing=0.01.*data/large.txt", failed.stdout, re.DOTALL)
    row = server.cli.shell(f"set -e\n{retry}{best}", cwd=directory).stdout.splitlines()[-1]
    assert row.split()[2:4] == ["SUCCEEDED", "large"]
