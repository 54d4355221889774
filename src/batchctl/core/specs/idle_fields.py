"""Fields that are valid, and have no effect beside the others. They are warned of, as scripts often set them anyway."""

from collections.abc import Iterator

from batchctl.core.errors import Invalid
from batchctl.core.specs.spec import JobSpec, Retries


def of(spec: JobSpec) -> Iterator[Invalid]:
    if spec.soft_memory and not spec.policy.shape.memory:
        yield Invalid("soft_memory", "has no effect, as resources.memory asks for none")
    retries, usual = spec.policy.retries, Retries()
    if not (retries.after_failure or retries.after_loss):
        if retries.delay != min(usual.delay, retries.max_delay):
            yield Invalid("retry_delay", "has no effect, as there are no retries")
        if retries.max_delay != max(usual.max_delay, retries.delay):
            yield Invalid("max_retry_delay", "has no effect, as there are no retries")
