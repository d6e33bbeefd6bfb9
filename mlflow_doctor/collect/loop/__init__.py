"""The parts of the probe that know nothing of torch: sampling, timing, the watchdog, and the traffic between ranks."""
