"""Slurm's commands, as clients of the native API that keep no state.

`programs` installs and starts them, and each has a module of its name. `translation` turns options into a job's spec,
and `jobs` turns native jobs into the entries that Slurm lists. What only Slurm knows of a job is in its `slurm.` labels.
"""
