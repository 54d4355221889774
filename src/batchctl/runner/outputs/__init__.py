"""Publishes a task's output whole and durably, or fails the task and keeps the output.

staging       the scratch directory in which a task writes, and what is kept of it after a failure
writers       waits for processes that still write there when the task's last step has exited
publisher     the process that publishes a job's outputs
publication   the steps that publish one output, with `conflicts`, `fencing`, `moves` and `syncs`
"""
