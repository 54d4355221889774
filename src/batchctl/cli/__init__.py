"""The `batchctl` command. Results go to stdout, and everything else to stderr.

`main` is the way in, and `commands` has the table of commands. The other packages are what commands share:
`arguments` reads the command line, `submitting` makes a job of it, `watching` stays with a job, and `display` prints.

Scripts start this program once for each job, so a command loads only what it uses. tests/cli/test_loading.py names
what the common ones must do without.
"""
