"""What comes with a submission, and would not be used as it was meant, is named."""

import subprocess

import pytest

SCRIPT = "#!/bin/bash\n#SBATCH --time=10 # minutes\n##SBATCH --old\n#SBATCH --gres=gpu:1\necho ran\n"
DRY_RUN = "batchctl submit --dry-run"


@pytest.fixture
def script(cli):
    (cli.directory / "job.sh").write_text(SCRIPT)
    (cli.directory / "job.sh").chmod(0o755)


@pytest.mark.parametrize("how", ["./job.sh", "-- bash -e job.sh", "-c 'cd . && bash job.sh'", '-c "$(< job.sh)"'])
def test_the_sbatch_lines_of_a_script_are_named(cli, script, how):
    assert "are ignored: --time=10 --gres=gpu:1. Give" in cli.shell(f"{DRY_RUN} {how}").stderr


def test_a_script_that_is_only_an_argument_is_not_warned_about(cli, script):
    assert cli.shell(f"{DRY_RUN} cat job.sh").stderr == ""


def test_a_script_that_writes_one_for_slurm_is_not_warned_about(cli):
    assert cli("submit", "--dry-run", "-c", f"cat > job.sh <<END\n{SCRIPT}END").stderr == ""


def test_a_script_given_as_a_job_file_has_its_sbatch_lines_honoured(cli, script):
    shown = cli.shell(f"{DRY_RUN} -f job.sh")
    assert ("timeout: 10m" in shown.stdout, "#SBATCH" in shown.stderr) == (True, False)


@pytest.mark.parametrize(
    ("how", "warning"),
    [
        ("""--each-file '*.sh' -c 'gzip < "$BATCH_INPUT" > "$BATCH_OUTPUT.gz"'""", "is not set. Add --output-dir"),
        ("""-c 'cat "${BATCH_INPUT}"'""", "is not set. Add --each-file"),
        ("--each-file '*.sh' -- cat '$BATCH_INPUT'", "'$BATCH_INPUT' is passed literally"),
        ("""--each-file '*.sh' --output-dir out -- sh -c 'cp "$BATCH_INPUT" "$BATCH_OUTPUT"'""", None),
        ("""-c 'date > "${BATCH_OUTPUT:-here}"'""", None),
    ],
)
def test_a_variable_that_would_have_no_value_is_named(cli, script, how, warning):
    said = cli.shell(f"{DRY_RUN} {how}").stderr
    assert warning in said if warning else "warning" not in said


def test_piped_data_is_named_and_stays_unread(server):
    result = server.cli.shell("printf 'a\\nb\\n' | { batchctl run -- true; echo left; cat; }")
    assert (result.stdout, "stdin is not passed to the job" in result.stderr) == ("left\na\nb\n", True)


@pytest.mark.parametrize("line", [f"{DRY_RUN} cat < list; true", f"cat list | timeout 60 {DRY_RUN} cat"])
def test_data_that_is_redirected_to_the_command_or_to_its_wrapper_is_named(cli, line):
    (cli.directory / "list").write_text("a\nb\n")
    assert "stdin is not passed to the job" in cli.shell(line).stderr


def test_a_pipe_whose_writer_has_printed_nothing_yet_is_named(cli):
    line = f"mkfifo done; cat done | {{ {DRY_RUN} true; : > done; }}"
    assert "stdin is not passed to the job" in cli.shell(line).stderr


@pytest.mark.parametrize(
    "line",
    [
        f"while read -r line; do {DRY_RUN} echo $line; done < list",
        f"cat list | while read -r line; do {DRY_RUN} echo $line; done",
        f"printf '%s\\n' '{DRY_RUN} true' 'echo next' | bash",
        f"{DRY_RUN} --each-line /dev/stdin true < list",
        f"true | {DRY_RUN} true",
        f"{DRY_RUN} true <&-",
    ],
)
def test_stdin_that_is_empty_or_has_a_reader_is_not_warned_about(cli, line):
    (cli.directory / "list").write_text("a\nb\n")
    assert "warning" not in cli.shell(line).stderr


def test_an_idle_pipe_is_not_waited_for(cli):
    process = cli.start("submit", "--dry-run", "true", stdin=subprocess.PIPE)
    assert (process.wait(), process.stderr.read()) == (0, "")


@pytest.mark.parametrize(
    "line",
    [
        "submit --artifact made/*.sh -c true",
        "submit --artifact made/* true",
        "submit --each-file */[bc]* -- true",
        "submit -f made/*.sh",
        "cancel --name [0-9]",
    ],
)
def test_a_glob_that_the_shell_has_expanded_is_refused(cli, line):
    made = "mkdir made other; touch 1 2 made/{a,a.sh,b.sh} other/c; chmod +x made/* other/*"
    assert "the shell has expanded the glob" in cli.shell(f"{made}; batchctl {line}", code=2).stderr
    assert not cli.home.exists()


@pytest.mark.parametrize("program", ["-- ./job.sh", "./job.sh"])
def test_a_program_may_follow_an_artifact_that_exists(cli, script, program):
    cli.shell(f"touch result.txt; {DRY_RUN} --artifact result.txt {program}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("cat /dev/zero", "line 1 of stdin holds a NUL"),
        ("yes | tr -d '\\n'", "line 1 of stdin is longer than 128KiB"),
        ("yes ''", "blank lines"),
        ("yes a-path-of-about-the-usual-length", "more than 10,000,000 tasks"),
    ],
)
def test_an_endless_list_is_refused_before_it_fills_the_memory(cli, source, message):
    assert message in cli.shell(f"{source} | prlimit --data=250000000 {DRY_RUN} --each-line - true", code=125).stderr
