"""The small detached process that starts and watches a node's tasks. Standard library only.

It outlives its server, and exits when it has no server and no tasks. One thread does all but sync the journal's marks.

Read `protocol`, `runner` and `attempt` first. The code uses these words:

    leader      the process that the runner starts for a step, which leads a session
    marker      an environment variable that names the attempt, by which an orphan is traced to it
    stamp       a number in a resource limit, which does the same for a process that has lost its variables
    backlog     the attempts that were sent and have not begun
    mark        a synced record that a prefetched attempt may begin
    sandbox     an attempt's containers and volumes
    monitor     a fork of the runner that runs one container and passes signals on to it
    cleaner     a fork of the runner that removes containers and volumes
"""
