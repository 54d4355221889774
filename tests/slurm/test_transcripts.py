"""The commands answer as a real Slurm did. harness/slurm.py says how a transcript is recorded."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

from batchctl.compat.slurm import programs
from batchctl.errors import UserError
from harness.slurm import commands_in, play

TRANSCRIPTS = Path(__file__).parent / "transcripts"
REFUSALS = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", (TRANSCRIPTS / "refusals.txt").read_text(), re.MULTILINE)


@pytest.mark.parametrize("name", ["jobs", "arrays", "steps"])
def test_a_session_gets_the_answers_of_slurm(slurm, name):
    transcript = (TRANSCRIPTS / f"{name}.txt").read_text()
    assert play(commands_in(transcript), slurm.directory, slurm.env) == transcript


@pytest.mark.parametrize(("command", "answer"), REFUSALS, ids=[command for command, _ in REFUSALS])
def test_what_needs_no_server_gets_the_answer_of_slurm(command, answer, capsys, monkeypatch, tmp_path):
    """In this process, as starting each command would take longer than all the rest."""
    monkeypatch.setenv("BATCHCTL_HOME", str(tmp_path / "home"))
    name, *words = shlex.split(command)
    try:
        code = getattr(importlib.import_module(f"batchctl.compat.slurm.{name}"), name)(words)
    except UserError as error:
        code = programs.report(name, error)

    out, err = capsys.readouterr()
    assert out + re.sub(r"(?m)^(?=.)", "! ", err) + f"[exit {code}]\n" * bool(code) == answer
    assert not (tmp_path / "home").exists()
