"""The `batchctl` command. Results go to stdout, and everything else to stderr.

`main` is the entry point, and `commands` has the table of commands. They share the rest: `arguments` parses the
command line, `submitting` turns flags and job files into the SDK's options and sends them, `following` and `progress`
watch jobs, and `display` prints.

Scripts start this program once for each job, so a command loads only what it uses. tests/cli/test_loading.py lists
the slow modules that common commands must not load.
"""
