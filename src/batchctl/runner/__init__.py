"""The small detached process that starts and watches a node's tasks. Standard library only.

It has one thread and outlives its server. It leaves when it has no server and no tasks.
"""
