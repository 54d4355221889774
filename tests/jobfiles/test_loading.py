"""A file as people save it reads like a clean one, and a hostile one is refused."""

import codecs
import json
import os
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from batchctl.compat import formats
from batchctl.jobfiles import writer
from batchctl.jobfiles.job import FileJob, GivenFlags
from batchctl.jobfiles.nodes import BadFile, Place
from batchctl.v1.spec_pb2 import JobSpec
from batchctl.wire_text import to_wire

CLEAN = "name: grüße 🙂\nrun: |\n  echo a\n  echo b\nretries: 2\n"
AS_JSON = {"name": "grüße 🙂", "run": "echo a\necho b\n", "retries": 2}
SAVED = {
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty documents": f"---\n# nothing\n---\n{CLEAN}---\n",
    "tabs on lines with no content": "\t\n" + CLEAN.replace("\nrun", "\n\t\n \t# why\nrun") + "\t",
    "number in hex": CLEAN.replace("2", "0x2"),
    "quoted number": CLEAN.replace("2", '"2"'),
    "anchors": f"x-base: &base {{retries: 2, name: other}}\n<<: *base\n{CLEAN.replace('retries: 2', '')}",
    "json with tabs": json.dumps(AS_JSON, indent="\t"),
    "json with comments": "# it's \"mine\n" + json.dumps(AS_JSON, indent=2).replace(",\n", ", # why\n"),
    "json in utf-16": json.dumps(AS_JSON).encode("utf-16"),
    "two merges": f"<<: {{retries: 2}}\n<<: [{{retries: 3}}, {{name: other}}]\n{CLEAN.replace('retries: 2', '')}",
    "json with crlf in a script": json.dumps(AS_JSON | {"run": "echo a\r\necho b\r\n"}),
    "json with tabs and a trailing comma": json.dumps(AS_JSON, indent="\t", ensure_ascii=False)[:-2] + ",\n}",
}
BOMB = "x-0: &a0 [a, a, a, a, a, a, a, a, a]\n" + "".join(
    f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
TOWER = "x-0: &a0 []\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 100))
BAD = {
    "duplicate": ("run: a\nname: b\nrun: c\n", "job, line 3: the key 'run' is on line 1 already"),
    "duplicate in json": ('{\n"run": "a",\n"run": "b"}', "job, line 3: the key 'run' is on line 2 already"),
    "two spellings": ("run: a\nmax_parallel: 1\nmaxParallel: 2\n", "job, line 3: maxParallel: is given twice"),
    "alias bomb": (BOMB, "job, line 7: aliases make the file grow past"),
    "alias in itself": ("run: &a [*a]\n", "job, line 1: has an alias (*) whose anchor"),
    "deep": ("run: " + "[" * 5000, "job, line 1: nests more than 32 deep"),
    "deep json": ("[" * 100_000 + "]" * 100_000, "job, line 1: nests more than 32 deep"),
    "deep by aliases": (TOWER, "job, line 32: nests more than 32 deep"),
    "large": ("#" * 2**20 + "\nrun: a\n", "job: is larger than 1MiB"),
    "object": ("run: !!python/object/apply:os.getcwd []\n", "job, line 1: has a YAML tag"),
    "latin-1": (b"run: a\nname: gr\xfc\xdfe\n", "job, line 2: is not UTF-8 text"),
    "joined with cat": ("run: a\n\ufeffname: b\n", "job, line 2: starts with a byte order mark"),
    "comment above json": ('// mine\n{\n"run": "a"}', "job, line 1: has a // or /* comment"),
    "comment after a comma": ('{\n"run": "a", // why\n"name": "b"}', "job, line 2: has a // or /* comment"),
    "comment in a list": ('{"command": [\n"a", // why\n"b"]}', "job, line 2: has a // or /* comment"),
    "comment after a number": ('{"run": "a",\n"env": {"N": 5 // why\n}}', "job, line 2: has a // or /* comment"),
    "key commented out": ('{"run": "a", "env": {\n//"A": "b"\n}}', "job, line 2: has a // or /* comment"),
    "wrong value in json": ('{\r"run": "a",\r\r"hold": "maybe"}', "job, line 4: hold: 'maybe' is neither"),
    "long number": ('{"run": "a", "retries": ' + "9" * 100_000 + "}", "job, line 1: retries: '999"),
    "many jobs": ("run: a\n---\n" * 1001, "job, line 2001: a pipeline has at most 1,000 jobs"),
    "shell script": ("#!/bin/bash\nset -e\necho a: b\n", "job, line 1: is a script, not a job file"),
    "control": ("run: a\nname: \x01\n", "job, line 2: holds the control character"),
    "half a character": ('{"run": "\\ud83d"}', "job, line 1: has a \\u escape"),
    "tab": ("run: a\nenv:\n\tA: b\n", "job, line 3: has a tab"),
    "tab in a script": ("run: |\n  a\n\t\n  b\n", "job, line 3: has a tab"),
    "negation taken for a tag": ("run: ! grep -q a b\n", "job, line 1: has a YAML tag"),
    "comment on one line": ('{"command": ["a", /* why */ "b"]}', "job, line 1: has a // or /* comment"),
    "no-break space": ("name:\xa0a\n\nrun: b\n", "job, line 1: has a no-break space"),
    "open quote": ('run: a\nname: "b\n', "job, line 3: is not valid YAML or JSON"),
    "bare placeholder": ('{"run": "a",\n"hold": ${HOLD}\n}', "job, line 2: ${HOLD} is a placeholder"),
    "angled placeholder": ("run: a\nretries: <HOW MANY>\n", "job, line 2: retries: <HOW MANY> is a placeholder"),
    "fence": ("```yaml\nrun: a\n```\n", "job, line 1: is a Markdown code fence"),
    "no value in braces": ("run: a\nenv: {A: a, B:}\n", "job, line 2: env.B: has no value"),
    "colon": ("name: a\nrun: echo a: b\n", "job, line 2: is not valid YAML or JSON"),
    "template": ("run: a\n%{ if x }\n", "job, line 2: is a template directive"),
    "jinja": ("run: a\nname: {{name}}\n", "job, line 2: has a mapping or a list where a key belongs"),
    "empty": ("# nothing\n", "job, line 1: holds no job"),
    "script": ("echo hello\n", "job, line 1: is not a job file"),
    "foreign": ("apiVersion: v1\nkind: Pod\n", "job, line 1: apiVersion: neither this key nor any other"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(dry_run, tmp_path, how):
    assert dry_run(SAVED[how]).job == AS_JSON | {"workdir": str(tmp_path)}


def test_variables_keep_their_spelling(dry_run):
    typed = {"A": "no", "B": "010", "C": "1.10", "D": "True", "E": "2030-01-31", "F": "1e3", "G": "12:30"}
    assert dry_run("run: a\nenv:\n" + "".join(f"  {key}: {typed[key]}\n" for key in typed)).job["env"] == typed


@pytest.mark.parametrize(
    "file",
    [
        "{run: a, env: {A: '${B}/x', B: 'a // b', C: 'a\tb', D: 7 // 2, E: //host/share}}",
        """{"run": "a", "env": {"A": 'say "hi', "B": '${B}', "C": http://a//b,}}""",
        'run: a\nenv: {"<<": a, NULL_: "null", A: "a\\r\\n", B: !!str ~}\n',
        '{"command": [python, -c, 7 // 2], "task_count": 1_000}',
        "run: ! 'a: b'\n",
        "run: |\n  \tcat\n  b\n",
        "run: \"printf 'a\\r\\n'\"\n",
        "%YAML 1.2\n%MINE x\n---\nrun:  &a a\nname: *a\n...\n",
    ],
)
def test_valid_yaml_gives_the_values_that_another_reader_finds(dry_run, tmp_path, file):
    assert dry_run(file).job == yaml.safe_load(file) | {"workdir": str(tmp_path)}


def test_a_key_that_looks_like_null_keeps_its_spelling(dry_run):
    assert dry_run("run: a\nenv: {NULL: a, Null: b}").job["env"] == {"NULL": "a", "Null": "b"}


def test_a_script_with_tabs_and_trailing_spaces_is_printed_as_a_block(dry_run):
    assert "run: |\n  a \n  \tb 🙂\n" in dry_run({"run": "a \n\tb 🙂\n"}).text


@pytest.mark.parametrize("how", BAD)
def test_a_file_that_cannot_be_loaded_is_refused_by_its_line(refusal, how):
    content, message = BAD[how]
    assert refusal(content).startswith(message)


@pytest.mark.parametrize("value", ['"hush', "*hush", "!hush", "[hush]", "hush: hush"])
def test_a_broken_line_is_not_echoed(refusal, value):
    assert "hush" not in refusal(f"run: a\nsecrets:\n  TOKEN: {value}\n")


PADDING = st.sampled_from([0, 70_000])  # A large job is printed by libyaml.


@given(st.text() | st.text(" \t\n\r#:-'\"|>a0\x85\u2028\ufeff\udc80", max_size=8), PADDING)
def test_any_text_survives_being_printed_and_read_again(text, padding):
    spec = JobSpec(name="a" * padding, command=[to_wire(text)], env={to_wire(f"k{text}"): to_wire(text)})
    [job] = formats.read(writer.write([FileJob(Place(), spec)]).encode(), "job", GivenFlags())
    assert job.spec == spec


@given(st.text("01.:-_ebhxyBn#' \t\n", max_size=6) | st.sampled_from(["~", "Null", "k" * 2000, "a \n\tb\n"]))
def test_another_reader_takes_printed_text_for_the_same_text(text):
    document = {"command": [text, text], "env": {text: text}}
    assert yaml.safe_load(writer.write([FileJob(Place(), JobSpec(**document))])) == document


KEYS = (
    "name run setup steps env envs secrets resources cpus memory accelerators any_of image_id file_mounts volumes "
    "source config after task_env job taskGroups taskSpec runnables script container allocationPolicy instances policy"
)
VALUES = st.recursive(
    st.sampled_from([None, "", "a", "4+", -1, 2, 1e99, True]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
)


@given(st.dictionaries(st.sampled_from(KEYS.split()), VALUES, max_size=2), st.sampled_from([None, *formats.Format]))
def test_a_value_of_any_shape_is_read_or_refused(document, form):
    try:
        formats.read(json.dumps(document).encode(), "job", GivenFlags(), form)
    except BadFile as error:
        assert error.place.line  # noqa: PT017


def test_files_from_elsewhere_pass_or_are_refused_by_line(submit_here):
    """Of the files below each directory in $BATCHCTL_TEST_JOB_FILES, if that is set."""
    directory = os.environ.get("BATCHCTL_TEST_JOB_FILES")
    for path in sorted(Path(directory).glob("*/*")) if directory else ():
        code, _, complaint = submit_here(path.read_bytes())
        assert code == 0 or "error: job, line " in complaint, path
