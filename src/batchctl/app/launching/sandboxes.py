"""Adds a job's containers, volumes and named secrets to its launch. It works on names, and opens no file."""

import os
from collections.abc import Mapping

from msgspec.structs import replace

from batchctl import buckets
from batchctl.app.config.settings import Settings
from batchctl.app.config.volumes_and_secrets import VolumesAndSecrets
from batchctl.app.launching import environment
from batchctl.core.model.principal import Account
from batchctl.errors import Invalid
from batchctl.runner import launch_options
from batchctl.runner.launch_options import Bind, NewVolume, SandboxPlan
from batchctl.runner.protocol import Launch
from batchctl.spec import docker_options
from batchctl.spec.docker_options import BindMount
from batchctl.spec.spec import CLOUD_BATCH_HOSTS_FILE, MILLI, Container, JobSpec, Step

_ACCOUNT_INSIDE = Account("root", "/root")


def needs_settings(spec: JobSpec) -> bool:
    """Whether it has a container, a volume or a named secret, all of which depend on the server's settings."""
    return bool(spec.volumes or spec.secret_refs or any(step.container or step.secret_refs for step in spec.steps))


def with_secrets(spec: JobSpec, volumes_and_secrets: VolumesAndSecrets) -> JobSpec:
    """With values in place of the names of secrets. It is for one launch, and never stored. Raises Invalid."""

    def values(references: Mapping[str, str]) -> dict[str, str]:
        return {variable: volumes_and_secrets.secret("secret_refs", name) for variable, name in references.items()}

    def filled(step: Step) -> Step:
        if container := step.container:
            references = {"username": container.username_ref, "password": container.password_ref}
            login = values({field: name for field, name in references.items() if name})
            container = replace(container, **login)
        return replace(step, env={**step.env, **values(step.secret_refs)}, container=container)

    return replace(spec, secrets={**spec.secrets, **values(spec.secret_refs)}, steps=tuple(map(filled, spec.steps)))


def with_sandbox(launch: Launch, spec: JobSpec, account: Account, settings: Settings) -> Launch:
    """The launch with a plan of the job's containers and volumes, if it has any. Raises Invalid."""
    if not (spec.volumes or any(step.container for step in spec.steps)):
        return launch
    layout = _Layout(spec, account, settings.volumes_and_secrets)
    shape = spec.policy.shape
    own = {**spec.env, **spec.secrets}
    outside = {name: value for name, value in launch["env"].items() if name not in own}
    # First, as they may add to the layout's supplies.
    containers = [layout.container(step, step.container, outside) if step.container else None for step in spec.steps]
    sandbox = SandboxPlan(
        problem="",
        runtime=settings.container_runtime or "",
        containers=containers,
        roots=layout.roots,
        supplies=[NewVolume(path=path, copy_of=original) for path, original in layout.supplies.items()],
        volumes=layout.volumes,
        env=environment.defaults(shape) | own,
        submitter_env=outside,
        input_root=spec.input_root,
        cpus=shape.cpu_milli / MILLI,
        has_cpu_quota=not spec.soft_cpus,
        has_gpus=bool(shape.gpu_milli),
    )
    return launch | {"output_dir": layout.output_dir(), "sandbox": sandbox}


def failing_plan(spec: JobSpec, error: Invalid) -> SandboxPlan:
    """Makes the runner fail each attempt with the error."""
    return SandboxPlan(
        problem=error.problem,
        runtime="",
        containers=[None] * len(spec.steps),
        roots=[],
        supplies=[],
        volumes=[],
        env={},
        submitter_env={},
        input_root="",
        cpus=0,
        has_cpu_quota=False,
        has_gpus=False,
    )


