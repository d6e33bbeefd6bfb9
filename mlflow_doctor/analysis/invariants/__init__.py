"""What always held in good runs, as plain data: `infer` it from their facts, and `check` another run's against it."""
