"""Checks a job's steps, with their containers, volumes and named secrets."""

import re
from collections.abc import Mapping, Sequence

from batchctl.errors import Invalid, quoted
from batchctl.spec import checks, docker_options, limits
from batchctl.spec.spec import Container, Step, Volume

_WORD = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REGISTRY = r"(?:localhost|[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+|[A-Za-z0-9-]+(?=:)|\[[0-9a-fA-F:]+\])(?::\d+)?"
_IN_A_REGISTRY = re.compile(
    rf"(?:docker://)?(?:{_REGISTRY}/)?{_WORD}(?:/{_WORD})*(?::\w[\w.-]{{0,127}})?(?:@[a-z0-9]+:[0-9a-f]{{32,}})?",
    re.ASCII,
)
_FILE_OR_OTHER_STORE = re.compile(
    r"(?:docker-archive:|oci-archive:|oras://|library://|/|\./|\.\./|~/).+|[^-].*\.sif", re.DOTALL
)


def check_step(prefix: str, step: Step) -> None:
    """`prefix` is where the request holds the step: `steps[2].`, or nothing."""
    for index, argument in enumerate(step.command):
        checks.check_text(f"{prefix}command[{index}]", argument, limits.ARGUMENT_BYTES)
    for index, argument in enumerate(step.arguments):
        checks.check_text(f"{prefix}arguments[{index}]", argument, limits.ARGUMENT_BYTES)
    if step.arguments and not (step.script or step.script_path):
        raise Invalid(f"{prefix}arguments", "only a script has them. Put them at the end of the command.")
    if step.command and not step.command[0] and not step.container:
        raise Invalid(f"{prefix}command[0]", "the program's name is empty.")
    checks.check_script(f"{prefix}run", step.script)
    checks.check_text(f"{prefix}script_path", step.script_path, limits.PATH_BYTES)
    checks.check_text(f"{prefix}interpreter", step.interpreter, limits.PATH_BYTES)
    if step.command and step.interpreter:
        raise Invalid(f"{prefix}interpreter", "only a script has one. Put it at the start of the command.")
    checks.check_env(f"{prefix}env", step.env)
    check_secret_refs(f"{prefix}secret_refs", step.secret_refs, step.env)


def check_order(steps: Sequence[Step]) -> None:
    for index in range(1, len(steps)):
        if steps[index].setup and not steps[index - 1].setup:
            raise Invalid(f"steps[{index}].setup", "setup steps come first. Move it up.")
    if all(step.background for step in steps):
        raise Invalid("steps", "all are in the background, so they would be ended at once. Leave one out of it.")


def check_secret_refs(field: str, references: Mapping[str, str], *with_values: Mapping[str, str]) -> None:
    checks.check_count(field, references, limits.SECRET_REFS)
    checks.check_env(field, references)
    for variable, name in references.items():
        if not name:
            raise Invalid(field, f"{quoted(variable)} names no secret. Give the name under which the server holds it.")
        if any(variable in env for env in with_values):
            raise Invalid(field, f"{quoted(variable)} is given a value too. Remove one of them.")


def check_image(field: str, image: str) -> None:
    checks.check_text(field, image, limits.PATH_BYTES)
    if not image:
        raise Invalid(field, "has no image. Name one.")
    if not (_FILE_OR_OTHER_STORE.fullmatch(image) or _IN_A_REGISTRY.fullmatch(image)):
        forms = "NAME:TAG or HOST/NAME:TAG, with the name in lower case, or as the path of a .sif file"
        raise Invalid(field, f"{quoted(image)} is not an image. Write it as {forms}.")


def check_container(field: str, container: Container, *, runs_a_script: bool, in_background: bool) -> None:
    check_image(field, container.image)
    for name in ("entrypoint", "workdir", "username", "username_ref", "password_ref"):
        checks.check_text(f"{field}.{name}", getattr(container, name), limits.PATH_BYTES)
    checks.check_text(f"{field}.password", container.password, limits.METADATA_BYTES)
    for name in ("username", "password"):
        if getattr(container, name) and getattr(container, f"{name}_ref"):
            raise Invalid(field, f"has both {name} and {name}_ref. Give only one.")
    for name, most in (("volumes", limits.VOLUMES), ("options", limits.CONTAINER_OPTIONS)):
        checks.check_count(f"{field}.{name}", getattr(container, name), most)
        for entry in getattr(container, name):
            checks.check_text(f"{field}.{name}", entry, limits.PATH_BYTES)
    for index, volume in enumerate(container.volumes):
        try:
            docker_options.BindMount.parse(volume)
        except ValueError as error:
            raise Invalid(f"{field}.volumes[{index}]", str(error)) from None
    try:
        options = docker_options.parse(container.options)
    except ValueError as error:
        raise Invalid(f"{field}.options", str(error)) from None
    checks.check_env(f"{field}.options", options.env)
    if options.detaches and not in_background:
        raise Invalid(f"{field}.options", "--detach would end the step at once. Put the step in the background.")
    networks = [name for name in ("no_network", "internal_network") if getattr(container, name)]
    if len(networks) > 1:
        raise Invalid(field, "has both no_network and internal_network. Give only one.")
    if networks and any(name == "network" for name, _ in options.others):
        raise Invalid(f"{field}.options", f"--network conflicts with {networks[0]}. Give only one of them.")
    if runs_a_script and (container.entrypoint or options.entrypoint):
        raise Invalid(f"{field}.entrypoint", "a script takes the entrypoint's place. Give a command, or leave it out.")


def check_volumes(volumes: Sequence[Volume]) -> None:
    taken: set[str] = set()
    for index, volume in enumerate(volumes):
        field, path = f"volumes[{index}]", volume.mount_path.rstrip("/")
        checks.check_text(field, volume.source, limits.PATH_BYTES)
        checks.check_text(field, volume.mount_path, limits.PATH_BYTES)
        if not volume.mount_path:
            raise Invalid(field, "has no path to be mounted at. Give one.")
        if not path.strip("/.") and volume.mount_path.startswith("/"):
            raise Invalid(field, "would hide every file of the task. Mount it below /.")
        if path in taken:
            raise Invalid(field, f"another volume is at {quoted(path)} already. Give each a path of its own.")
        if volume.is_remote and (".." in volume.source.split("/") or not volume.source.partition("://")[2].strip("/")):
            problem = "names no storage. Write it as gs://BUCKET/PATH, with no '..'."
            raise Invalid(field, f"{quoted(volume.source)} {problem}")
        taken.add(path)
