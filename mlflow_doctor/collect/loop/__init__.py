"""The parts of the probe that know nothing of torch: events, observers, sampling, and the exchange between ranks."""
