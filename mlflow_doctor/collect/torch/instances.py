"""Finds the models, optimizers and schedulers in the process, which torch does not list anywhere."""

from __future__ import annotations

import gc
import time
import weakref
from collections.abc import Iterator
from itertools import chain, compress, repeat, starmap
from typing import Any

import torch

from mlflow_doctor.collect.torch.compat import children

_FREE_SCANS = 6
_SHARE_OF_TIME = 0.002


def instances_of(*bases: type) -> list[Any]:
    """The live instances of these classes and their subclasses. None may be an ABC, whose check is not in C."""
    # The list of every object is made, sifted and emptied within one call into C, so no other thread runs while we
    # hold it. It includes tuples that are still being built, and a second reference to one makes its builder raise
    # SystemError. Nor is `isinstance` used, since it runs the code of lazy proxies.
    box: list[list[Any]] = []
    make = map(box.append, starmap(gc.get_objects, [()]))
    is_wanted = map(issubclass, map(type, chain.from_iterable(box)), repeat(bases))
    sift, empty = compress(chain.from_iterable(box), is_wanted), map(list.clear, box)
    return list(chain(filter(None, make), sift, filter(None, empty)))


def subclasses(base: type) -> Iterator[Any]:
    yield base
    direct: list[type] = type.__subclasses__(base)
    for child in direct:
        yield from subclasses(child)


def descendants(module: Any) -> Iterator[tuple[str, Any]]:
    """The module and all below it, each once, in the order of their definition."""
    seen, stack = set(), [("", module)]
    while stack:
        path, each = stack.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield path, each
            stack += [(f"{path}.{name}" if path else name, child) for name, child in reversed(children(each))]


class Instances:
    """The latest scan, held weakly. It may list garbage, so nothing counts until the loop is seen to use it."""

    def __init__(self, on_standby: bool) -> None:
        """A rank without a run serves one run after another, each of which may scan, so it is allowed more."""
        self._free_scans = _FREE_SCANS * (16 if on_standby else 1)
        self._roots: list[weakref.ref[Any]] = []
        self._optimizers: list[weakref.ref[Any]] = []
        self._schedulers: list[weakref.ref[Any]] = []
        self._scans = 0
        self._not_before = 0.0

    def scan(self) -> bool:
        """Scan again, unless that has been done so often that it would cost the run time."""
        began = time.perf_counter()
        if self._scans >= self._free_scans and began < self._not_before:
            return False
        module, optimizer, scheduler = torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
        found = instances_of(module, optimizer, scheduler)
        modules = [each for each in found if issubclass(type(each), module)]
        below = {id(child) for each in modules for _, child in children(each)}
        self._roots = [weakref.ref(each) for each in modules if id(each) not in below]
        self._optimizers = [weakref.ref(each) for each in found if issubclass(type(each), optimizer)]
        self._schedulers = [weakref.ref(each) for each in found if issubclass(type(each), scheduler)]
        self._scans += 1
        self._not_before = began + (time.perf_counter() - began) / _SHARE_OF_TIME
        return True

    def roots(self) -> list[Any]:
        return _alive(self._roots)

    def optimizers(self) -> list[Any]:
        """Those whose steps we would see. The wrappers of Accelerate and Lightning are not among them."""
        found = _alive(self._optimizers)
        return [each for each in found if "param_groups" in vars(each) and hasattr(type(each).step, "hooked")]

    def schedulers(self) -> list[Any]:
        return _alive(self._schedulers)


def _alive(references: list[weakref.ref[Any]]) -> list[Any]:
    return [each for reference in references if (each := reference()) is not None]
