"""Finds the models, optimizers and schedulers in the process, which torch does not list anywhere."""

from __future__ import annotations

import gc
import time
import weakref
from itertools import chain, compress, repeat, starmap
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mlflow_doctor.collect.loop.values import is_a
from mlflow_doctor.collect.torch import compat

T = TypeVar("T")

_FREE_SCANS = 6
_FREE_SCANS_ON_STANDBY = 96
"""A rank without a run serves one run after another, each of which may scan."""
_SHARE_OF_TIME = 0.002


def instances_of(*bases: type) -> list[Any]:
    """Return the live instances of these classes and their subclasses. None may be an ABC, whose check is not in C."""
    # The list of every object is made, sifted and emptied within one call into C, so no other thread runs while we
    # hold it. It includes tuples that are still being built, and a second reference to one makes its builder raise
    # SystemError. Nor is `isinstance` used, since it runs the code of lazy proxies.
    box: list[list[Any]] = []
    make = map(box.append, starmap(gc.get_objects, [()]))
    is_wanted = map(issubclass, map(type, chain.from_iterable(box)), repeat(bases))
    sift = compress(chain.from_iterable(box), is_wanted)
    empty = map(list.clear, box)
    return list(chain(filter(None, make), sift, filter(None, empty)))


class Instances:
    """The latest scan, held weakly. It may list garbage, so nothing counts until the loop is seen to use it."""

    def __init__(self, on_standby: bool) -> None:
        self._free_scans = _FREE_SCANS
        if on_standby:
            self._free_scans = _FREE_SCANS_ON_STANDBY
        self._roots: list[weakref.ref[nn.Module]] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._schedulers: list[weakref.ref[LRScheduler]] = []
        self._not_before = 0.0

    def scan(self) -> bool:
        """Scan again, unless that has been done so often that it would cost the run time. Return whether it was."""
        began = time.perf_counter()
        if self._free_scans <= 0 and began < self._not_before:
            return False
        found = instances_of(nn.Module, Optimizer, LRScheduler)
        modules = [instance for instance in found if is_a(instance, nn.Module)]
        inner = {id(child) for module in modules for _, child in compat.children(module)}
        self._roots = [weakref.ref(module) for module in modules if id(module) not in inner]
        self._optimizers = [weakref.ref(instance) for instance in found if is_a(instance, Optimizer)]
        self._schedulers = [weakref.ref(instance) for instance in found if is_a(instance, LRScheduler)]
        self._free_scans -= 1
        self._not_before = began + (time.perf_counter() - began) / _SHARE_OF_TIME
        return True

    def roots(self) -> list[nn.Module]:
        """Return the modules that are no part of another."""
        return _alive(self._roots)

    def optimizers(self) -> list[Optimizer]:
        """Return those whose steps we would see."""
        return list(filter(compat.has_step_hooks, _alive(self._optimizers)))

    def schedulers(self) -> list[LRScheduler]:
        return _alive(self._schedulers)


def _alive(references: list[weakref.ref[T]]) -> list[T]:
    instances = [reference() for reference in references]
    return [instance for instance in instances if instance is not None]
