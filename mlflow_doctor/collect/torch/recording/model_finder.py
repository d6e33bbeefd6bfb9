"""Works out which models take part in the loop, from the parameters that backward and the optimizers use."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mlflow_doctor.collect.loop.values import WeakTensor, has_base
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.probe import has_process_group
from mlflow_doctor.collect.torch.recording.instances import Instances
from mlflow_doctor.collect.torch.recording.survey import MOST_FOLLOWED, survey
from mlflow_doctor.collect.torch.records.training import ModelRecord, ParameterRecord
from mlflow_doctor.collect.torch.tensors import checksum, readable, sample
from mlflow_doctor.core.signals import reraise_if_from_signal

_MOST_MODELS = 64
_MOST_DEAD_MODELS = 4
_MOST_DEAD_TENSORS = 64
_MOST_COPIES = 8
_SHARDERS = ("FullyShardedDataParallel", "FSDPModule")


class _Tree(NamedTuple):
    """A module that is no part of another, and all its parameters by their ids."""

    root: nn.Module
    tensors: dict[int, Tensor]


class ModelFinder:
    """Keeps the records of a run's models and parameters."""

    def __init__(self, on_standby: bool) -> None:
        self.instances = Instances(on_standby)
        self.models: list[ModelRecord] = []
        """The last few that have been deleted are still among them."""
        self._loose: list[ParameterRecord] = []
        """Tensors that are trained, or have a gradient, and belong to none of the models."""
        self._is_sharded = False
        """FSDP puts other tensors in a model while it runs, so parameters are then met only at a step."""
        self._has_scanned = False
        self._known: dict[int, ParameterRecord] = {}
        self._first_label: str | None = None

    def find(self, tensor: Tensor | None) -> ParameterRecord | None:
        parameter = self._known.get(id(tensor))
        if parameter is None or tensor is None or parameter.tensor() is not tensor:
            return None
        return parameter

    def parameters(self) -> list[ParameterRecord]:
        """Return those that are followed."""
        return [parameter for model in self.models for parameter in model.parameters] + self._loose[:MOST_FOLLOWED]

    def parameter_count(self) -> int:
        return sum(model.size for model in self.models) + sum(parameter.size for parameter in self._loose)

    def living(self) -> list[ModelRecord]:
        return [model for model in self.models if model.root() is not None]

    def meet(self, tensors: Sequence[Tensor], at_step: bool) -> None:
        """Give each of these tensors a record, and take in the models that they belong to."""
        unknown = self._unknown(tensors)
        if (self._has_scanned and not unknown) or (self._is_sharded and not at_step):
            return
        self._forget_deleted()
        for model in self.living():
            self._survey(model)
        self._adopt_owners(unknown, at_step)

        has_searched = self._has_scanned and not any(map(compat.is_parameter, self._unknown(unknown)))
        if not has_searched and self.instances.scan():
            has_searched = True
            self._has_scanned = True
            self._adopt_owners(unknown, at_step)
        if at_step or (has_searched and not self._is_sharded):
            for tensor in self._unknown(unknown):
                parameter = ParameterRecord.of(tensor)
                parameter.is_followed = len(self._loose) < MOST_FOLLOWED
                self._known[id(tensor)] = parameter
                self._loose.append(parameter)

    def _unknown(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return list({id(tensor): tensor for tensor in tensors if self.find(tensor) is None}.values())

    def _survey(self, model: ModelRecord) -> None:
        earlier = model.parameters
        survey(model, self._known)
        self._loose = [parameter for parameter in dict.fromkeys(self._loose + earlier) if parameter.model is None]

    def _adopt_owners(self, tensors: Sequence[Tensor], at_step: bool) -> None:
        wanted = set(map(id, self._unknown(tensors)))
        if not wanted:
            return
        trees = [_Tree(root, _tensors(root)) for root in self.instances.roots()]
        owners = [tree for tree in trees if not wanted.isdisjoint(tree.tensors)]
        if not at_step and has_process_group():
            suspects = trees
            if wanted <= {key for owner in owners for key in owner.tensors}:
                suspects = owners
            self._is_sharded |= any(_is_sharded(tree.root) for tree in suspects)
            if self._is_sharded:
                return

        # A slice of a model is a root too, so the largest goes first.
        for tree in sorted(owners, key=lambda tree: -len(tree.tensors)):
            if wanted.isdisjoint(tree.tensors) or len(self.models) >= _MOST_MODELS:
                continue
            wanted -= tree.tensors.keys()
            model = self._adopt(_unwrapped(tree.root))
            model.is_compiled = any(_has_compiled_part(owner.root) for owner in owners)
            model.is_sharded = _is_sharded(tree.root)
            model.copies = _copies(tree, trees)
            self._is_sharded |= model.is_sharded
            for owner in owners:
                _note_parallelism(model, owner.root)

    def _adopt(self, root: nn.Module) -> ModelRecord:
        label = type(root).__name__
        self._first_label = self._first_label or label
        model = ModelRecord(weakref.ref(root), label, prefix="")
        if label != self._first_label:
            model.prefix = f"{label}:"
        self._survey(model)
        for other in self.models:  # A new model may be built around one that we know.
            other.parameters = [parameter for parameter in other.parameters if parameter.model is other]
        self.models = [*(other for other in self.models if other.parameters), model]
        return model

    def _forget_deleted(self) -> None:
        dead_models = [model for model in self.models if model.root() is None]
        self.models = [model for model in self.models if model not in dead_models[:-_MOST_DEAD_MODELS]]
        dead_tensors = [parameter for parameter in self._loose if parameter.tensor() is None]
        forgotten = set(dead_tensors[:-_MOST_DEAD_TENSORS])
        self._loose = [parameter for parameter in self._loose if parameter not in forgotten]
        self._known = {key: parameter for key, parameter in self._known.items() if parameter.tensor() is not None}


def _tensors(root: nn.Module) -> dict[int, Tensor]:
    modules = [module for _, module in compat.descendants(root)]
    return {id(tensor): tensor for module in modules for _, tensor in compat.own_parameters(module)}


def _unwrapped(module: nn.Module) -> nn.Module:
    """Return the model inside DDP, `torch.compile` and the like, whose names and mode are the user's."""
    children = compat.children(module)
    if len(children) != 1 or compat.own_parameters(module):
        return module
    field, child = children[0]
    if field not in compat.WRAPPER_FIELDS:
        return module
    return _unwrapped(child)


def _is_sharded(root: nn.Module) -> bool:
    return any(has_base(module, *_SHARDERS) for _, module in compat.descendants(root))


def _has_compiled_part(root: nn.Module) -> bool:
    return any(compat.is_compiled(module) for _, module in compat.descendants(root))


def _copies(original: _Tree, trees: list[_Tree]) -> list[tuple[WeakTensor, int]]:
    """Return the last parameter of each other tree with the same shapes, and its checksum."""
    shapes = _shapes(original)
    last_tensors = []
    for tree in trees:
        is_other = tree.tensors.keys() != original.tensors.keys()
        if is_other and len(tree.tensors) == len(shapes) and _shapes(tree) == shapes:
            last_tensors.append(list(tree.tensors.values())[-1])
    last_tensors = [tensor for tensor in last_tensors if readable(tensor) is tensor][:_MOST_COPIES]
    return [(WeakTensor(tensor), checksum(sample([tensor]))) for tensor in last_tensors]


def _shapes(tree: _Tree) -> list[torch.Size]:
    return [tensor.shape for tensor in tree.tensors.values() if not nn.parameter.is_lazy(tensor)]


def _note_parallelism(model: ModelRecord, root: nn.Module) -> None:
    """Note which ranks hold the model for the sake of other data, and which parameters they promise to keep equal."""
    for _, module in compat.descendants(root):
        if has_base(module, "DistributedDataParallel"):
            _note_replicas(model, module)
        elif has_base(module, "FullyShardedDataParallel") and not model.peers:
            model.peers = _ranks(module.process_group)
        elif has_base(module, "FSDPModule") and not model.peers:
            first_tensor = next(iter(_tensors(module).values()), None)
            mesh = getattr(first_tensor, "device_mesh", None)
            if mesh is not None and mesh.ndim == 1:
                model.peers = _ranks(mesh.get_group())


def _note_replicas(model: ModelRecord, wrapper: nn.parallel.DistributedDataParallel) -> None:
    inside = _tensors(wrapper)
    wrapped = [parameter for parameter in model.parameters if id(parameter.tensor()) in inside]
    if not wrapped:
        return
    model.peers = _ranks(wrapper.process_group)
    ignored = tuple(getattr(wrapper, "parameters_to_ignore", ()))
    if not compat.lets_replicas_differ(wrapper):
        model.replicated |= {parameter.position for parameter in wrapped if not parameter.name.endswith(ignored)}


def _ranks(group: dist.ProcessGroup) -> list[int]:
    try:
        return list(dist.get_process_group_ranks(group))
    except (KeyError, ValueError, RuntimeError):  # The group has been destroyed.
        reraise_if_from_signal()
        return []
