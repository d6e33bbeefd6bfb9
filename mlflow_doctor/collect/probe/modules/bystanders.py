"""Tells a module that is cut off from the loss from one that is simply not used: does it run, and is its loss
added to the total as a plain number?

A profile function sees that for one forward pass without touching the model. It is only set when some parameter has
had no gradient for several steps, and never over a profiler of the user's or with compiled code about.
"""

from __future__ import annotations

import contextlib
import math
import re
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from mlflow_doctor.collect.probe.attach.wrapping import never_compiled
from mlflow_doctor.collect.probe.autograd.graph import Graph
from mlflow_doctor.collect.probe.modules.models import Parameter
from mlflow_doctor.collect.probe.tensors import readable, unnoticed

_SAMPLES_WITHOUT_GRADIENT = 3
_MOST_EVENTS = 100_000
_MOST_LOOKS = 4
_MOST_LOSSES = 16
_FUNCTIONAL = vars(torch.nn.functional)
_LOSS = re.compile(r"_loss$|cross_entropy|^kl_div$")


class BystanderWatch:
    def __init__(self) -> None:
        self._suspects: list[Parameter] = []
        self._ran: set[int] = set()
        self._losses: list[tuple[Any, set[int]]] = []
        """What each loss function returned, detached, with the ids of the parameters behind it."""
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
            elif event == "return" and frame.f_globals is _FUNCTIONAL and _LOSS.search(frame.f_code.co_name):
                with contextlib.suppress(Exception):  # an exception here would be raised in the user's code
                    unnoticed(self._note_loss, argument, frame.f_back)

        self._profile = never_compiled(profile)
        sys.setprofile(profile)

    def _note_loss(self, loss: Any, caller: Any) -> None:
        is_wanted = caller.f_globals is not _FUNCTIONAL and len(self._losses) < _MOST_LOSSES
        if is_wanted and readable(loss) is loss and not loss.dim():
            self._losses.append((loss.detach(), {id(tensor) for tensor, _ in Graph([loss]).parameters()}))

    def at_backward(self, roots: Sequence[Any]) -> None:
        """A loss that is only logged, or that starts in a later epoch, leaves no trace in the total."""
        losses = self._losses
        self.end()
        if not losses or len(roots) != 1 or readable(roots[0]) is None or roots[0].numel() != 1:
            return
        suspects = {id(each.tensor()) for each in self._suspects}
        rest = float(roots[0]) - sum(float(loss) for loss, behind in losses if suspects.isdisjoint(behind))
        for loss, behind in losses:
            if not suspects.isdisjoint(behind) and _is_round_multiple(rest, float(loss)):
                self._scored |= behind

    def end(self) -> None:
        if self._profile is not None and sys.getprofile() is self._profile:
            sys.setprofile(None)
        self._profile, self._losses = None, []

    def settle(self) -> None:
        """After the step. A module that ran and got a gradient this time, as an expert may, was not cut off."""
        self.end()
        for each in self._suspects:
            each.ran |= each.state == "no-gradient" and id(each.owner and each.owner()) in self._ran
            each.scored |= each.ran and id(each.tensor()) in self._scored
        self._suspects = []


def _is_round_multiple(term: float, loss: float) -> bool:
    """As by a weight that somebody typed."""
    weight = term / loss if loss else 0.0
    return weight >= 0.01 and math.isclose(weight, float(f"{weight:.2g}"), rel_tol=1e-4)


def _has_learner_below(record: Parameter, learners: Sequence[Parameter]) -> bool:
    module = record.name[: record.name.rfind(".") + 1]
    return any(each.model is record.model and each.name.startswith(module) for each in learners)
