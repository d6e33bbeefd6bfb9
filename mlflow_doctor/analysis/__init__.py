"""Pure computation that rules and commands share: curves, the comparison of two runs, invariants and sweeps."""
