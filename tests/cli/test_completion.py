"""Completion, as bash asks for it."""


def completions(cli, line, setup='eval "$(SHELL=bash batchctl --show-completion)"'):
    script = f"""
        {setup}
        COMP_WORDS=({line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _batchctl_completion batchctl; echo "${{COMPREPLY[@]}}"
    """
    return cli.shell(script).stdout.split()


def test_bash_completes_commands_options_and_ids(server, b):
    job_id = server.submit("true")

    assert sorted(completions(b, "batchctl res")) == ["resource", "restore", "results"]
    assert completions(b, "batchctl run --each") == ["--each-line", "--each-file", "--each-row"]
    assert str(job_id) in completions(b, "batchctl logs ''")


def test_completion_starts_no_server(cli):
    assert completions(cli, "batchctl cancel ''") == []
    assert not cli.home.exists()


def test_the_name_of_a_file_is_left_to_the_shell(cli):
    line = {"_BATCHCTL_COMPLETE": "bash_complete", "COMP_WORDS": "batchctl submit -f jo", "COMP_CWORD": "3"}
    assert cli(env=line).stdout == "file,jo\n"


def test_installing_twice_adds_one_line_that_works(cli):
    bashrc = cli.directory / ".bashrc"
    bashrc.write_text("mine=1")
    for _ in range(2):
        cli("--install-completion", env={"SHELL": "/bin/bash"})

    assert bashrc.read_text() == "mine=1\nsource ~/.bash_completions/batchctl.sh\n"
    assert completions(cli, "batchctl pool re", setup="source ~/.bashrc") == ["resize"]


def test_an_unknown_shell_gets_the_list_of_known_ones(cli):
    assert "bash, zsh, fish" in cli("--show-completion", env={"SHELL": "/bin/csh"}, code=125).stderr
