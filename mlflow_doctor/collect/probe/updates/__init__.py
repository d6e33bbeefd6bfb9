"""Optimizers and schedulers, and what a step does to each parameter."""
