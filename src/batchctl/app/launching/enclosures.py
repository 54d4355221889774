"""Turns a job's containers, volumes and named secrets into what a runner needs. It looks at no node."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from batchctl.app.config.provisions import Provisions
from batchctl.app.config.settings import Settings
from batchctl.app.launching import defaults
from batchctl.app.launching.account import Account
from batchctl.app.launching.mounts import Layout
from batchctl.core.errors import Invalid
from batchctl.core.specs.spec import MILLI, JobSpec, Step
from batchctl.engines.engine import Launch
from batchctl.runner.containers.plan import Plan, Supply


def launch(spec: JobSpec, launch_of: Callable[[JobSpec], Launch], account: Account, settings: Settings) -> Launch:
    """`launch_of` knows nothing of containers, volumes and named secrets."""
    has_containers = any(step.container for step in spec.steps)
    if not (has_containers or spec.volumes or spec.secret_refs or any(step.secret_refs for step in spec.steps)):
        return launch_of(spec)
    try:
        settings.check_provides(spec)
        spec = _with_secrets(spec, settings.provisions)
        layout = Layout(spec, account, settings.provisions)
        output_dir = layout.output_dir()
    except Invalid as lack:  # as when the configuration has changed since the job was accepted
        return replace(launch_of(spec), enclosure=_plan_that_fails(spec, lack))
    plain, shape = launch_of(spec), spec.policy.shape
    if not (has_containers or spec.volumes):
        return plain
    own = {**spec.env, **spec.secrets}
    outside = {name: value for name, value in plain.env.items() if name not in own}
    # First, as they may add to the layout's supplies.
    containers = [layout.container(step, step.container, outside) if step.container else None for step in spec.steps]
    enclosure = Plan(
        problem="",
        runtime=settings.container_runtime or "",
        containers=containers,
        roots=layout.roots,
        supplies=[Supply(path=path, copy_of=original) for path, original in layout.supplies.items()],
        volumes=layout.volumes,
        env=defaults.variables(shape) | own,
        submitter_env=outside,
        input_root=spec.input_root,
        cpus=shape.cpu_milli / MILLI,
        has_gpus=bool(shape.gpu_milli),
    )
    return replace(plain, output_dir=output_dir, enclosure=enclosure)


def _with_secrets(spec: JobSpec, provisions: Provisions) -> JobSpec:
    """With values in place of the names of secrets. It is for one launch, and never stored. Raises Invalid."""

    def values(references: Mapping[str, str]) -> dict[str, str]:
        return {variable: provisions.secret("secret_refs", name) for variable, name in references.items()}

    def filled(step: Step) -> Step:
        if container := step.container:
            login = values({p: name for p in ("username", "password") if (name := getattr(container, f"{p}_ref"))})
            container = replace(container, **login)
        return replace(step, env={**step.env, **values(step.secret_refs)}, container=container)

    return replace(spec, secrets={**spec.secrets, **values(spec.secret_refs)}, steps=tuple(map(filled, spec.steps)))


def _plan_that_fails(spec: JobSpec, lack: Invalid) -> Plan:
    return Plan(
        problem=lack.problem,
        runtime="",
        containers=[None] * len(spec.steps),
        roots=[],
        supplies=[],
        volumes=[],
        env={},
        submitter_env={},
        input_root="",
        cpus=0,
        has_gpus=False,
    )
