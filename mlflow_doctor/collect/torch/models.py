"""What we remember of a model and its parameters. Every reference to them is weak."""

from __future__ import annotations

import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from mlflow_doctor.collect.loop.values import WeakTensor, has_base, spread
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.compat import WRAPPER_FIELDS, children, own_parameters
from mlflow_doctor.collect.torch.instances import descendants
from mlflow_doctor.collect.torch.tensors import checksum, dtype_name, readable, sample

MOST_FOLLOWED = 1024
"""Of a model's trainable tensors, and of its frozen ones. The cost of a sampled step grows with their number."""
_WRAPPER_PATH = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_NUMBER = re.compile(r"(?<![^.:])\d+(?![^.])|(?<=h_l)\d+")
_DROPOUT_FIELDS = ("dropout", "attention_dropout", "drop_prob", "dropout_p")
_LONGEST_NAME = 120


@dataclass(eq=False, slots=True)
class Parameter:
    tensor: WeakTensor
    model: Model | None
    name: str
    shape: tuple[int, ...]
    size: int
    dtype: str
    device: str
    owner: weakref.ref[Any] | None = None
    position: int = 0
    """In the order of definition."""
    used_at: int = 0
    """When the forward pass first used it, as autograd counts."""
    aliases: list[str] = field(default_factory=list)
    pattern: str = ""
    """The name with its layer numbers left open, which a deeper model shares."""
    is_followed: bool = True
    optimizer: Any = None
    """Our record of the optimizer that holds it."""

    @classmethod
    def of(cls, tensor: Any, model: Model | None = None, name: str = "") -> Parameter:
        shape = tuple(tensor.shape)
        name = name or f"a tensor of shape {list(shape)}"
        return cls(WeakTensor(tensor), model, name, shape, tensor.numel(), dtype_name(tensor.dtype), tensor.device.type)

    def is_trainable(self) -> bool:
        return bool(getattr(self.tensor(), "requires_grad", False))

    def is_training(self) -> bool:
        """Whether its module is in training mode."""
        return bool(getattr(self.owner and self.owner(), "training", True))

    def gradient(self) -> Any:
        tensor = self.tensor()
        return None if tensor is None or not tensor.is_leaf else tensor.grad


@dataclass(frozen=True)
class Layer:
    """A module that behaves differently in training and in evaluation."""

    path: str
    kind: str
    module: weakref.ref[Any]
    follows: str
    """The name of the last parameter that is defined before it, or in it."""
    rate_field: str = ""

    def is_training(self) -> bool | None:
        """None if it makes no difference, as with a dropout rate of 0."""
        module = self.module()
        if module is None or (self.rate_field and not vars(module).get(self.rate_field)):
            return None
        return bool(module.training)


