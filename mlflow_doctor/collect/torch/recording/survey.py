"""Lists the parameters and layers of a model in its record."""

from __future__ import annotations

import re
import weakref

from torch import Tensor, nn

from mlflow_doctor.collect.loop.values import has_base, is_a, spread
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.records.training import Layer, ModelRecord, ParameterRecord, Place

MOST_FOLLOWED = 1024
"""The most trainable tensors of a model that are followed, and the most frozen ones. Each adds to a sample's cost."""
_WRAPPER_PATH = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_LAYER_NUMBER = re.compile(r"(?<![^.:])\d+(?![^.])|(?<=h_l)\d+")
_DROPOUT_FIELDS = ("dropout", "attention_dropout", "drop_prob", "dropout_p")
"""Where the layers of torch, transformers and timm keep a rate of dropout."""
_DROPOUT_CLASSES = ("_DropoutNd", "StochasticDepth")
_LONGEST_NAME = 120


def survey(model: ModelRecord, known: dict[int, ParameterRecord]) -> None:
    """List the model's layers and parameters afresh, and add new parameters to `known`, which is by their ids."""
    earlier = model.parameters
    model.layers = []
    model.modules = {}
    model.places = {}
    listed: dict[int, ParameterRecord] = {}
    last_name = ""
    for raw_path, module in compat.descendants(model.root()):
        path = _WRAPPER_PATH.sub("", f"{raw_path}.").removesuffix(".")
        for field, tensor in compat.own_parameters(module):
            name = (model.prefix + f"{path}.{field}".removeprefix("."))[-_LONGEST_NAME:]
            if id(tensor) in listed:
                listed[id(tensor)].aliases.append(name)
            elif not nn.parameter.is_lazy(tensor):
                parameter = _record_of(tensor, known)
                _place(parameter, model, module, name, position=len(listed))
                listed[id(tensor)] = parameter
                last_name = name
        place = Place(path, follows=last_name)
        model.modules[path] = weakref.ref(module)
        model.places[id(module)] = place
        layer = _as_layer(module, place)
        if layer is not None:
            model.layers.append(layer)

    model.size = sum(parameter.size for parameter in listed.values())
    model.parameters = _followed(list(listed.values()))
    model.usual_momentum = model.momentum()
    for removed in set(earlier).difference(listed.values()):
        removed.model = None
        removed.owner = None
        removed.pattern = ""


def note_functional_dropout(model: ModelRecord, module: nn.Module, follows_mode: bool) -> None:
    """List a module's call of `F.dropout` as a layer, if the module is the model's and the call follows its mode."""
    place = model.places.get(id(module))
    if place is None or has_base(module, "_DropoutNd", "MultiheadAttention"):
        return
    path = f"{place.path}.dropout()".lstrip(".")
    model.layers = [layer for layer in model.layers if layer.path != path]
    if follows_mode:
        model.layers.append(Layer(path, "dropout", weakref.ref(module), place.follows))


def pattern_of(name: str) -> str:
    """Return a parameter's name with the numbers of its layers left open."""
    return _LAYER_NUMBER.sub("*", name)


def _record_of(tensor: Tensor, known: dict[int, ParameterRecord]) -> ParameterRecord:
    parameter = known.get(id(tensor))
    if parameter is None or parameter.tensor() is not tensor:
        parameter = ParameterRecord.of(tensor)
        known[id(tensor)] = parameter
    return parameter


def _place(parameter: ParameterRecord, model: ModelRecord, owner: nn.Module, name: str, position: int) -> None:
    parameter.model = model
    parameter.owner = weakref.ref(owner)
    parameter.name = name
    parameter.pattern = pattern_of(name)
    parameter.position = position
    parameter.aliases = []


def _followed(parameters: list[ParameterRecord]) -> list[ParameterRecord]:
    trainable = [parameter for parameter in parameters if parameter.is_trainable()]
    frozen = [parameter for parameter in parameters if not parameter.is_trainable()]
    chosen = {*spread(trainable, MOST_FOLLOWED), *spread(frozen, MOST_FOLLOWED)}
    for parameter in parameters:
        parameter.is_followed = parameter in chosen
    return [parameter for parameter in parameters if parameter.is_followed]


def _as_layer(module: nn.Module, place: Place) -> Layer | None:
    """Return the module as a layer, if its mode makes a difference."""
    if has_base(module, "_BatchNorm"):
        if not vars(module).get("track_running_stats"):
            return None
        return Layer(place.path, "BatchNorm", weakref.ref(module), place.follows)
    rate_field = _rate_field(module)
    if not rate_field:
        return None
    if is_a(module, nn.RNNBase) and vars(module).get("num_layers") == 1:  # Its dropout is only between layers.
        return None
    # Attention and recurrent layers apply their own rate. A container may only have noted one for its parts.
    if any(_rate_field(part) for path, part in compat.descendants(module) if path):
        return None
    return Layer(place.path, "dropout", weakref.ref(module), place.follows, rate_field)


def _rate_field(module: nn.Module) -> str:
    """Return the field in which the module keeps a rate of dropout, or an empty string."""
    if has_base(module, *_DROPOUT_CLASSES):
        return "p"
    return next((name for name in _DROPOUT_FIELDS if isinstance(vars(module).get(name), float)), "")
