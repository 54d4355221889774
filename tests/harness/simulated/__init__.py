"""The parts of the simulation in `harness.simulation`."""
