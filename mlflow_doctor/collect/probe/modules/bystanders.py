"""Tells a module that is cut off from the loss from one that is simply not used: does it run, and is a loss
computed from what it returns?

A profile function sees that for one forward pass without touching the model. It is only set when some parameter has
had no gradient for several steps, and never over a profiler of the user's or with compiled code about.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from mlflow_doctor.collect.probe.attach.wrapping import never_compiled
from mlflow_doctor.collect.probe.autograd.graph import Graph
from mlflow_doctor.collect.probe.modules.models import Parameter

_SAMPLES_WITHOUT_GRADIENT = 3
_MOST_EVENTS = 100_000
_MOST_LOOKS = 4
_FUNCTIONAL = vars(torch.nn.functional)
_LOSS = re.compile(r"_loss$|cross_entropy|^kl_div$")


class BystanderWatch:
    def __init__(self) -> None:
        self._suspects: list[Parameter] = []
        self._ran: set[int] = set()
        self._scored: set[int] = set()
        self._looks = 0
        self._profile: Any = None

    def begin(self, records: Sequence[Parameter]) -> None:
        suspects = [each for each in records if each.state == "no-gradient" and each.owner is not None]
        is_due = any(each.streak == _SAMPLES_WITHOUT_GRADIENT for each in suspects)
        if not is_due or self._looks >= _MOST_LOOKS or sys.getprofile() is not None:
            return
        self._looks += 1
        # A container runs for the sake of its other parts, so a spare token or scale on it proves nothing.
        learners = [each for each in records if each.state == "updated"]
        suspects = [each for each in suspects if not _has_learner_below(each, learners)]
        self._suspects, self._ran, self._scored = suspects, set(), set()
        wanted, ran, events = {id(each.owner and each.owner()) for each in suspects}, self._ran, _MOST_EVENTS
        call, scored = torch.nn.Module._call_impl.__code__, self._scored

        def profile(frame: FrameType, event: str, argument: Any) -> None:
            nonlocal events
            events -= 1
            if events < 0:
                sys.setprofile(None)
            elif event == "call" and frame.f_code is call:
                module = frame.f_locals["self"]
                if id(module) in wanted and module.training:
                    ran.add(id(module))
            elif event == "return" and ran and frame.f_globals is _FUNCTIONAL and _LOSS.search(frame.f_code.co_name):
                with contextlib.suppress(Exception):  # an exception here would be raised in the user's code
                    scored.update(id(tensor) for tensor, _ in Graph([argument]).parameters())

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
            each.scored |= each.ran and id(each.tensor()) in self._scored
        self._suspects = []


def _has_learner_below(record: Parameter, learners: Sequence[Parameter]) -> bool:
    module = record.name[: record.name.rfind(".") + 1]
    return any(each.model is record.model and each.name.startswith(module) for each in learners)