class Model:
    def __init__(self, root: Any, first_label: str | None) -> None:
        self.root = weakref.ref(root)
        self.label = type(root).__name__
        self.prefix = "" if first_label in (None, self.label) else f"{self.label}:"
        """Tells its parameters from those of the run's first model."""
        self.parameters: list[Parameter] = []
        self.layers: list[Layer] = []
        self.size = 0
        self.modules: dict[str, weakref.ref[Any]] = {}
        self.is_trained = self.is_sharded = self.is_compiled = False
        self.copies: list[tuple[WeakTensor, int]] = []
        """The last parameter of each copy of the model, with its checksum when we met it."""
        self.peers: list[int] = []
        """The ranks that train it on other data, under a wrapper that we know."""
        self.replicated: set[int] = set()
        """The positions of the parameters that the wrapper keeps equal on those ranks."""
        self._follows: dict[int, tuple[str, str]] = {}
        """By the id of each module: its path, and the last parameter that is defined before it or in it."""
        self._usual_momentum: float | None = 0
        self._checked: list[weakref.ref[Any]] = []

    def survey(self, known: dict[int, Parameter]) -> None:
        """List the layers and parameters afresh. A parameter that has left the model loses its place in it."""
        before, self.parameters, self.layers, self.modules = self.parameters, [], [], {}
        self._follows = {}
        listed: dict[int, Parameter] = {}
        for raw_path, module in descendants(self.root()):
            path = _WRAPPER_PATH.sub("", f"{raw_path}.").removesuffix(".")
            self.modules[path] = weakref.ref(module)
            for field_name, tensor in own_parameters(module):
                name = (self.prefix + f"{path}.{field_name}".removeprefix("."))[-_LONGEST_NAME:]
                if id(tensor) in listed:
                    listed[id(tensor)].aliases.append(name)
                elif not torch.nn.parameter.is_lazy(tensor):
                    record = known.get(id(tensor))
                    if record is None or record.tensor() is not tensor:
                        record = known[id(tensor)] = Parameter.of(tensor)
                    record.model, record.name, record.pattern = self, name, pattern_of(name)
                    record.owner, record.position, record.aliases = weakref.ref(module), len(listed), []
                    listed[id(tensor)] = record
            follows = next(reversed(listed.values())).name if listed else ""
            if layer := _as_layer(path, module, follows):
                self.layers.append(layer)
            self._follows[id(module)] = path, follows
        self.size = sum(record.size for record in listed.values())
        self.parameters = _followed(list(listed.values()))
        for record in set(before).difference(listed.values()):
            record.model, record.owner, record.pattern = None, None, ""
        self._usual_momentum = self._momentum()
        self._checked = [self.root, *(layer.module for layer in spread(self.layers, 8))]

    def note_functional_dropout(self, module: Any, follows_mode: bool) -> None:
        """A module of this model may have called `F.dropout`, where there is no layer to ask."""
        path, follows = self._follows.get(id(module), (None, ""))
        if path is not None and not has_base(module, "_DropoutNd", "MultiheadAttention"):
            name = f"{path}.dropout()".lstrip(".")
            self.layers = [layer for layer in self.layers if layer.path != name]
            self.layers += [Layer(name, "dropout", weakref.ref(module), follows)] if follows_mode else []

    def path_of(self, module: Any) -> str | None:
        return self._follows.get(id(module), (None,))[0]

    def is_training(self) -> bool:
        return bool(getattr(self.root(), "training", True))

    def some_modes(self) -> tuple[bool | None, ...]:
        """Cheap enough for steps that are not sampled."""
        return tuple([getattr(each(), "training", None) for each in self._checked])

    def statistics_version(self) -> int | None:
        """Goes up with each forward pass through a BatchNorm in training mode, and needs no device to read."""
        counter = self.statistics_counter()
        return None if counter is None else compat.version(counter)

    def statistics_counter(self) -> Any:
        for layer in self.layers:
            if layer.kind == "BatchNorm" and (module := layer.module()) is not None and module.training:
                counter = dict(compat.own_buffers(module)).get("num_batches_tracked")
                return None if counter is None or counter.is_inference() else counter
        return None

    def is_recalibrating(self) -> bool:
        """`update_bn` and its kin turn the momentum off while they estimate BatchNorm's statistics afresh."""
        return self._momentum() in (None, 1) and self._momentum() != self._usual_momentum

    def _momentum(self) -> float | None:
        norms = (layer.module() for layer in self.layers if layer.kind == "BatchNorm")
        return getattr(next(norms, None), "momentum", 0)

    def active_layers(self, kind: str) -> list[str]:
        return [layer.path for layer in self.layers if layer.kind == kind and layer.is_training()]


def weights_checksum(records: Sequence[Parameter]) -> int:
    return checksum(sample([values for each in records if (values := readable(each.tensor())) is not None]))


def by_pattern(records: Sequence[Parameter]) -> dict[str, list[Parameter]]:
    found: dict[str, list[Parameter]] = {}
    for record in records:
        if record.pattern:
            found.setdefault(record.pattern, []).append(record)
    return found


def _followed(records: list[Parameter]) -> list[Parameter]:
    trainable = [each for each in records if each.is_trainable()]
    frozen = [each for each in records if not each.is_trainable()]
    chosen = {*spread(trainable, MOST_FOLLOWED), *spread(frozen, MOST_FOLLOWED)}
    for each in records:
        each.is_followed = each in chosen
    return [each for each in records if each.is_followed]


def pattern_of(name: str) -> str:
    return _NUMBER.sub("*", name)


def unwrapped(module: Any) -> Any:
    """The model inside DDP, `torch.compile` and the like, whose names and mode are the user's."""
    while len(inner := children(module)) == 1 and inner[0][0] in WRAPPER_FIELDS and not own_parameters(module):
        module = inner[0][1]
    return module


def _as_layer(path: str, module: Any, follows: str) -> Layer | None:
    fields = vars(module)
    if has_base(module, "_BatchNorm"):
        return Layer(path, "BatchNorm", weakref.ref(module), follows) if fields.get("track_running_stats") else None
    if has_base(module, "_DropoutNd", "StochasticDepth"):
        return Layer(path, "dropout", weakref.ref(module), follows, "p")
    if has_base(module, "RNNBase") and fields.get("num_layers") == 1:  # Its dropout is only between layers.
        return None
    # Attention and recurrent layers keep a rate of their own. A container may only have noted one for its parts.
    rate = next((name for name in _DROPOUT_FIELDS if isinstance(fields.get(name), float)), None)
    is_user = not children(module) or "attention" in type(module).__name__.lower()
    return Layer(path, "dropout", weakref.ref(module), follows, rate) if rate and is_user else None
