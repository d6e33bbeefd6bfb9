"""Gathers diagnoses into messages, spaces those out, and sees the last one off before the process ends."""

import json
import math
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field

from mlflow_doctor import reraise_if_from_signal
from mlflow_doctor_notify import deliver
from mlflow_doctor_notify.message import MOST_SHOWN, Notice, compose
from mlflow_doctor_notify.settings import Settings

_GATHER_SECONDS = 0.5
"""The diagnoses of one look come one by one, and belong in one message."""
_FLUSH_SECONDS = 5.0
_EARLY_MESSAGES = 5
"""How often the end of a run may jump the interval, so that a worker with a thousand runs is still limited."""


@dataclass
class _Batch:
    worst: list[Notice] = field(default_factory=list)
    count: int = 0


class Outbox:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler may end a run in the middle of our own work
        self._waiting: dict[Settings, _Batch] = {}
        self._timer: threading.Timer | None = None
        self._quiet_until = 0.0
        self._early_left = _EARLY_MESSAGES
        self._under_way: dict[subprocess.Popen[bytes], str] = {}
        self._flush_left = _FLUSH_SECONDS
        self._said: set[str] = set()
        self.end_by: float | None = None
        """The deadline of the run that ended last. A hung store may have used up most of its time."""

    def put(self, notice: Notice, settings: Settings) -> None:
        with self._lock:
            batch = self._waiting.setdefault(settings, _Batch())
            batch.worst = sorted([*batch.worst, notice], key=lambda each: -each.diagnosis.severity.rank)[:MOST_SHOWN]
            batch.count += 1
            if self._timer is None:
                timer = threading.Timer(max(_GATHER_SECONDS, self._quiet_until - time.monotonic()), self._when_due)
                timer.name, timer.daemon = "mlflow-doctor-notify", True
                try:
                    timer.start()
                    self._timer = timer
                except RuntimeError:  # Python 3.12 starts no thread at exit; `flush` follows
                    reraise_if_from_signal()

    def flush(self, rationed: bool) -> None:
        """Send what is waiting, and wait a little for it. A delivery that takes longer goes on without us."""
        with self._lock:
            if self._waiting and (not rationed or self._early_left or time.monotonic() >= self._quiet_until):
                self._early_left = max(0, self._early_left - 1)
                self._send()
        # A service that hangs uses up the time once, however many runs end.
        in_time = self._await_deliveries(min(self._flush_left, self._time_left()))
        self._flush_left = _FLUSH_SECONDS if in_time else 0.0

    def _time_left(self) -> float:
        left = math.inf if self.end_by is None else self.end_by - time.monotonic()
        # Long after the deadline, the script has gone on to other work, and this wait is no part of that ending.
        return math.inf if left < -_FLUSH_SECONDS else max(0.0, left)

    def _when_due(self) -> None:
        with self._lock:
            if self._timer is not threading.current_thread():  # a flush came first
                return
            self._send()
        self._await_deliveries(None)

    def _send(self) -> None:
        if self._timer:
            self._timer.cancel()
        waiting, self._waiting, self._timer = self._waiting, {}, None
        for settings, batch in waiting.items():
            self._quiet_until = time.monotonic() + settings.interval
            message = compose(batch.worst, batch.count)
            for number, url in enumerate(settings.urls, start=1):
                name = f"URL {number} of {len(settings.urls)}"  # any part of the URL itself may be the secret
                try:
                    self._under_way[_start_delivery(url, message)] = name
                except OSError as error:
                    reraise_if_from_signal()
                    self._say_once(f"no process could be started to send to {name} ({error.strerror}).")

    def _await_deliveries(self, seconds: float | None) -> bool:
        began = time.monotonic()
        for process in list(self._under_way):
            try:
                code = process.wait(None if seconds is None else max(0.0, began + seconds - time.monotonic()))
            except subprocess.TimeoutExpired:
                return False
            with self._lock:
                name = self._under_way.pop(process, None)
                if name and code == deliver.REJECTED_URL:
                    self._say_once(f"Apprise does not understand {name}, so nothing is sent there.")
                elif name and code:
                    self._say_once(f"a message to {name} was not delivered. To see why, run: apprise -vv -b test URL")
        return True

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            try:
                sys.stderr.write(f"mlflow-doctor-notify: {text}\n")
            except Exception:  # stderr may be closed or missing
                reraise_if_from_signal()


def _start_delivery(url: str, message: dict[str, str]) -> "subprocess.Popen[bytes]":
    # The URL goes through stdin, where `ps` cannot show it. In a session of its own, Ctrl-C does not reach it.
    process = subprocess.Popen(
        [sys.executable, deliver.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert process.stdin is not None
    with process.stdin as pipe:
        pipe.write(json.dumps({"url": url, "message": message}).encode() + b"\n")
    return process
