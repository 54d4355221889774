"""Dependencies of every kind hold in the simulation, through crashes, cancels and requeues."""

from collections import Counter

from batchctl.spec.spec import Condition
from harness.simulated.dependencies import DependencySimulation


def test_every_promise_holds_with_dependencies_and_requeues():
    seen = Counter()
    for seed in range(4):
        print("seed", seed)
        simulation = DependencySimulation(seed)
        simulation.run(2000)
        seen += simulation.seen

    assert seen.keys() >= {"requeued", "dependency", *(f"after {condition}" for condition in Condition)}
