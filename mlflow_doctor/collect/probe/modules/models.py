"""What we remember of a model and its parameters. Every reference to them is weak."""

from __future__ import annotations

import re
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from mlflow_doctor.collect.probe.attach.weak_tensors import WeakTensor
from mlflow_doctor.collect.probe.facts import spread
from mlflow_doctor.collect.probe.modules.census import children, descendants, has_ancestor, own_parameters
from mlflow_doctor.collect.probe.modules.reading_code import dropout_calls
from mlflow_doctor.collect.probe.tensors import Mark, dtype_name
from mlflow_doctor.core.loop import State

_WRAPPER_FIELDS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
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

    # Since the last step of its optimizer:
    received: Mark | None = None
    """The gradient as the latest backward left it, if that gave it one."""
    norm_before_clipping: float | None = None

    optimizer: Any = None
    state: State = "unknown"
    streak: int = 0
    since: int = 0
    ever_updated: bool = False
    training: bool = True
    ran: bool = False
    scored: bool = False
    was_frozen: bool = False
    checksum: int | None = None
    pushed: int = 0
    moved: int = 0
    """Masks of the followed elements that have had a gradient, and that a step has changed."""
    gradient_norm: float = 0.0
    usual_norm: float | None = None
    update_size: float = 0.0

    @classmethod
    def of(cls, tensor: Any, model: Model | None = None, name: str = "") -> Parameter:
        shape = tuple(tensor.shape)
        name = name or f"a tensor of shape {list(shape)}"
        return cls(WeakTensor(tensor), model, name, shape, tensor.numel(), dtype_name(tensor.dtype), tensor.device.type)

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
        if module is None or (self.rate_field and not getattr(module, self.rate_field)):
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
        self.always_dropping: list[Layer] = []
        """The calls of `F.dropout` that are not told the mode."""
        self.modules: dict[str, weakref.ref[Any]] = {}
        self.is_trained = self.is_sharded = False
        self.has_spectral_norm = False
        self.twins: list[tuple[WeakTensor, int]] = []
        """The first parameter of each copy of the model, with its checksum when we met it."""
        self.peers: list[int] = []
        """The ranks that train it on other data, under a wrapper that we know."""
        self.replicated: set[int] = set()
        """The positions of the parameters that the wrapper keeps equal on those ranks."""
        self._usual_momentum: float | None = 0
        self._sentinels: list[weakref.ref[Any]] = []

    def survey(self, known: dict[int, Parameter]) -> None:
        """List the layers and parameters afresh. A parameter that has left the model loses its place in it."""
        before, self.parameters, self.layers, self.modules = self.parameters, [], [], {}
        self.always_dropping = []
        listed: dict[int, Parameter] = {}
        for raw_path, module in descendants(self.root()):
            path = _WRAPPER_PATH.sub("", f"{raw_path}.").removesuffix(".")
            self.modules[path] = weakref.ref(module)
            self.has_spectral_norm |= not {"weight_u", "_u"}.isdisjoint(dict(vars(module).get("_buffers", {}).items()))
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
            for call in dropout_calls(module):
                if not call.rate_field or isinstance(vars(module).get(call.rate_field), float):
                    inline = Layer(
                        f"{path}.dropout()".lstrip("."), "dropout", weakref.ref(module), follows, call.rate_field
                    )
                    (self.layers if call.follows_mode else self.always_dropping).append(inline)
        self.parameters = list(listed.values())
        for record in set(before).difference(self.parameters):
            record.model, record.owner, record.pattern = None, None, ""
        self._usual_momentum = self._momentum()
        self._sentinels = [self.root, *(layer.module for layer in spread(self.layers, 8))]

    def mode_sign(self) -> tuple[bool | None, ...]:
        """Cheap enough for steps that are not sampled."""
        return tuple([getattr(each(), "training", None) for each in self._sentinels])

    def statistics_version(self) -> int | None:
        """Goes up with each forward pass through a BatchNorm in training mode, and needs no device to read."""
        counter = self.statistics_counter()
        return None if counter is None else counter._version

    def statistics_counter(self) -> Any:
        for layer in self.layers:
            if layer.kind == "BatchNorm" and (module := layer.module()) is not None and module.training:
                counter = module._buffers.get("num_batches_tracked")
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


def pattern_of(name: str) -> str:
    return _NUMBER.sub("*", name)


def unwrapped(module: Any) -> Any:
    """The model inside DDP, `torch.compile` and the like, whose names and mode are the user's."""
    while len(inner := children(module)) == 1 and inner[0][0] in _WRAPPER_FIELDS and not own_parameters(module):
        module = inner[0][1]
    return module


def _as_layer(path: str, module: Any, follows: str) -> Layer | None:
    fields = vars(module)
    if has_ancestor(module, "_BatchNorm"):
        return Layer(path, "BatchNorm", weakref.ref(module), follows) if fields.get("track_running_stats") else None
    if has_ancestor(module, "_DropoutNd", "StochasticDepth"):
        return Layer(path, "dropout", weakref.ref(module), follows, "p")
    if has_ancestor(module, "RNNBase") and fields.get("num_layers") == 1:  # its dropout is only between layers
        return None
    # Attention and recurrent layers keep a rate of their own. A container may only have noted one for its parts.
    rate = next((name for name in _DROPOUT_FIELDS if isinstance(fields.get(name), float)), None)
    is_user = not children(module) or "attention" in type(module).__name__.lower()
    return Layer(path, "dropout", weakref.ref(module), follows, rate) if rate and is_user else None
