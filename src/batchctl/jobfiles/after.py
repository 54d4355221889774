"""A dependency, as a file or a flag gives it."""

import re
from typing import NamedTuple


class After(NamedTuple):
    job: str  # an id, `last` or a name
    condition: str = "succeeded"  # or failed, or finished

    @property
    def is_by_name(self) -> bool:
        return not re.fullmatch(r"last|\d{1,18}", self.job, re.ASCII)
