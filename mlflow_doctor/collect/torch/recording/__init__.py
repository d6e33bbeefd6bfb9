"""Turns the calls that the patches tell of into one run's records and events."""
