"""Real clients of Slurm, unchanged, against one server. They all run at once, since each mostly waits."""

import shutil
import subprocess
from pathlib import Path

import pytest

from harness.outside import wheel
from harness.slurm import Slurm

COMMANDS = {
    "submitit": "python with_submitit.py",
    "hydra": "python with_hydra.py --multirun hydra/launcher=submitit_slurm +x=1,2",
    "dask": "python with_dask.py",
    "snakemake": """python -m snakemake --executor slurm --jobs 2 --slurm-init-seconds-before-status-checks 1
        --seconds-between-status-checks 1 --latency-wait 1
        --default-resources slurm_account=lab runtime=5 mem_mb=2000""",
    "parsl": "python with_parsl.py",
}


@pytest.fixture(scope="module")
def finish(local_server, tmp_path_factory):
    """Waits for a client to succeed, and returns its directory and its output."""
    programs, started = wheel("slurm-clients") / "bin", {}
    for name, command in COMMANDS.items():
        directory = shutil.copytree(
            Path(__file__).parent / "clients", tmp_path_factory.mktemp(name), dirs_exist_ok=True
        )
        env = Slurm(local_server, directory).env | {"HOME": str(directory), "USER": "ann"}
        env["PATH"] = f"{programs}:{env['PATH']}"
        with open(directory / "output", "w") as output:
            options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            started[name] = directory, subprocess.Popen(command.split(), cwd=directory, env=env, **options)

    def finish(name):
        directory, process = started[name]
        code, output = process.wait(), (directory / "output").read_text()
        assert code == 0, output
        return directory, output

    yield finish
    for _, process in started.values():
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    "line",
    [
        "function: [0, 1]",
        "array: [0, 1, 4]",
        "failure: ZeroDivisionError FAILED",
        "cancel: CANCELLED",
        "checkpoint: resumed after 1 restart",
    ],
)
def test_submitit(finish, line):
    assert line in finish("submitit")[1]


def test_hydra_runs_a_sweep_as_an_array(finish):
    directory, _ = finish("hydra")
    assert [(directory / f"result{x}").read_text() for x in (1, 2)] == ["element 0", "element 1"]


def test_dask_starts_a_worker_and_cancels_it(finish):
    assert "dask-worker CANCELLED" in finish("dask")[1]


def test_snakemake_runs_a_workflow(finish):
    directory, _ = finish("snakemake")
    assert (directory / "result").read_text() == "lab 2 threads in step 0\n"


def test_parsl_runs_an_app_in_a_block(finish):
    assert "app ran in step 0" in finish("parsl")[1]
