"""Slurm's commands, as clients of the native API that keep no state.

`programs` installs and starts them, and each has a module of its name. `translation` turns options into a job's spec,
and `entries` shows native jobs as Slurm lists them. What only Slurm knows of a job is in its `slurm.` labels.
"""
