"""The engine: finds the rules, keeps the history of a live run, and decides when to judge it."""
