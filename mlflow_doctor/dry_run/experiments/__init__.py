"""Records one training step, and experiments on it. This runs only in the process that `check` throws away."""
