"""Works out which models take part in the loop, from the parameters that backward and the optimizers use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from mlflow_doctor.collect.probe.attach.weak_tensors import WeakTensor
from mlflow_doctor.collect.probe.modules.census import Census, descendants, has_ancestor, own_parameters
from mlflow_doctor.collect.probe.modules.models import Model, Parameter, unwrapped
from mlflow_doctor.collect.probe.tensors import checksum, readable, sample

_MOST_MODELS = 64
_MOST_DEAD_MODELS = 4
_MOST_DEAD_TENSORS = 64
_SHARDERS = ("FullyShardedDataParallel", "FSDPModule")


class Cast:
    def __init__(self, is_frugal: bool) -> None:
        self.census = Census(is_frugal)
        self.models: list[Model] = []
        self.loose: list[Parameter] = []
        """Tensors that are trained, or have a gradient, and belong to none of the models."""
        self.is_sharded = False
        """FSDP puts other tensors in a model while it runs, so parameters are then met only at a step."""
        self.has_scanned = False
        self._known: dict[int, Parameter] = {}
        self._first_label: str | None = None

    def find(self, tensor: Any) -> Parameter | None:
        record = self._known.get(id(tensor))
        return record if record is not None and record.tensor() is tensor else None

    def parameters(self) -> list[Parameter]:
        return [record for model in self.models for record in model.parameters] + self.loose

    def living(self) -> list[Model]:
        return [model for model in self.models if model.root() is not None]

    def meet(self, tensors: Sequence[Any], at_step: bool) -> None:
        """Give each of these tensors a record, and take in the models that they belong to."""
        strangers = {id(each): each for each in tensors if self.find(each) is None}
        if not strangers and self.has_scanned:
            return
        if not at_step and self.is_sharded:
            return
        self._forget_the_dead()
        for model in self.living():
            self._survey(model)
        self._adopt_owners(strangers, at_step)
        is_placed = all(self.find(each) or not isinstance(each, torch.nn.Parameter) for each in strangers.values())
        searched = is_placed and self.has_scanned
        if not searched and self.census.scan():
            searched = self.has_scanned = True
            self._adopt_owners(strangers, at_step)
        if at_step or (searched and not self.is_sharded):
            for tensor in strangers.values():
                if self.find(tensor) is None:
                    self._known[id(tensor)] = record = Parameter.of(tensor)
                    self.loose.append(record)

    def _survey(self, model: Model) -> None:
        before = model.parameters
        model.survey(self._known)
        self.loose = [record for record in dict.fromkeys(self.loose + before) if record.model is None]

    def _adopt_owners(self, strangers: dict[int, Any], at_step: bool) -> None:
        wanted = {key for key, tensor in strangers.items() if self.find(tensor) is None}
        if not wanted:
            return
        trees = [(root, _tensors(root)) for root in self.census.roots()]
        owners = [(root, held) for root, held in trees if not wanted.isdisjoint(held)]
        if not at_step and torch.distributed.is_available() and torch.distributed.is_initialized():
            suspects = owners if wanted <= {key for _, held in owners for key in held} else trees
            self.is_sharded |= any(_is_sharded(root) for root, _ in suspects)
            if self.is_sharded:
                return
        for root, held in sorted(owners, key=lambda tree: -len(tree[1])):  # a slice of a model is a root too
            if not wanted.isdisjoint(held) and len(self.models) < _MOST_MODELS:
                wanted -= held.keys()
                model = self._adopt(unwrapped(root))
                model.is_sharded = _is_sharded(root)
                self.is_sharded |= model.is_sharded
                for wrapper, _ in owners:
                    _note_parallelism(model, wrapper)
                model.twins = _twins(held, (other for _, other in trees))

    def _adopt(self, root: Any) -> Model:
        model = Model(root, self._first_label)
        self._first_label = self._first_label or model.label
        self._survey(model)
        for other in self.models:  # a new model may be built around one that we know
            other.parameters = [record for record in other.parameters if record.model is other]
        self.models = [*(other for other in self.models if other.parameters), model]
        return model

    def _forget_the_dead(self) -> None:
        dead = [model for model in self.models if model.root() is None][:-_MOST_DEAD_MODELS]
        self.models = [model for model in self.models if model not in dead]
        gone = set([record for record in self.loose if record.tensor() is None][:-_MOST_DEAD_TENSORS])
        self.loose = [record for record in self.loose if record not in gone]
        self._known = {key: record for key, record in self._known.items() if record.tensor() is not None}


def _tensors(root: Any) -> dict[int, Any]:
    return {id(tensor): tensor for _, module in descendants(root) for _, tensor in own_parameters(module)}


def _is_sharded(root: Any) -> bool:
    return any(has_ancestor(module, *_SHARDERS) for _, module in descendants(root))


def _twins(held: dict[int, Any], others: Iterable[dict[int, Any]]) -> list[tuple[WeakTensor, int]]:
    def shapes(tensors: dict[int, Any]) -> list[Any]:
        return [None if torch.nn.parameter.is_lazy(each) else each.shape for each in tensors.values()]

    copies = [other for other in others if len(other) == len(held) and other.keys() != held.keys()]
    lasts = [list(other.values())[-1] for other in copies if shapes(other) == shapes(held)]
    lasts = [each for each in lasts if readable(each) is each][:8]
    return [(WeakTensor(each), checksum(row)) for each, row in zip(lasts, sample(lasts), strict=True)]


def _note_parallelism(model: Model, root: Any) -> None:
    """Which ranks hold the model for the sake of other data, and which parameters they promise to keep equal."""
    for _, module in descendants(root):
        if has_ancestor(module, "DistributedDataParallel"):
            inside = _tensors(module)
            mine = [record for record in model.parameters if id(record.tensor()) in inside]
            if mine:
                model.peers = _ranks(module.process_group)
                ignored = tuple(getattr(module, "parameters_to_ignore", ()))
                if not _lets_replicas_drift(module):
                    model.replicated |= {record.position for record in mine if not record.name.endswith(ignored)}
        elif has_ancestor(module, "FullyShardedDataParallel") and not model.peers:
            model.peers = _ranks(module.process_group)
        elif has_ancestor(module, "FSDPModule") and not model.peers:
            mesh = getattr(next(iter(_tensors(module).values()), None), "device_mesh", None)
            model.peers = _ranks(mesh.get_group()) if mesh is not None and mesh.ndim == 1 else []


def _ranks(group: Any) -> list[int]:
    try:
        return list(torch.distributed.get_process_group_ranks(group))
    except (KeyError, ValueError, RuntimeError):  # the group has been destroyed
        return []


def _lets_replicas_drift(wrapper: Any) -> bool:
    """Local SGD averages only now and then, and under `Join` ranks take different numbers of steps."""
    hooks = " ".join(getattr(hook, "__name__", "") for hook, _ in getattr(wrapper, "_comm_hooks", ()))
    joins = getattr(getattr(wrapper, "_join_config", None), "enable", False)
    return bool(joins) or "localsgd" in hooks.lower().replace("_", "")
