"""What a server is started with. docs/reference/settings.md describes each setting for operators."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from batchctl.app.config import values
from batchctl.app.config.values import Address
from batchctl.app.config.volumes_and_secrets import VolumesAndSecrets
from batchctl.core.model.cluster import Capacity
from batchctl.engines.local import machine
from batchctl.errors import CannotServe, Invalid
from batchctl.spec.limits import Limit, SpecLimits
from batchctl.spec.spec import MILLI, JobSpec
from batchctl.units import parse_duration, parse_size

DEFAULT_WEB = Address("127.0.0.1", 8551)  # If this default port is taken, a free one is used.
_MIB = 1024**2
_AGE = values.or_off(values.not_zero(values.age))
_COUNT = values.or_off(values.not_zero(values.count))
_SIZE = values.or_off(values.not_zero(parse_size))
_DURATION = values.or_off(values.not_zero(parse_duration))


def _setting(default: object, reader: Callable[[str], object]) -> Any:
    return field(default=default, metadata={"read": reader})


@dataclass(frozen=True)
class Settings:
    # The configuration file, which need not exist. It is no setting itself.
    file: Path = field(default=Path(os.devnull), compare=False)

    listen: Address = _setting(Address("127.0.0.1", 50051), Address.parse)
    web: Address | None = _setting(DEFAULT_WEB, values.or_off(Address.parse))
    require_token: bool = _setting(False, values.switch)
    tls_cert: str | None = _setting(None, values.or_off(values.file))
    tls_key: str | None = _setting(None, values.or_off(values.file))
    tls_client_ca: str | None = _setting(None, values.or_off(values.file))
    allow_plaintext: bool = _setting(False, values.switch)
    metrics: Address | None = _setting(None, values.or_off(Address.parse))
    # The dashboard's URL for the links in notices. None is the address that it listens on.
    public_url: str | None = _setting(None, values.or_off(values.web_url))
    # The hosts for which anybody may make a webhook. Each lets users make the server send requests there.
    notify_hosts: tuple[str, ...] = _setting((), values.hosts)
    log_format: str = _setting("text", values.one_of("text", "json"))
    log_level: str = _setting("info", values.one_of("info", "debug"))

    run_as: str = _setting("server", values.one_of("server", "submitter"))
    # OS users and @groups, for `run_as = "submitter"`. Root is always an administrator, and None lets everybody submit.
    admins: tuple[str, ...] = _setting((), values.users)
    submitters: tuple[str, ...] | None = _setting(None, values.users)
    # Holds the scripts and scratch directories of jobs that run as other OS users, who cannot enter the home.
    users_directory: str = _setting("/var/lib/batchctl-users", values.directory)

    engine: str = _setting("local", values.one_of("local", "ray"))
    ray_address: str | None = _setting(None, values.or_off(values.host_and_port))  # None starts a Ray on this machine
    ray_token_file: str | None = _setting(None, values.or_off(values.file))  # None looks where Ray does
    # How long Ray may be out of reach before its attempts are lost. Too low runs tasks twice for a passing fault of
    # the network; too high keeps jobs RUNNING whose cluster is gone.
    ray_timeout: float = _setting(120.0, values.not_zero(parse_duration))
    # Directories that every node sees. A working directory in one is used in place. Any other is copied to the nodes.
    shared_paths: tuple[str, ...] = _setting((), values.directories)
    # Too high lets a submission from a large directory fill the server's memory and disk.
    max_snapshot_size: int = _setting(64 * _MIB, values.size_between("1KiB", "512MiB"))
    # What a node keeps of the files that it has fetched, for each OS user. Too low sends the same files again for each
    # job and retry; too high fills the node's disk.
    node_cache_size: int = _setting(1024 * _MIB, parse_size)

    node_labels: tuple[tuple[str, str], ...] = _setting((), values.labels)
    # None offers all that the server finds and may use.
    cpus: float | None = _setting(None, values.cpus)
    memory: int | None = _setting(None, parse_size)
    gpus: int | None = _setting(None, values.count)
    gpu_ids: tuple[str, ...] | None = _setting(None, values.gpu_ids)
    # Programs that may compute on a GPU without keeping it from jobs. These two run all the time where they are used.
    ignored_gpu_programs: tuple[str, ...] = _setting(
        ("nvidia-cuda-mps-server", "gnome-remote-desktop-daemon"), values.words
    )
    # The PATH of a task that inherits none.
    task_path: str = _setting(f"/usr/local/bin:/usr/bin:/bin:{os.path.dirname(sys.executable)}", str)
    container_runtime: str | None = _setting("auto", values.or_off(values.runtime))
    # How long an added job waits for QueueJob. Too low fails jobs whose script is still being uploaded; too
    # high keeps those of clients that died in every listing.
    queue_within: float = _setting(3600.0, parse_duration)
    # How long a blocked job keeps capacity idle while it waits for a task with no time limit. Too low lets small
    # jobs overtake a large one; too high idles the machine behind a task that never ends.
    reservation_timeout: float = _setting(600.0, parse_duration)
    # The timeout of a job that has no time limit. Too low ends work that nobody expected to be cut short.
    default_timeout: float | None = _setting(None, _DURATION)
    # After this long, a user's past use counts half. Too low forgets a heavy user between two jobs; too high keeps
    # them behind for what they ran long ago.
    fair_share_half_life: float | None = _setting(86_400.0, _DURATION)

    # Too low refuses the SDK's lists, which come in messages of 1 MiB. Too high, and the reply of GetJob can
    # pass the 4 MiB that other clients accept.
    max_request_size: int = _setting(3 * _MIB, values.size_between("1KiB", "512MiB"))
    # What one caller's streamed submissions hold in memory together, with their lists compressed. Too low refuses
    # long lists of inputs; too high lets one caller exhaust the server's memory.
    max_upload_size: int = _setting(512 * _MIB, values.size_between("1KiB", "1024GiB"))
    max_env_size: int = _setting(_MIB, parse_size)
    max_steps: int = _setting(100, values.not_zero(values.count))
    max_task_count: int = _setting(10_000_000, values.not_zero(values.count))
    max_unfinished_jobs: int = _setting(1_000_000, values.not_zero(values.count))  # Each takes memory.
    max_streams: int = _setting(10_000, values.not_zero(values.count))
    max_log_size: int = _setting(4096 * _MIB, values.size_between("1KiB", "1024TiB"))
    max_artifacts_size: int = _setting(4096 * _MIB, values.size_between("1KiB", "1024TiB"))  # of one attempt
    blob_quota: int = _setting(100 * 1024 * _MIB, parse_size)  # of one user's uploads, stored outputs and artifacts
    # How long a blob is kept that no job has used yet. Too low starts a broken upload over; too high lets abandoned
    # ones fill their owner's quota.
    unused_blob_timeout: float = _setting(24 * 3600.0, values.not_zero(parse_duration))
    # With less free disk than this, new jobs and log writes stop, so that results can still be committed.
    min_free_disk: int = _setting(64 * _MIB, parse_size)

    # Retention. None keeps everything.
    keep_jobs_for: float | None = _setting(None, _AGE)
    keep_jobs_count: int | None = _setting(None, _COUNT)
    keep_database_size: int | None = _setting(None, _SIZE)
    keep_logs_for: float | None = _setting(None, _AGE)
    keep_logs_size: int | None = _setting(None, _SIZE)
    keep_events_for: float | None = _setting(None, _AGE)
    keep_events_count: int | None = _setting(None, _COUNT)

    @property
    def runs_as_submitter(self) -> bool:
        return self.run_as == "submitter"

    @property
    def needs_token(self) -> bool:
        # On a wildcard address we cannot tell which of ours a caller connected to, and so which socket is theirs.
        return self.require_token or self.listen.is_wildcard

    @property
    def addresses(self) -> list[Address]:
        """The addresses to which callers send their tokens."""
        return [self.listen, self.web] if self.web else [self.listen]

    @property
    def retention(self) -> dict[str, float]:
        """The keep_… settings that are set."""
        return {name: value for name, value in asdict(self).items() if name.startswith("keep_") and value is not None}

    @cached_property
    def spec_limits(self) -> SpecLimits:
        return SpecLimits(
            *(Limit(getattr(self, name), name) for name in ("max_env_size", "max_steps", "max_task_count"))
        )

    @cached_property
    def volumes_and_secrets(self) -> VolumesAndSecrets:
        return VolumesAndSecrets(self.file)

    @cached_property
    def capacity(self) -> Capacity:
        return Capacity(
            cpu_milli=round((self.cpus or max(machine.usable_cpus(), 1)) * MILLI),
            memory=machine.usable_memory() if self.memory is None else self.memory,
            gpus=self._offered_gpus(),
        )

    def check(self) -> None:
        """Checks the settings against each other."""
        self.volumes_and_secrets.load()
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise CannotServe("TLS needs the server's certificate and its key. Set both tls_cert and tls_key.")
        exposed = [address for address in self.addresses if not address.is_loopback]
        if exposed and not (self.tls_cert or self.allow_plaintext):
            raise CannotServe(
                f"will not listen on {exposed[0]} without TLS: off loopback, anybody on the way could read a token "
                "and run code with it. Give --tls-cert and --tls-key, or --allow-plaintext if you trust the network."
            )
        if self.runs_as_submitter and os.geteuid() != 0:
            raise CannotServe("only root can run jobs as their submitters. Start it as root, or with --run-as server.")
        if not self.runs_as_submitter and (self.admins or self.submitters is not None):
            raise CannotServe("admins and submitters mean nothing without --run-as submitter. Give that too.")
        if self.ray_address and self.engine != "ray":
            raise CannotServe("ray_address means nothing to the local engine. Give --engine ray too.")
        for name in ("cpus", "memory", "gpus", "gpu_ids", "node_labels"):
            if self.ray_address and getattr(self, name) not in (None, ()):
                raise CannotServe(f"{name}: the nodes of a Ray cluster say that themselves. Give it to `ray start`.")
        if self.gpus and self.gpus > len(self.capacity.gpus):
            found = len(self.capacity.gpus)
            raise CannotServe(f"gpus is {self.gpus}, but the server can see {found}. Lower it, or set gpu_ids.")

    def unmet_requirements(self, spec: JobSpec) -> Iterator[Invalid]:
        """What a job needs and these settings do not give."""
        if not self.container_runtime and any(step.container for step in spec.steps):
            yield Invalid("image", 'this server runs no containers. Set container_runtime = "auto" to let it.')
        if self.engine == "ray" and spec.policy.shape.gpu_memory:
            problem = "is not supported on Ray, which chooses a task's GPUs itself. Name a model with `gpu_type`."
            yield Invalid("resources.gpu_memory", problem, mentions=["gpu_type"])
        yield from self.volumes_and_secrets.unmet_requirements(spec)

    def check_provides(self, spec: JobSpec) -> None:
        if problem := next(self.unmet_requirements(spec), None):
            raise problem

    def _offered_gpus(self) -> tuple[str, ...]:
        if self.gpu_ids is not None or self.gpus == 0:
            return (self.gpu_ids or ())[: self.gpus]
        found = machine.visible_gpus(self.task_path)
        if self.gpus and not found and "CUDA_VISIBLE_DEVICES" not in os.environ:
            return tuple(map(str, range(min(self.gpus, 1024))))  # There is no driver to ask, so trust the setting.
        return found[: self.gpus]
