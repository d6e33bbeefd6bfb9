"""What the probe remembers of the user's models, optimizers and loaders. Observers only read these."""
