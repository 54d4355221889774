"""The check of the public surface tells a break from an addition."""

import shutil

import pytest
from click import Argument, Command, Group, Option

from harness import outside
from surface import commands, facts, protos, sdk


def verdict(old, new):
    changes = facts.compare(facts.from_text(facts.to_text(old)), new)
    return "break" if changes.breaks else "addition" if changes.additions else "same"


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ("(job: int, task: int = 0, *, follow: bool = False) -> bytes", "same"),
        ("(job: int, task: int = 0, *, tail: int = 0, follow: bool = False) -> bytes", "addition"),
        ("(job: int | str, task: int = 0, *, follow: bool = False) -> bytes", "addition"),
        ("(job: int = 1, task: int = 0, *, follow: bool = False) -> bytes", "addition"),
        ("(job: int, task: int = 0, follow: bool = False) -> bytes", "addition"),
        ("(job: int, task: int = 0) -> bytes", "break"),
        ("(job_id: int, task: int = 0, *, follow: bool = False) -> bytes", "break"),
        ("(job: int, tail: int = 0, task: int = 0, *, follow: bool = False) -> bytes", "break"),
        ("(job: int, *, task: int = 0, follow: bool = False) -> bytes", "break"),
        ("(job: int, task: int, *, follow: bool = False) -> bytes", "break"),
        ("(job: int, task: int = 0, *, follow: bool = False, tail: int) -> bytes", "break"),
        ("(job: int, task: int = 0, *, follow: bool = True) -> bytes", "break"),
        ("(job: str, task: int = 0, *, follow: bool = False) -> bytes", "break"),
        ("(job: int, task: int = 0, *, follow: bool = False) -> bytes | None", "break"),
    ],
)
def test_a_change_of_a_signature(signature, expected):
    def surface(signature):
        exec(f"def logs{signature}: ...", defined := {})
        return sdk.of_function("logs", defined["logs"])

    old = surface("(job: int, task: int = 0, *, follow: bool = False) -> bytes")
    assert verdict(old, surface(signature)) == expected


JOB, FOLLOW = Argument(["job"]), Option(["--follow", "-f"], is_flag=True)


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ({"logs": [Argument(["job_id"]), FOLLOW]}, "same"),
        ({"logs": [JOB, FOLLOW, Option(["--tail"])]}, "addition"),
        ({"logs": [Argument(["job"], required=False), FOLLOW]}, "addition"),
        ({"logs": [JOB, FOLLOW], "tail": [JOB]}, "addition"),
        ({"log": [JOB, FOLLOW]}, "break"),
        ({"logs": [JOB, FOLLOW, Option(["--tail"], required=True)]}, "break"),
        ({"logs": [JOB, Argument(["task"]), FOLLOW]}, "break"),
        ({"logs": [JOB, Option(["--follow"], is_flag=True)]}, "break"),
        ({"logs": [JOB, Option(["--follow", "-f"])]}, "break"),
    ],
)
def test_a_change_of_a_command(new, expected):
    def surface(table):
        return commands.of_program("tool", Group(commands=[Command(word, params=table[word]) for word in table]))

    assert verdict(surface({"logs": [JOB, FOLLOW]}), surface(new)) == expected


@pytest.mark.parametrize(
    ("new", "expected"),
    [({"FAILED": 100}, "same"), ({"FAILED": 100, "LOST": 104}, "addition"), ({"FAILED": 1}, "break"), ({}, "break")],
)
def test_a_change_of_an_exit_code(new, expected):
    assert verdict(commands.of_exit_codes({"FAILED": 100}), commands.of_exit_codes(new)) == expected


def test_a_change_of_a_proto(tmp_path):
    buf, recorded = outside.program("buf"), tmp_path / "recorded.binpb"
    shutil.copy(outside.ROOT / "buf.yaml", tmp_path)
    (tmp_path / "proto").mkdir()

    def declare(fields):
        (tmp_path / "proto/job.proto").write_text(f'syntax = "proto3";\nmessage Job {{\n{fields}\n}}\n')

    def changes(fields):
        declare(fields)
        return protos.compare(buf, tmp_path, recorded)

    declare("int32 size = 1;")
    recorded.write_bytes(protos.read(buf, tmp_path))

    assert changes("// A comment.\nint32 size = 1;") == facts.Changes()
    assert changes("int32 size = 1; string name = 2;") == facts.Changes(additions=["proto/job.proto has changed"])
    assert 'changed name from "size" to "count"' in changes("int32 count = 1;").breaks[-1]
