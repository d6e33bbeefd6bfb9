"""Where the probe touches torch, and who is told of each event. `audience` imports no torch."""
