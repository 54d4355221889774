"""Every promise holds through each fault, once. `python -m faults` is the long run."""

import pytest

from faults import trial
from faults.scenarios import SCENARIOS

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("name", SCENARIOS)
def test_no_fault_breaks_a_promise(tmp_path, name):
    """Without root there are no power cuts."""
    result = trial.isolated(tmp_path, name, 0, SCENARIOS[name].plan(seed=0, count=0, has_cuts=trial.CAN_CUT_POWER))
    assert not result["violations"], trial.describe(result)
