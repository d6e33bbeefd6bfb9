"""Works out which models take part in the loop, from the parameters that backward and the optimizers use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from mlflow_doctor.collect.loop.values import WeakTensor, has_base
from mlflow_doctor.collect.torch.compat import is_compiled, is_parameter, lets_replicas_differ, own_parameters
from mlflow_doctor.collect.torch.instances import Instances, descendants
from mlflow_doctor.collect.torch.models import MOST_FOLLOWED, Model, Parameter, unwrapped
from mlflow_doctor.collect.torch.tensors import checksum, readable, sample
from mlflow_doctor.core.signals import reraise_if_from_signal

_MOST_MODELS = 64
_MOST_DEAD_MODELS = 4
_MOST_DEAD_TENSORS = 64
_SHARDERS = ("FullyShardedDataParallel", "FSDPModule")


class ModelRegistry:
    def __init__(self, on_standby: bool) -> None:
        self.instances = Instances(on_standby)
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
        return record if record is not None and tensor is not None and record.tensor() is tensor else None

    def parameters(self) -> list[Parameter]:
        """Those that are followed."""
        return [record for model in self.models for record in model.parameters] + self.loose[:MOST_FOLLOWED]

    def parameter_count(self) -> int:
        return sum(model.size for model in self.models) + sum(record.size for record in self.loose)

    def name_of(self, tensor: Any) -> str:
        record = self.find(tensor)
        return "" if record is None else record.name

    def trained(self) -> list[Model]:
        return [model for model in self.models if model.is_trained and model.root() is not None]

    def living(self) -> list[Model]:
        return [model for model in self.models if model.root() is not None]

    def meet(self, tensors: Sequence[Any], at_step: bool) -> None:
        """Give each of these tensors a record, and take in the models that they belong to."""
        unknown = {id(each): each for each in tensors if self.find(each) is None}
        if not unknown and self.has_scanned:
            return
        if not at_step and self.is_sharded:
            return
        self._forget_deleted()
        for model in self.living():
            self._survey(model)
        self._adopt_owners(unknown, at_step)
        is_placed = all(self.find(each) or not is_parameter(each) for each in unknown.values())
        searched = is_placed and self.has_scanned
        if not searched and self.instances.scan():
            searched = self.has_scanned = True
            self._adopt_owners(unknown, at_step)
        if at_step or (searched and not self.is_sharded):
            for tensor in unknown.values():
                if self.find(tensor) is None:
                    self._known[id(tensor)] = record = Parameter.of(tensor)
                    record.is_followed = len(self.loose) < MOST_FOLLOWED
                    self.loose.append(record)

    def _survey(self, model: Model) -> None:
        before = model.parameters
        model.survey(self._known)
        self.loose = [record for record in dict.fromkeys(self.loose + before) if record.model is None]

    def _adopt_owners(self, unknown: dict[int, Any], at_step: bool) -> None:
        wanted = {key for key, tensor in unknown.items() if self.find(tensor) is None}
        if not wanted:
            return
        trees = [(root, _tensors(root)) for root in self.instances.roots()]
        owners = [(root, held) for root, held in trees if not wanted.isdisjoint(held)]
        if not at_step and torch.distributed.is_available() and torch.distributed.is_initialized():
            suspects = owners if wanted <= {key for _, held in owners for key in held} else trees
            self.is_sharded |= any(_is_sharded(root) for root, _ in suspects)
            if self.is_sharded:
                return
        for root, held in sorted(owners, key=lambda tree: -len(tree[1])):  # A slice of a model is a root too.
            if not wanted.isdisjoint(held) and len(self.models) < _MOST_MODELS:
                wanted -= held.keys()
                model = self._adopt(unwrapped(root))
                model.is_compiled = any(is_compiled(each) for tree, _ in owners for _, each in descendants(tree))
                model.is_sharded = _is_sharded(root)
                self.is_sharded |= model.is_sharded
                for wrapper, _ in owners:
                    _note_parallelism(model, wrapper)
                model.copies = _copies(held, (other for _, other in trees))

    def _adopt(self, root: Any) -> Model:
        model = Model(root, self._first_label)
        self._first_label = self._first_label or model.label
        self._survey(model)
        for other in self.models:  # A new model may be built around one that we know.
            other.parameters = [record for record in other.parameters if record.model is other]
        self.models = [*(other for other in self.models if other.parameters), model]
        return model

    def _forget_deleted(self) -> None:
        dead = [model for model in self.models if model.root() is None][:-_MOST_DEAD_MODELS]
        self.models = [model for model in self.models if model not in dead]
        gone = set([record for record in self.loose if record.tensor() is None][:-_MOST_DEAD_TENSORS])
        self.loose = [record for record in self.loose if record not in gone]
        self._known = {key: record for key, record in self._known.items() if record.tensor() is not None}


def _tensors(root: Any) -> dict[int, Any]:
    return {id(tensor): tensor for _, module in descendants(root) for _, tensor in own_parameters(module)}


def _is_sharded(root: Any) -> bool:
    return any(has_base(module, *_SHARDERS) for _, module in descendants(root))


def _copies(held: dict[int, Any], others: Iterable[dict[int, Any]]) -> list[tuple[WeakTensor, int]]:
    def shapes(tensors: dict[int, Any]) -> list[Any]:
        return [None if torch.nn.parameter.is_lazy(each) else each.shape for each in tensors.values()]

    copies = [other for other in others if len(other) == len(held) and other.keys() != held.keys()]
    lasts = [list(other.values())[-1] for other in copies if shapes(other) == shapes(held)]
    lasts = [each for each in lasts if readable(each) is each][:8]
    return [(WeakTensor(each), checksum(row)) for each, row in zip(lasts, sample(lasts), strict=True)]


def _note_parallelism(model: Model, root: Any) -> None:
    """Which ranks hold the model for the sake of other data, and which parameters they promise to keep equal."""
    for _, module in descendants(root):
        if has_base(module, "DistributedDataParallel"):
            inside = _tensors(module)
            mine = [record for record in model.parameters if id(record.tensor()) in inside]
            if mine:
                model.peers = _ranks(module.process_group)
                ignored = tuple(getattr(module, "parameters_to_ignore", ()))
                if not lets_replicas_differ(module):
                    model.replicated |= {record.position for record in mine if not record.name.endswith(ignored)}
        elif has_base(module, "FullyShardedDataParallel") and not model.peers:
            model.peers = _ranks(module.process_group)
        elif has_base(module, "FSDPModule") and not model.peers:
            mesh = getattr(next(iter(_tensors(module).values()), None), "device_mesh", None)
            model.peers = _ranks(mesh.get_group()) if mesh is not None and mesh.ndim == 1 else []


def _ranks(group: Any) -> list[int]:
    try:
        return list(torch.distributed.get_process_group_ranks(group))
    except (KeyError, ValueError, RuntimeError):  # The group has been destroyed.
        reraise_if_from_signal()
        return []
