"""How an option is described, and how the values of an enum are spelled. `spec.options` lists the options.

Every command loads this module, so it must not import msgspec.
"""

import functools
from enum import Enum, auto
from typing import Any, NamedTuple

from google.protobuf.descriptor import EnumDescriptor

from batchctl.spec import limits


class Kind(Enum):
    """What an option's value is. The CLI, the SDK and `spec.wire` each have a table with a conversion for a kind."""

    SWITCH = auto()
    COUNT = auto()
    LIMIT = auto()  # a count, where 0 is no limit
    DURATION = auto()
    TIMEOUT = auto()  # a duration, where 0 is no limit
    TIME = auto()
    LABEL = auto()  # short text that is only shown or compared
    PATH = auto()
    TEXT = auto()  # with checks of its own, such as a script or an image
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
    OTHER = auto()  # `client.submitting` reads it itself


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
    kind: Kind
    help: str = ""  # An option gets a flag only if it has help.
    metavar: str = ""  # if not that of its kind
    flag: str = ""  # if not its name
    proto: str = ""  # its path in the message JobSpec, if not its name
    default: Any = None  # for new jobs. It may change, as stored jobs keep theirs: see `spec.spec`.
    most: int = limits.LARGEST_INT32  # the highest count, or the most entries
    section: Section | None = None


@functools.cache
def short_names(enum: EnumDescriptor) -> dict[int, str]:
    """FAILED for the value of JOB_STATE_FAILED, and so on."""
    prefix = enum.values_by_number[0].name.removesuffix("UNSPECIFIED")
    return {member.number: member.name.removeprefix(prefix) for member in enum.values if member.number}
