"""The kind of thread that stays for as long as a run is open."""

import threading


class Companion(threading.Thread):
    """Some scripts join every thread that `threading.enumerate` lists. They would wait for this one for ever."""

    def join(self, timeout: float | None = None) -> None:
        pass
