import subprocess
import sys

from harness.outside import ROOT


def test_a_row_is_measured_and_a_missing_peer_is_named():
    command = [sys.executable, "-m", "benchmarks", "jobs", "--rounds", "1", "--scale", "0.02", "--no-peers"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()

    _, _, measured, left_out = (line.strip("| ").split(" | ") for line in lines if line.startswith("|"))
    assert measured[0].startswith("40 jobs")
    assert measured[-1] in ("met", "missed")
    assert left_out[-1] == "not measured"
    assert lines[-1] == "- SkyPilot's job server was not measured: --no-peers leaves it out."
