"""Every Python that the tests start runs this first. Collecting garbage is a quarter of the cost of importing torch."""

import atexit
import gc

gc.set_threshold(200_000, 20, 20)
atexit.register(gc.freeze)