class _Layout:
    """Where the files of one job's volumes lie, and where each step finds them."""

    def __init__(self, spec: JobSpec, account: Account, volumes_and_secrets: VolumesAndSecrets) -> None:
        """Raises Invalid."""
        self._spec = spec
        self._account = account
        self._workdir = os.path.normpath(account.resolve(spec.workdir))
        self._on_internal_network = sum(step.container.internal_network for step in spec.steps if step.container)
        self.roots: list[str] = []  # the directories that must exist on the node
        self.supplies: dict[str, str] = {}  # the directories that the runner makes, each with what it copies there
        self.volumes: list[Bind] = []
        for index, volume in enumerate(spec.volumes):
            source = volume.source and self._on_node(volume.source)
            root = source
            if volumes_and_secrets.is_downloaded(volume):
                root, source = "", volume.source
            elif volume.is_remote:
                root, below = volumes_and_secrets.place_of(f"volumes[{index}]", volume.source)
                source = os.path.normpath(os.path.join(root, below))
            if root:
                self.roots.append(root)
            if volume.copy or not source:
                self.supplies[f"volume-{index}"] = source
                source = f"volume-{index}"
            target = self._on_node(volume.mount_path)
            self.volumes.append(Bind(source=source, target=target, read_only=volume.read_only))

    def output_dir(self) -> str:
        """Where it is for the runner, which sees no volume. Raises Invalid."""
        if not self._spec.output_dir or buckets.is_url(self._spec.output_dir):
            return self._spec.output_dir
        found = self._through_volumes(self._on_node(self._spec.output_dir))
        if found["read_only"] or not os.path.isabs(found["source"]):
            raise Invalid("output_dir", "its output_dir lies in a volume that keeps nothing. Name another.")
        return found["source"]

    def container(self, step: Step, container: Container, submitter_env: dict[str, str]) -> launch_options.Container:
        options = docker_options.parse(container.options)
        workdir = options.workdir or container.workdir
        shares_workdir = bool(workdir) and not workdir.startswith(("/", "~"))
        binds = [] if container.volumes else self._volumes_inside()
        if shares_workdir and (shown := self._through_volumes(self._workdir))["source"] != self._workdir:
            binds.insert(0, shown)
            shares_workdir = False
        for binding in (*map(BindMount.parse, container.volumes), *options.bindings):
            binds += self._binds_of(binding)
        passed = {name: submitter_env[name] for name in options.passed_env if name in submitter_env}
        script = self._through_volumes(self._on_node(step.script_path)) if step.script_path else None
        # A container that is alone needs no network, of which Docker can make only about 30 at a time.
        has_peers = container.internal_network and self._on_internal_network > 1
        return launch_options.Container(
            image=image_in_full(container.image, self._account, self._workdir),
            pull=options.pull,
            entrypoint=(container.entrypoint or None) if options.entrypoint is None else options.entrypoint,
            workdir=workdir and self._inside(workdir),
            shares_workdir=shares_workdir,
            binds=list({bind["target"]: bind for bind in binds}.values()),
            env={**passed, **options.env},
            options=options.others,
            no_network=container.no_network or options.no_network or (container.internal_network and not has_peers),
            internal_network=has_peers and not options.no_network,
            alias=options.host_name if has_peers else "",
            username=container.username,
            password=container.password if container.username else "",
            script_path=script["source"] if script else "",
        )

    def _volumes_inside(self) -> list[Bind]:
        pairs = zip(self._spec.volumes, self.volumes, strict=True)
        return [{**bind, "target": self._inside(volume.mount_path)} for volume, bind in pairs]

    def _binds_of(self, binding: BindMount) -> list[Bind]:
        """Its source is a path as the steps with no container see it, so with the job's volumes in place."""
        target = os.path.normpath(binding.target)
        if binding.source == CLOUD_BATCH_HOSTS_FILE and self._spec.policy.is_gang:
            return [Bind(source=launch_options.HOSTS_FILE, target=target, read_only=True)]
        if "/" not in binding.source and binding.source not in (".", "..", "~"):
            name = f"named-{binding.source}"
            self.supplies[name] = ""
            return [Bind(source=name, target=target, read_only=binding.read_only, relabel=binding.relabel)]
        path = self._on_node(binding.source)
        below = [volume for volume in self.volumes if volume["target"] != path and _contains(path, volume["target"])]
        return [
            Bind(
                source=bind["source"],
                target=os.path.normpath(os.path.join(target, os.path.relpath(bind["target"], path))),
                read_only=bind["read_only"] or binding.read_only,
                relabel=binding.relabel,
            )
            for bind in (self._through_volumes(path), *below)
        ]

    def _through_volumes(self, path: str) -> Bind:
        """Its `source` is where the path really lies on the node, given that a volume may be mounted above it."""
        above = [volume for volume in self.volumes if _contains(volume["target"], path)]
        if not above:
            return Bind(source=path, target=path, read_only=False)
        nearest = max(above, key=lambda volume: len(volume["target"]))
        source = os.path.normpath(os.path.join(nearest["source"], os.path.relpath(path, nearest["target"])))
        return Bind(source=source, target=path, read_only=nearest["read_only"])

    def _on_node(self, path: str) -> str:
        return os.path.normpath(self._account.resolve(path, start=self._workdir))

    def _inside(self, path: str) -> str:
        return os.path.normpath(_ACCOUNT_INSIDE.resolve(path, start=self._workdir))


def _contains(directory: str, path: str) -> bool:
    """Both are normalised. `pathlib` would take seconds over a job with hundreds of volumes."""
    return f"{path}/".startswith(f"{directory.rstrip('/')}/")


def image_in_full(image: str, account: Account, workdir: str) -> str:
    """The image's name as a runtime takes it. An image that is a file gets an absolute path."""
    kind, colon, path = image.partition(":")
    if colon and kind in ("docker-archive", "oci-archive"):
        return f"{kind}:{os.path.normpath(account.resolve(path, start=workdir))}"
    if image.startswith(("/", "./", "../", "~/")) or (image.endswith(".sif") and "://" not in image):
        return os.path.normpath(account.resolve(image, start=workdir))
    return image.removeprefix("docker://")
