"""Records which code a run ran and how it was started, so that `compare` can tell two runs apart."""
