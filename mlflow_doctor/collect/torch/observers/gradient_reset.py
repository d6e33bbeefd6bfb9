"""Observes whether gradients are cleared between one update and the next."""

from __future__ import annotations

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.loop.values import spread
from mlflow_doctor.collect.torch.gradients import gradient_norms
from mlflow_doctor.collect.torch.loop import SAMPLED_A_STEP, TorchObserver
from mlflow_doctor.collect.torch.models import Parameter, weights_checksum
from mlflow_doctor.collect.torch.tensors import GradientMark
from mlflow_doctor.core.evidence.questions import BY_HAND, GRADIENT_RESET, Reset

_FEW = 8
_FOLLOWED_BY_HAND = 10


class GradientReset(TorchObserver):
    measures = (GRADIENT_RESET,)

    def __init__(self) -> None:
        super().__init__()
        self._followed: set[Parameter] = set()
        self._uncleared: dict[Parameter, GradientMark] = {}
        """Gradients that a step has used, and that nothing has cleared since."""
        self._added_to: set[Parameter] = set()
        self._checksums: dict[Parameter, int] = {}

    @listen(events.StepFinished)
    def follow(self, event: events.StepFinished) -> None:
        records = self.loop.known(event.optimizer).records()
        self._added_to.difference_update(records)
        self._followed.update(records)
        for record in records:
            if (gradient := record.gradient()) is None:
                self._uncleared.pop(record, None)
            else:
                self._uncleared[record] = GradientMark(gradient)

    @listen(events.BackwardStarted)
    def forget_cleared(self, event: events.BackwardStarted) -> None:
        same = [record for record, mark in self._uncleared.items() if mark.is_untouched(record.gradient())]
        # `grad.data.zero_()` leaves no trace but the values.
        self._uncleared = {record: self._uncleared[record] for record, norm in gradient_norms(same).items() if norm}
        if not self.loop.step and self.loop.backwards <= _FOLLOWED_BY_HAND:
            self._follow_updates_by_hand()

    @listen(events.BackwardFinished)
    def note_additions(self, event: events.BackwardFinished) -> None:
        for record, mark in self._uncleared.items():
            if mark.is_same(gradient := record.gradient()) and not mark.is_untouched(gradient):
                self._uncleared[record] = GradientMark(gradient)
                self._added_to.add(record)

    @listen(events.GradientsReady)
    def count_step(self, event: events.GradientsReady) -> None:
        known, received = self.loop.known(event.optimizer), self.loop.gradients.received
        followed = [each for each in known.records() if each in self._followed and each in received]
        if self.loop.backwards_in_step <= SAMPLED_A_STEP:
            added_to = [each for each in followed if each in self._added_to and each in self._uncleared]
            carried = [each for each in added_to if self._uncleared[each].is_same(each.gradient())]
            self._count(known.subject, known.location, carried, followed)

    @listen(events.SamplingInterrupted)
    def drop(self, event: events.SamplingInterrupted) -> None:
        self._followed, self._uncleared, self._added_to = set(), {}, set()

    def _follow_updates_by_hand(self) -> None:
        """With no optimizer, an update shows as weights that have changed between two backward passes."""
        records = spread(
            [each for each in self.loop.registry.parameters() if each.used_at and not each.optimizer], _FEW
        )
        earlier, self._checksums = self._checksums, {each: weights_checksum([each]) for each in records}
        moved = [each for each in records if earlier.get(each) not in (None, self._checksums[each])]
        carried = [each for each, norm in gradient_norms(moved).items() if norm]
        self._count(BY_HAND, self.loop.user_line(), carried if carried == moved else [], moved)
        if carried and self.loop.backwards == _FOLLOWED_BY_HAND:
            self.loop.request_check()

    def _count(self, subject: str, location: str, carried: list[Parameter], followed: list[Parameter]) -> None:
        if carried:
            names = [each.name for each in carried]
            self.count(
                GRADIENT_RESET, Reset.CARRIED_OVER, subject, names=names, location=location, carried=len(carried),
                followed=len(followed),
            )  # fmt: skip
        elif followed:
            self.count(GRADIENT_RESET, Reset.CLEARED, subject)
