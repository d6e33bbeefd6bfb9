"""What we change in torch: wrappers that tell the probe of a call, and change nothing else."""
