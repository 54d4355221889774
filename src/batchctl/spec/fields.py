"""The `Field` that describes each option in `spec.options`.

Every command loads this module, so it must not import msgspec, which is slow to load.
"""

import functools
from enum import Enum, auto
from typing import Any, NamedTuple

from google.protobuf.descriptor import EnumDescriptor

from batchctl.spec import limits


class Kind(Enum):
    """The type of an option's value. The CLI, the SDK and `spec.wire` each have a table `_BY_KIND` that converts it."""

    SWITCH = auto()
    COUNT = auto()
    LIMIT = auto()  # a count, where 0 is no limit
    DURATION = auto()
    TIMEOUT = auto()  # a duration, where 0 is no limit
    TIME = auto()
    LABEL = auto()  # short text that is only shown or compared
    PATH = auto()
    TEXT = auto()  # text of any length, such as a script or an image
    TEXTS = auto()
    LABELS = auto()
    VARIABLES = auto()
    SECRETS = auto()
    CPUS = auto()
    GPUS = auto()
    SIZE = auto()
    AMOUNTS = auto()
    CHOICE = auto()  # a value of its field's enum, by its short name. The metavar lists them.
    EXIT_CODES = auto()
    INDEXES = auto()
    GRID = auto()
    DEPENDENCIES = auto()
    STEPS = auto()
    OTHER = auto()  # No table converts it: `client.requests` handles the option by name.


class Section(Enum):
    """The headings of a long help, in their order. The options that most people need have none, and come first."""

    TASKS = "Many tasks"
    ENVIRONMENT = "Where and how tasks run"
    RESOURCES = "Resources and nodes"
    PROBE = "The probe"
    START = "When to start"
    TIME = "Time limits"
    RETRIES = "Retries"
    OUTPUT = "Files and notices"
    OTHER = "Other options"


class Field(NamedTuple):
    """Describes one option."""

    kind: Kind
    help: str = ""  # An option with no help has no flag.
    metavar: str = ""  # stands for the value in the help. Default: that of its kind.
    flag: str = ""  # Default: its name, with dashes.
    proto: str = ""  # its path in the message JobSpec. Default: its name.
    default: Any = None  # for new jobs. It may change, as stored jobs keep theirs: see `spec.spec`.
    maximum: int = limits.LARGEST_INT32  # the highest count, or the most entries
    section: Section | None = None
    in_pool_jobs: bool = True  # False if it is about starting a process, which the tasks of a job for a pool do not.


@functools.cache
def short_names(enum: EnumDescriptor) -> dict[int, str]:
    """The name of each value of a proto's enum without its prefix, such as FAILED for JOB_STATE_FAILED."""
    prefix = enum.values_by_number[0].name.removesuffix("UNSPECIFIED")
    return {member.number: member.name.removeprefix(prefix) for member in enum.values if member.number}
