"""Gathers the token ids, masks and targets of one forward pass, and lines them up."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from mlflow_doctor import events
from mlflow_doctor.core.series import Ints
from mlflow_doctor.observing import Batch, Graph, attributes, is_a, operations, own_parameters, readable, tokens

SHORTEST = 4
"""The fewest positions of a sequence that is worth reading."""
_MOST_INPUTS = 4
_MOST_INTEGERS = 2**20
_LONE_READER = ["other", "recurrent", "each position"]
"""An embedding, a recurrent layer and a head. On the CPU, the graph shows only an LSTM as a recurrent layer."""
_PREFERRED_OFFSETS = (1, 2, 0, None)


class Targets(NamedTuple):
    """What one loss was given."""

    values: Ints
    """They are flat."""
    is_plain: bool
    """Whether the loss weighs all its labels alike. Otherwise a mask may be applied afterwards."""


class Aligned(NamedTuple):
    """An input, with the targets that belong to it."""

    alignment: tokens.Alignment
    is_plain: bool


@dataclass
class TokenPass:
    """Copies of what one forward pass was given. They are dropped at its backward."""

    inputs: list[Ints] = field(default_factory=list)
    targets: list[Targets] = field(default_factory=list)
    fields: dict[str, Ints] = field(default_factory=dict)
    """`input_ids`, `attention_mask` and `labels`, as a Hugging Face model takes them."""
    pads: set[int] = field(default_factory=set)
    """The tokens that its embeddings declare as padding."""
    has_own_embeddings: bool = False
    """Whether such a model was given `inputs_embeds`, which may begin with an image or a prompt."""
    layers: list[str] = field(default_factory=list)
    """What the first few layers with weights are."""

    def read_call(self, call: events.ModuleCalled) -> None:
        if call.kwargs.get("inputs_embeds") is not None:
            self.has_own_embeddings = True
        if len(self.layers) <= len(_LONE_READER) and own_parameters(call.module):
            self.layers.append(self._kind_of_layer(call))
        if is_a(call.module, nn.Embedding) and call.args and len(self.inputs) < _MOST_INPUTS:
            ids = _token_ids(call.args[0])
            if ids is not None:
                self.inputs.append(ids)
                self.pads |= {call.module.padding_idx} - {None}
        elif "input_ids" in call.kwargs and not self.fields:
            self.fields = _named_fields(call.kwargs)

    def add_targets(self, target: Tensor | None, ignore_index: int, is_plain: bool) -> None:
        values = _integers(target)
        if values is not None and len(self.targets) < _MOST_INPUTS:
            values[values == ignore_index] = tokens.IGNORED
            self.targets.append(Targets(values.ravel(), is_plain))

    def read_graph(self, graph: Graph, batches: list[Batch]) -> None:
        """Read a pass that was not traced, because it is the first or the model is compiled."""
        embeddings = sorted(graph.of(*operations.EMBEDDINGS), key=lambda node: node.order)
        saved = [_token_ids(node.saved("indices")) for node in embeddings]
        self.inputs = [ids for ids in saved if ids is not None][:_MOST_INPUTS]
        if len(batches) == 1:
            tensors = batches[0].tensors()
            self.fields = _named_fields({path.removeprefix("batch."): tensor for path, tensor in tensors.items()})
        if not graph.is_compiled:
            self.fields.pop("labels", None)  # The loop may do anything with them before the model sees them.
        elif "input_ids" in self.fields and not self.inputs:
            self.inputs = [self.fields["input_ids"]]
        if self.inputs:
            for loss in graph.of(*operations.CLASSIFICATION):
                is_plain = bool(loss.setting("reduction")) and loss.saved("weight") is None
                self.add_targets(loss.saved("target"), loss.setting("ignore_index"), is_plain)

    def mask(self) -> tokens.Bools | None:
        """Return where the attention mask says that the tokens are real, or None without a mask."""
        if "attention_mask" not in self.fields:
            return None
        return self.fields["attention_mask"] != 0

    def is_lone_reader(self) -> bool:
        """Return whether the model is one recurrent layer that reads forwards."""
        return self.layers == _LONE_READER

    def align(self, shifts_own_labels: bool) -> Aligned | None:
        """Return the input and the targets that line up best, which is as a language model's do."""
        pairs = self._pairs(self.inputs, self.targets)
        labels = self.fields.get("labels")
        if not pairs and shifts_own_labels and labels is not None and labels.shape == self.inputs[0].shape:
            # The loss is fused, chunked or compiled.
            shifted = tokens.shifted(np.maximum(labels, tokens.IGNORED))
            pairs = self._pairs(self.inputs[:1], [Targets(shifted.ravel(), is_plain=True)])
        if not pairs:
            return None

        best, is_plain = min(pairs, key=lambda pair: _PREFERRED_OFFSETS.index(pair.alignment.offset))
        heads = {targets.values.tobytes() for targets in self.targets if targets.values.size == best.ids.size}
        if best.offset == 2 and len(heads) > 1:  # These predict several later tokens.
            return None
        has_few_labels = (best.targets != tokens.IGNORED).sum() < len(best.ids) * SHORTEST
        if best.offset is None and shifts_own_labels and has_few_labels:  # Too few to tell, so the usual is assumed.
            best = tokens.Alignment(best.ids, best.targets, offset=1)
        return Aligned(best, is_plain)

    @staticmethod
    def _pairs(inputs: list[Ints], all_targets: list[Targets]) -> list[Aligned]:
        pairs = []
        for ids, targets in itertools.product(inputs, all_targets):
            alignment = tokens.align(ids, targets.values)
            if alignment is not None:
                pairs.append(Aligned(alignment, targets.is_plain))
        return pairs

    def _kind_of_layer(self, call: events.ModuleCalled) -> str:
        data = readable(next(iter(call.args), None))
        if data is None or len(self.inputs) != 1 or math.prod(data.shape[:-1]) != self.inputs[0].size:
            return "other"
        if is_a(call.module, nn.RNNBase) and not attributes(call.module).get("bidirectional"):
            return "recurrent"
        return "each position"


def _integers(tensor: Tensor | None) -> Ints | None:
    """Return a copy of a tensor of ids, labels or a mask. Anything else, or a very large one, gives None."""
    if readable(tensor) is not tensor:
        return None
    if tensor is None or tensor.is_floating_point() or tensor.numel() > _MOST_INTEGERS:
        return None
    return tensor.cpu().numpy().astype(np.int64)


def _rows_of_integers(tensor: Tensor) -> Ints | None:
    if not is_a(tensor, Tensor) or tensor.dim() != 2:
        return None
    return _integers(tensor)


def _token_ids(tensor: Tensor | None) -> Ints | None:
    ids = _rows_of_integers(tensor)
    if ids is None or not tokens.are_tokens(ids):
        return None
    return ids


def _named_fields(given: Mapping[str, object]) -> dict[str, Ints]:
    found = {name: _rows_of_integers(given.get(name)) for name in ("input_ids", "attention_mask", "labels")}
    if "shift_labels" in given:  # The model then uses those.
        del found["labels"]
    return {name: values for name, values in found.items() if values is not None}
