"""The part of an executor that runs in its workers. The client sends this code, so a node needs only Python."""

CODE_VARIABLE = "BATCHCTL_EXECUTOR_CODE"  # a ZIP file of it, in Base64
SETUP_VARIABLE = "BATCHCTL_EXECUTOR_SETUP"  # the reference of what a worker does before its first call
# The keys of a task's result. Each has a reference as its value.
RETURNED, RAISED, NOT_INITIALIZED = "returned", "raised", "not_initialized"
