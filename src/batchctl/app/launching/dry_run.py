"""Finds the storage, secrets and images that a job needs and this machine lacks. It starts and creates nothing."""

import os
from collections.abc import Iterator

from batchctl.app.config.settings import Settings
from batchctl.app.config.sources import Invocation
from batchctl.app.launching import warnings
from batchctl.app.launching.sandboxes import image_in_full
from batchctl.app.principals import own_user
from batchctl.core.model.principal import Account
from batchctl.errors import CannotServe, Invalid, quoted
from batchctl.home import Home
from batchctl.runner.containers import images, sandbox
from batchctl.runner.containers.apptainer import Apptainer
from batchctl.runner.containers.forks import StepFailure
from batchctl.runner.errors import CannotStart
from batchctl.spec import docker_options
from batchctl.spec.spec import JobSpec


def unmet_requirements(spec: JobSpec, home: Home) -> Iterator[Invalid]:
    account = own_user().account
    try:
        settings = Invocation.of_last_serve(home).settings(home)
    except CannotServe as error:
        yield Invalid("server", str(error))
        return
    yield from warnings.about_sandboxes(spec)
    yield from settings.unmet_requirements(spec)
    yield from _lacking_sources(spec, account, settings)
    if settings.container_runtime:
        yield from _lacking_images(spec, account, settings.container_runtime)


def _lacking_sources(spec: JobSpec, account: Account, settings: Settings) -> Iterator[Invalid]:
    for index, volume in enumerate(spec.volumes):
        field, root = f"volumes[{index}]", account.resolve(volume.source, start=account.resolve(spec.workdir))
        if volume.is_remote:
            try:
                root, _ = settings.volumes_and_secrets.place_of(field, volume.source)
            except Invalid:
                continue  # It is among the problems that the settings have reported.
        if volume.source and not os.path.exists(root):
            yield Invalid(field, f"this machine has no {quoted(root)}.")


def _lacking_images(spec: JobSpec, account: Account, setting: str) -> Iterator[Invalid]:
    workdir = account.resolve(spec.workdir)
    containers = {f"steps[{i}].container": step.container for i, step in enumerate(spec.steps) if step.container}
    references = {field: image_in_full(one.image, account, workdir) for field, one in containers.items()}
    if not containers:
        return
    try:
        runtime = sandbox.choose_runtime(setting, os.environ, references.values())
    except StepFailure as failure:
        yield Invalid("image", str(failure))
        return
    for field, reference in references.items():
        try:
            images.check_file(reference)
            if isinstance(runtime, Apptainer):
                runtime.flags_for(docker_options.parse(containers[field].options).others)
        except (StepFailure, CannotStart) as error:
            yield Invalid(field, str(error))
        else:
            if not images.archive_of(reference) and not runtime.find(reference):
                yield Invalid(
                    field, f"{runtime.name} does not have {quoted(reference)} yet, and would have to pull it."
                )
