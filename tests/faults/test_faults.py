"""Most faults once under the plain load, and a few under each of the others. `python -m faults` is the long run."""

import pytest

from faults import trial
from faults.scenarios import SCENARIOS

pytestmark = pytest.mark.timeout(600)

_PLAIN = SCENARIOS["plain"]
# The scenario `buckets` is left to the long run, as it takes as long as four of these.
FAULTS = {
    "plain": [*_PLAIN.kills, *_PLAIN.outages, *(name for name in _PLAIN.cuts if "prefetched" in name)],
    "full-disk": ["full disk", "runner, during: full disk", "server, during: full disk"],
    "files": ["runner", "server", "power, after some writeback"],
    "services": ["server", "runner", "power, with no server"],
    "users": ["a user's runner", "server", "power"],
    "backups": ["server and runners", "power, and again as the server recovers"],
    "retention": ["power, after results", "server", "power, at a named point"],
    "ray": ["runner", "node", "power" if trial.CAN_CUT_POWER else "server and driver"],
}


@pytest.mark.parametrize("name", FAULTS)
def test_no_fault_breaks_a_promise(tmp_path, name):
    faults = [fault for fault in FAULTS[name] if trial.CAN_CUT_POWER or fault not in SCENARIOS[name].cuts]
    result = trial.isolated(tmp_path, name, seed=0, faults=faults)
    assert not result["violations"], trial.describe(result)
