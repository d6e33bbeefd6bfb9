"""How often the experiments of `check` find a planted mistake, and how often they flag a healthy training."""
