"""One run's record: events are counted here, and those of sampled steps are passed to the observers."""
