"""Tells a module that is cut off from the loss from one that is simply not used: does it run?

A profile function sees that for one forward pass without touching the model. It is only set when some parameter has
had no gradient for several steps, and never over a profiler of the user's or with compiled code about.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from mlflow_doctor.collect.probe.models import Parameter
from mlflow_doctor.collect.probe.wrapping import never_compiled

_SAMPLES_WITHOUT_GRADIENT = 3
_MOST_EVENTS = 100_000
_MOST_LOOKS = 4


class BystanderWatch:
    def __init__(self) -> None:
        self._suspects: list[Parameter] = []
        self._ran: set[int] = set()
        self._looks = 0
        self._profile: Any = None

    def begin(self, records: Sequence[Parameter]) -> None:
        suspects = [each for each in records if each.state == "no-gradient" and each.owner is not None]
        is_due = any(each.streak == _SAMPLES_WITHOUT_GRADIENT for each in suspects)
        if not is_due or self._looks >= _MOST_LOOKS or sys.getprofile() is not None:
            return
        self._looks += 1
        # A container runs for the sake of its other parts, so a spare token or scale on it proves nothing.
        learners = [each.name for each in records if each.state == "updated"]
        suspects = [each for each in suspects if not _has_learner_below(each, learners)]
        self._suspects, self._ran = suspects, set()
        wanted, ran, events = {id(each.owner and each.owner()) for each in suspects}, self._ran, _MOST_EVENTS
        call = torch.nn.Module._call_impl.__code__

        def profile(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal events
            events -= 1
            if events < 0:
                sys.setprofile(None)
            elif event == "call" and frame.f_code is call:
                module = frame.f_locals["self"]
                if id(module) in wanted and module.training:
                    ran.add(id(module))

        self._profile = never_compiled(profile)
        sys.setprofile(profile)

    def end(self) -> None:
        if self._profile is not None and sys.getprofile() is self._profile:
            sys.setprofile(None)
        self._profile = None

    def settle(self) -> None:
        """After the step. A module that ran and got a gradient this time, as an expert may, was not cut off."""
        self.end()
        for each in self._suspects:
            each.ran |= each.state == "no-gradient" and id(each.owner and each.owner()) in self._ran
        self._suspects = []


def _has_learner_below(record: Parameter, learners: Sequence[str]) -> bool:
    module = record.name[: record.name.rfind(".") + 1]
    return any(name.startswith(module) for name in learners)
