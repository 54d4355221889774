"""Reads a batch script as a job file, for `batchctl submit -f`."""

import os
import re

from batchctl.compat.slurm import programs, script, translation
from batchctl.compat.slurm.values import SlurmError
from batchctl.jobfiles.job import FileJob
from batchctl.jobfiles.nodes import BadFile, Place

_SUFFIXES = (".sbatch", ".slurm")
# Where an error about a field of the spec points.
_OPTIONS_BY_FIELD = {
    "after": ("dependency",),
    "gang": ("nodes",),
    "require": ("constraint",),
    "resources.cpus": ("cpus-per-task", "ntasks", "ntasks-per-node"),
    "resources.gpus": ("gres", "gpus", "gpus-per-node", "gpus-per-task"),
    "resources.memory": ("mem", "mem-per-cpu", "mem-per-gpu"),
    "resources.named": ("licenses",),
    "task_indexes": ("array",),
    "workdir": ("chdir",),
}
_ONLY_FOR_SBATCH = {
    "mail-type": "Add --notify NAME.",
    "test-only": "Use --dry-run.",
    "wait": "Use `batchctl run`.",
    "wrap": "The script itself runs.",
}


def is_script(data: bytes, file: str) -> bool:
    has_directives = data.startswith(b"#!") and any(script.directives(data.decode(errors="replace")))
    return has_directives or file.endswith(_SUFFIXES)


def read(data: bytes, file: str) -> FileJob:
    job = FileJob(Place(file, 1))
    options: dict[str, str] = {}
    places: dict[str, Place] = {}
    place = job.place
    try:
        text = script.text_of(data)
        for directive in script.directives(text):
            place = Place(file, directive.line)
            found = script.options_in(directive)
            options |= found
            places |= {option: Place(file, directive.line, f"--{option}") for option in found}
        place = job.place
        job.spec = translation.spec_of(options, os.path.basename(file), os.getcwd(), list, job.warnings.append)
        translation.set_script(job.spec, options, text, [], os.path.abspath(file))
    except SlurmError as error:
        raise BadFile(places.get(error.field, place), error.problem.replace("\n", " ")) from None
    if "chdir" not in options:
        job.spec.workdir = ""  # The flags, and which server it goes to, decide that.
    job.origins = {field: places[one] for field, some in _OPTIONS_BY_FIELD.items() for one in some if one in places}
    for option in options.keys() & _ONLY_FOR_SBATCH:
        job.warnings.append(f"{places[option]}: only `sbatch` honours it. {_ONLY_FOR_SBATCH[option]}")
    if not translation.exported(options)[0]:
        job.warnings.append(f"{places['export']}: only `sbatch` leaves variables out. The job gets all of them.")
    if re.search(r"^[^#\n]*\b(srun|scontrol)\b", text, re.MULTILINE) and not programs.is_on_path("srun"):
        fix = "Run `batchctl slurm install DIR`, and put DIR first on PATH."
        job.warnings.append(f"{file} calls Slurm's commands, and batchctl's are not on PATH. {fix}")
    return job
