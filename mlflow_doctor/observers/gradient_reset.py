"""Observes whether gradients are cleared between one update and the next."""

from __future__ import annotations

from mlflow_doctor import events
from mlflow_doctor.core.evidence.questions import BY_HAND, GRADIENT_RESET, Reset
from mlflow_doctor.observing import (
    GradientMark,
    LoopObserver,
    ParameterRecord,
    gradient_norms,
    listen,
    spread,
    weights_checksum,
)

_FEW_PARAMETERS = 8
_FOLLOWED_BY_HAND = 10
"""The backward passes for which updates by hand are followed."""


class GradientReset(LoopObserver):
    """Counts the steps whose gradients were added to those that the last step had used."""

    measures = (GRADIENT_RESET,)

    def __init__(self) -> None:
        self._followed: set[ParameterRecord] = set()
        self._uncleared: dict[ParameterRecord, GradientMark] = {}
        """The gradients that a step has used, and that nothing has cleared since."""
        self._added_to: set[ParameterRecord] = set()
        self._checksums: dict[ParameterRecord, int] = {}

    @listen(events.StepFinished)
    def follow(self, event: events.StepFinished) -> None:
        parameters = self.loop.optimizer(event.optimizer).parameters
        self._added_to.difference_update(parameters)
        self._followed.update(parameters)
        for parameter in parameters:
            gradient = parameter.gradient()
            if gradient is None:
                self._uncleared.pop(parameter, None)
            else:
                self._uncleared[parameter] = GradientMark(gradient)

    @listen(events.BackwardStarted)
    def forget_cleared(self, event: events.BackwardStarted) -> None:
        untouched = [
            parameter for parameter, mark in self._uncleared.items() if mark.is_untouched(parameter.gradient())
        ]
        # `grad.data.zero_()` leaves no trace but the values.
        self._uncleared = {parameter: self._uncleared[parameter] for parameter in _with_gradient(untouched)}
        if not self.loop.step and self.loop.backwards <= _FOLLOWED_BY_HAND:
            self._follow_updates_by_hand()

    @listen(events.BackwardFinished)
    def note_additions(self, event: events.BackwardFinished) -> None:
        for parameter, mark in self._uncleared.items():
            gradient = parameter.gradient()
            if mark.is_same(gradient) and not mark.is_untouched(gradient):
                self._uncleared[parameter] = GradientMark(gradient)
                self._added_to.add(parameter)

    @listen(events.GradientsReady)
    def count_step(self, event: events.GradientsReady) -> None:
        if self.loop.backwards_in_step > events.SAMPLED_A_STEP:
            return
        optimizer = self.loop.optimizer(event.optimizer)
        received = self.loop.gradients.received
        followed = [
            parameter for parameter in optimizer.parameters if parameter in self._followed and parameter in received
        ]
        carried = list(filter(self._is_carried_over, followed))
        self._count(optimizer.subject, optimizer.location, carried, followed)

    @listen(events.SamplingInterrupted)
    def drop(self, event: events.SamplingInterrupted) -> None:
        self._followed = set()
        self._uncleared = {}
        self._added_to = set()

    def _is_carried_over(self, parameter: ParameterRecord) -> bool:
        mark = self._uncleared.get(parameter)
        return parameter in self._added_to and mark is not None and mark.is_same(parameter.gradient())

    def _follow_updates_by_hand(self) -> None:
        """Count an update with no optimizer, which shows as weights that changed between two backward passes."""
        unheld = [parameter for parameter in self.loop.parameters() if parameter.used_at and not parameter.optimizer]
        earlier = self._checksums
        self._checksums = {parameter: weights_checksum([parameter]) for parameter in spread(unheld, _FEW_PARAMETERS)}
        moved = [parameter for parameter, now in self._checksums.items() if earlier.get(parameter, now) != now]
        carried = _with_gradient(moved)
        if carried and self.loop.backwards == _FOLLOWED_BY_HAND:
            self.loop.request_check()
        if carried != moved:
            carried = []
        self._count(BY_HAND, self.loop.user_line(), carried, moved)

    def _count(
        self, subject: str, location: str, carried: list[ParameterRecord], followed: list[ParameterRecord]
    ) -> None:
        if carried:
            self.count(
                GRADIENT_RESET,
                Reset.CARRIED_OVER,
                subject,
                names=[parameter.name for parameter in carried],
                location=location,
                carried=len(carried),
                followed=len(followed),
            )
        elif followed:
            self.count(GRADIENT_RESET, Reset.CLEARED, subject)


def _with_gradient(parameters: list[ParameterRecord]) -> list[ParameterRecord]:
    """Return those that have a gradient which is not all 0."""
    return [parameter for parameter, norm in gradient_norms(parameters).items() if norm]
