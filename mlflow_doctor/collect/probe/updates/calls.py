"""The order and count of the calls that make up a step. A step's calls last from one first backward to the next."""

from __future__ import annotations

from mlflow_doctor.collect.probe.facts import FactBook

_MOST_CALLS = 32


class CallLog:
    def __init__(self, book: FactBook) -> None:
        self.backwards = 0
        """Since the step began."""
        self.lengths: tuple[int, ...] = (1,)
        """The backward passes in each of the latest steps. They vary where optimizers take turns, as in a GAN."""
        self.is_stepped = False
        self.is_complete = False
        """Whether every call of this step has been seen, and it is to be noted."""
        self._book = book
        self._calls: list[str] = []
        self.subject = self._location = ""
        self._step = 0
        self._has_scheduler = self._has_closed = False

    @property
    def is_step_due(self) -> bool:
        return not self.is_stepped and self.backwards in self.lengths

    def add(self, call: str) -> None:
        calls = self._calls
        if len(calls) < _MOST_CALLS and (call == "scheduler" or not calls or calls[-1] != call):
            calls.append(call)

    def backward(self) -> None:
        if not self._calls or self._calls[-1] != "backward":
            self._calls = [*[call for call in self._calls if call != "zero"][-8:], "backward"]

    def step(self, subject: str, location: str, has_scheduler: bool) -> None:
        if not self.is_stepped:
            self.subject, self._location, self._step = subject, location, self._book.step
        self._has_scheduler = has_scheduler or (self.is_stepped and self._has_scheduler)
        self.is_stepped = True
        self.add("step")

    def close(self, processes: int, batches_an_epoch: int | None) -> bool:
        """Note the step that has ended, if it is to be, and begin the next."""
        noted = self.is_complete and self.is_stepped and "backward" in self._calls
        if noted:
            self._note(processes, is_epoch=self.backwards == batches_an_epoch)
        self.lengths = (*self.lengths[-7:], self.backwards) if self._has_closed else (self.backwards,)
        self._has_closed = True
        self._calls, self.backwards, self.is_stepped, self.is_complete = [], 0, False, False
        return noted

    def _note(self, processes: int, is_epoch: bool) -> None:
        def note(kind: str, value: str, when: str = "") -> None:
            self._book.note(kind, value, self.subject, when, location=self._location, step=self._step)

        calls = self._calls
        before = calls[: calls.index("step")]
        since_backward = before[len(before) - before[::-1].index("backward") :] if "backward" in before else []
        note("backwards", "one" if self.backwards == 1 else "several")
        note("clip", "before" if "clip" in since_backward else "misplaced" if "clip" in calls else "never")
        note("zero", "between" if "zero" in since_backward else "outside")
        if "scaler" in calls and "clip" in since_backward:
            is_unscaled = "unscale" in since_backward[: since_backward.index("clip")]
            note("unscale", "first" if is_unscaled else "late", "a GradScaler is used with clipping")
        count = calls.count("scheduler")
        often = "once for each process" if count == processes > 1 else ("not", "once", "several")[min(count, 2)]
        if not (is_epoch and often == "once"):  # which could be once a step or once an epoch
            note("scheduler", often if self._has_scheduler else "absent")
        if count:
            note("scheduler_order", "before" if "scheduler" in before else "after")
