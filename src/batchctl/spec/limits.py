"""How much a request may hold. docs/reference/limits.md lists these for users."""

from typing import NamedTuple

IDS_PER_REQUEST = 10_000
CALLS_PER_CALLER = 100_000  # RPCs that are under way at once
# A name, a user, a label's key or value, or other short text.
LABEL_BYTES = 1024
LABELS = 64
INHERITED_VARIABLES = 10_000  # Their size is measured again for each job of a pipeline.
ARTIFACT_PATTERNS = 100
ARTIFACT_EXPANSIONS = 1000  # the patterns that the braces in all of a job's `artifacts` expand to
ARTIFACT_EXPANDED_LENGTH = 64 * 1024  # the total length of those patterns, each of which is compiled
ARTIFACT_CLASSES = 100  # such as [:alpha:], in all those. Each takes milliseconds to compile.
METADATA_BYTES = 64 * 1024
PATH_BYTES = 4095
# Linux takes no longer argument or variable (MAX_ARG_STRLEN, less the NUL)...
ARGUMENT_BYTES = 128 * 1024 - 1
# ...and, with the usual 8 MiB stack, 2 MiB of them together. The rest is left for our own variables.
ARGUMENTS_BYTES = 2 * 1024 * 1024 - 64 * 1024
ARGUMENTS = ARGUMENTS_BYTES // 9  # Each takes a pointer and a NUL, so no more can fit, and no more variables.
LARGEST_INT32 = 2**31 - 1
HIGHEST_PRIORITY = 99
DEFAULT_PRIORITY = 50
HIGHEST_INDEX = 2**31 - 2
INDEX_RANGES = 10_000  # in `task_indexes`
ENV_PATTERNS = 256
MOST_TASKS = 10_000_000  # of one job, whatever the server's setting allows
# The inputs and variables of all of a job's tasks. They are held in memory, compressed, until their commit.
LIST_BYTES = 2 * 1024**3
# The specs of a pipeline together, without their lists. Many small entries take far more memory than their bytes.
PIPELINE_BYTES = 64 * 1024**2
PIPELINE_ENTRIES = 1_000_000
CLOUD_JOB_ENTRIES = 250_000  # Each takes half a kilobyte while the job is translated.
RETRIES = 10_000
EXIT_CODES = 10_000  # in `retry_on` or `fail_on`, with repeats
# `retry_on` and `fail_on` may also list these: a failure with no exit code, and a timeout.
RESERVED_CODES = (50000, 50005)
PARAMETERS = 256  # of a grid, and of a table
GRID_VALUES = 100_000  # the values that are listed for one parameter. A range may have any number.
LARGEST_SEED = 2**53
RESULT_COLUMNS = 1000
SORT_KEYS = 16
GANG = 1024
POOLS = 256
POOL_SIZE = 4096
SCHEDULES = 100_000
RUNS_PER_SCHEDULE = 1000  # fires whose jobs have not ended, and so also the fires that are caught up on
FIRES = 1000  # the fires that are kept in a schedule's history, or previewed
SERVICES = 256
REPLICAS = 256  # of one service
NEEDS = 16  # the services that one job needs
VOLUMES = 256  # of a job or of a container
CONTAINER_OPTIONS = 256
MOUNTS = 100_000  # a job's volumes, times the volumes and options of all its containers
SECRET_REFS = 256
REQUIREMENTS = 16
DEPENDENCIES = 10_000
ENDED_COUNTERPARTS = 100_000  # tasks that have ended when a job starts to wait for them by index
NAMED_RESOURCES = 16
NAME_LENGTH = 64  # of a resource, a pool or a token
NOTIFIERS_PER_JOB = 16
NOTIFIERS_PER_USER = 100


class Limit(NamedTuple):
    """A limit that a setting of the server can change."""

    most: int
    setting: str


class SpecLimits(NamedTuple):
    """The limits on one job that the server's settings give."""

    env_bytes: Limit
    steps: Limit
    tasks: Limit
