"""The small detached process that starts and watches a node's tasks. Standard library only.

It outlives its server, and exits when it has no server and no tasks. It runs in one thread, except to sync marks.

A plain task passes through these, in this order:

    protocol              the `Start` message that the server sends, and the reports that go back
    runner                the main loop, which makes an `Attempt` when the task's slot is free
    attempt               runs the steps, waits until their processes are gone, and builds the result
    steps                 gives one step its variables and limits
    processes.spawn       starts its process

The code uses these words:

    leader      the process that the runner starts for a step, which leads a session
    marker      an environment variable that names the attempt, by which an orphan is traced to it
    stamp       a number in a resource limit, which does the same for a process that has lost its variables
    mark        a synced record that a prefetched attempt may begin
    sandbox     an attempt's containers and volumes
    monitor     a fork of the runner that runs one container and passes signals on to it
    cleaner     a fork of the runner that removes containers and volumes
"""
