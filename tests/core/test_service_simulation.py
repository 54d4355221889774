"""Services keep their promises in the seeded simulation, and it notices when they do not."""

import pytest
from msgspec.structs import replace
from test_simulation import SEEDS, simulate

from batchctl.core.controllers import services
from batchctl.core.events import ServiceEventType
from harness.simulated.services import ServiceSimulation


@pytest.mark.timeout(0)
def test_every_promise_holds_with_services():
    seen = +simulate(ServiceSimulation, SEEDS[::2])
    assert seen.keys() >= {*ServiceEventType, "routed", "displaced", "service_deleted"}


def test_a_planted_fault_of_services_is_caught(monkeypatch):
    observed = services.Observed
    monkeypatch.setattr(services, "Observed", lambda **fields: replace(observed(**fields), in_use=()))
    with pytest.raises(AssertionError, match="a replica in use is stopped"):
        simulate(ServiceSimulation)
