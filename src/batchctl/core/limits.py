"""How much a request may hold. docs/reference.md lists these for users."""

IDS_PER_REQUEST = 10_000
# A name, a user, a label's key or value, or another remark.
LABEL_BYTES = 1024
LABELS = 64
METADATA_BYTES = 64 * 1024
STEPS = 100
PATH_BYTES = 4095
# Linux takes no longer argument or variable (MAX_ARG_STRLEN, less the NUL)...
ARGUMENT_BYTES = 128 * 1024 - 1
# ...and, with the usual 8 MiB stack, 2 MiB of them together. The rest is room for our own variables.
ARGUMENTS_BYTES = 2 * 1024 * 1024 - 64 * 1024
# Keeps the reply of GetJob under the 4 MiB that gRPC clients accept.
SPEC_BYTES = 3 * 1024 * 1024
LONGEST_DURATION = 10 * 365 * 86_400
HIGHEST_PRIORITY = 99
TASKS = 10_000_000
HIGHEST_INDEX = 2**31 - 2
# The inputs and variables of all of a job's tasks. They are held in memory, compressed, until their commit.
LIST_BYTES = 2 * 1024**3
RETRIES = 10_000
DEPENDENCIES = 10_000
NAMED_RESOURCES = 16
RESOURCE_NAME_LENGTH = 64
