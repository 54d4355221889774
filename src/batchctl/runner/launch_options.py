"""The parts of a `protocol.Launch` that only some jobs have: containers, pools, probes, artifacts and transfers."""

from typing import Literal, NotRequired, TypedDict

# In the order in which they are tried. On a shared cluster, Podman often lacks the range of user ids that it needs.
RUNTIMES: tuple[str, ...] = ("docker", "apptainer", "singularity", "podman")
# With any of these options, Docker and Podman choose the network. Otherwise a container has its node's.
OWN_NETWORK = {"network", "publish", "publish-all", "hostname", "dns", "ip", "mac-address", "link"}
HOSTS_FILE = "hosts"  # the source that stands for the gang's hosts file


class NewVolume(TypedDict):
    """A volume that is made anew for each attempt."""

    path: str
    copy_of: str  # a path or a bucket's URL, or empty for an empty directory


class Bind(TypedDict):
    """A path of the node that is mounted at `target`."""

    source: str
    target: str
    read_only: bool
    relabel: NotRequired[str]  # z or Z, as for `docker run --volume`


class Container(TypedDict):
    image: str
    pull: str  # missing, always or never
    entrypoint: str | None  # None is the image's, and "" is none at all
    workdir: str  # empty is the image's
    shares_workdir: bool  # the job's working directory is there, under its own path
    binds: list[Bind]
    env: dict[str, str]  # from its options, which any other variable overrides
    options: list[tuple[str, str | None]]  # flags of `docker run`, by their long names
    no_network: bool
    internal_network: bool  # set for two or more of an attempt's containers, or for none
    alias: str  # its host name on that network
    username: str
    password: str
    script_path: str  # the source of the step's own, which may lie in a volume


class SandboxPlan(TypedDict):
    """A job's containers and volumes. A relative `source` or `path` lies in the attempt's own directory."""

    problem: str  # why the attempt cannot start, if the server knows already
    runtime: str  # auto, a name, or the path of a program
    containers: list[Container | None]  # one for each step
    roots: list[str]  # The sources that must exist. What is missing below one is made, as a bucket has no directories.
    supplies: list[NewVolume]
    volumes: list[Bind]  # as the steps with no container see them
    env: dict[str, str]  # the part of the launch's that enters a container
    submitter_env: dict[str, str]  # in which a runtime finds its engine, its proxy and its files
    input_root: str
    cpus: float
    has_cpu_quota: bool  # False if the job named no CPUs
    has_gpus: bool
    is_workdir_a_copy: NotRequired[bool]  # which its node removes afterwards


class WorkerRules(TypedDict):
    """How long a pool's worker may take to ask for a task, and after how many tasks it is replaced (0 is never)."""

    start_timeout: float
    recycle_after: int


class Probe(TypedDict):
    """The fields of `spec.Probe`."""

    port: int
    ready_http: str
    ready_tcp: bool
    ready_exec: str
    ready_body: str
    ready_headers: dict[str, str]
    ready_delay: float
    ready_period: float
    ready_timeout: float
    ready_failures: int
    start_timeout: float | None


class Component(TypedDict):
    """The part of a glob that matches one name in a path."""

    kind: Literal["name", "wildcard", "any_depth"]
    text: str
    regex: str  # of a wildcard


class Glob(TypedDict):
    components: list[Component]
    is_directory: bool  # It ends in a slash or in `**`, and so matches no plain file.


class ArtifactPattern(TypedDict):
    text: str  # as it was typed
    variables: dict[str, str]  # by name, the character that stands for its value in the globs
    globs: list[Glob]  # one for each pattern that its braces stand for


class Transfer(TypedDict):
    """What has to be fetched and stored for a job's attempts. An empty value means that paths are used in place."""

    directory: str  # the job's own on this node
    workdir: str  # "upload", "snapshot" (unless the node sees the original) or "empty"
    source: str  # of inputs: "blobs", "objects" in a bucket, or the "server"'s files (unless the node sees them)
    sink: str  # of outputs, likewise
    is_remote: bool  # The node removes `directory` soon after the job's last task there.
    cache: str
    cache_size: int


class FileNames(TypedDict):
    """Where output goes. Each name is empty, or is filled in from the variables by `str.format_map`."""

    stdout: str
    stderr: str  # empty if it goes with stdout
    append: bool
    stop_messages: NotRequired[dict[str, str]]  # by cause


class TimeoutWarning(TypedDict):
    signal: int
    target: str  # as in `Signal`
    time: float | None  # how long before the timeout
