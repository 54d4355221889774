"""The engine that runs attempts on the server's own machine, through detached runners.

engine          sends attempts to runners, and passes their reports on. Start here
runner_handle   the process of one runner, and the socket to it
tracking        which runner has each attempt
runners         starts and stops runners, as `placement` needs them for its slots
reconciler      finds out what became of attempts after a restart, or after a runner's death
recovery        reads a dead runner's journal and kills its processes, and `leftovers` cleans up the rest
"""
