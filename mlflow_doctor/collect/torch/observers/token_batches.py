"""Observes the token ids, masks and labels that a model and its loss are given."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.loop.values import attributes, has_base, is_a, items, rounded
from mlflow_doctor.collect.torch import attention, tokens
from mlflow_doctor.collect.torch.batch_data import integers
from mlflow_doctor.collect.torch.compat import own_parameters
from mlflow_doctor.collect.torch.graph import CLASSIFICATION, EMBEDDINGS, Graph
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.tensors import readable
from mlflow_doctor.collect.torch.tokens import IGNORED, Alignment, Padding
from mlflow_doctor.core.evidence.batches import TokenBatches
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.series import Ints

_MOST_BATCHES, _MOST_INPUTS = 16, 4
_SHORTEST, _PHRASE, _MOST_TARGETS = 4, 6, 4096
_NEARLY_ALL, _ADDED_TOKENS = 0.9, 0.97
_LONE_READER = ["other", "recurrent", "each position"]
"""An embedding, a recurrent layer and a head. On the CPU, the graph shows only an LSTM as a recurrent layer."""


@dataclass
class _Pass:
    """Copies of what one forward pass was given. They are dropped at its backward."""

    inputs: list[Ints] = field(default_factory=list)
    targets: list[tuple[Ints, bool]] = field(default_factory=list)
    """Flat, each with whether the loss weighs all its labels alike. Otherwise a mask may be applied afterwards."""
    fields: dict[str, Ints] = field(default_factory=dict)
    """`input_ids`, `attention_mask` and `labels`, as a Hugging Face model takes them."""
    has_own_embeddings: bool = False
    """Such a model was given `inputs_embeds`, which may begin with an image or a prompt."""
    layers: list[str] = field(default_factory=list)
    """What the first few layers with weights are, in the words of `_kind_of_layer`."""


class TokenInputs(TorchObserver):
    measures = (TokenBatches,)

    def __init__(self) -> None:
        super().__init__()
        self._found: TokenBatches | None = None
        self._pass = _Pass()
        self._pads: set[int] = set()
        self._ends: set[int] = set()
        self._vocabulary = 0
        self._is_causal_lm = False
        """The model is one of Hugging Face's that shift their labels themselves."""
        self._closing: Counter[int] = Counter()
        self._labelled_rows = 0

    def _is_done(self) -> bool:
        return self._found is not None and self._found.batches >= _MOST_BATCHES

    @listen(events.ModuleCalled)
    def read_arguments(self, event: events.ModuleCalled) -> None:
        if not event.for_training or self._is_done():
            return
        module, seen = event.module, self._pass
        seen.has_own_embeddings |= event.kwargs.get("inputs_embeds") is not None
        if len(seen.layers) <= len(_LONE_READER) and own_parameters(module):
            seen.layers.append(_kind_of_layer(event, seen))
        if is_a(module, torch.nn.Embedding) and event.args and len(seen.inputs) < _MOST_INPUTS:
            if (ids := integers(event.args[0], 2)) is not None and min(ids.shape) and tokens.are_tokens(ids):
                seen.inputs.append(ids)
                self._pads |= {module.padding_idx} - {None}
        elif "input_ids" in event.kwargs and not seen.fields:
            seen.fields = _named_fields(event.kwargs)

    @listen(events.LossComputed)
    def read_targets(self, event: events.LossComputed) -> None:
        given = event.arguments
        if event.function in ("cross_entropy", "nll_loss") and event.for_training and self._pass.inputs:
            is_plain = given["reduction"] != "none" and given["weight"] is None
            self._add_targets(self._pass, given["target"], given["ignore_index"], is_plain)

    def _add_targets(self, seen: _Pass, target: Any, ignore_index: int, is_plain: bool) -> None:
        if len(seen.targets) < _MOST_INPUTS and (values := integers(target)) is not None:
            seen.targets.append((np.where(values == ignore_index, IGNORED, values).ravel(), is_plain))

    @listen(events.BackwardFinished)
    @listen(events.SamplingInterrupted)
    def drop(self, event: events.Event) -> None:
        self._pass = _Pass()

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        if self._is_done():
            return
        if not self._pass.inputs:
            self._read_graph_and_loader(event.graph)
        seen, self._pass = self._pass, _Pass()
        seen.inputs = [ids for ids in seen.inputs if max(ids.shape) >= _SHORTEST and ids.shape[1] > 1]
        if not seen.inputs:
            return
        if self._found is None:
            self._found = TokenBatches(self.loop.step, self.loop.user_line())
            self._read_configs()
        found, mask = self._found, seen.fields.get("attention_mask")
        found.batches += 1
        if not seen.targets and "labels" not in seen.fields:  # The loss may be written out by hand.
            for node in event.graph.of("Gather")[:1]:
                self._add_targets(seen, node.saved("index"), IGNORED, is_plain=False)
        aligned, is_plain = self._align(seen)
        # The mask belongs to the first input, which is the encoder's if there is one.
        is_first = aligned is not None and np.shares_memory(aligned.ids, seen.inputs[0])
        ids = aligned.ids if aligned and is_first else seen.inputs[0]
        ids, layers = _self_attention(event.graph, ids)
        padding = tokens.find_padding(ids, None if mask is None else mask != 0, self._pads)
        self._count_attention(found, event.graph, seen, layers, padding)
        if aligned is None or not (is_first or aligned.offset is not None):
            return
        if ids is not aligned.ids:
            padding = tokens.find_padding(aligned.ids, None, self._pads)
        if aligned.offset == 0:
            decoder = [] if is_first else _self_attention(event.graph, aligned.ids)[1]
            found.is_causal = any(each.is_causal for each in decoder) or found.is_causal
            if seen.has_own_embeddings or not self._is_causal_lm:
                found.may_shift_inside |= attention.may_shift(event.graph)
        self._count_labels(found, aligned, padding, is_plain)
        if aligned.offset == 1 and len(seen.inputs) == 1 and is_plain:
            self._count_rows(found, aligned, padding)

    def _read_graph_and_loader(self, graph: Graph) -> None:
        """The forward pass was not traced, because it is the first or the model is compiled."""
        seen, batch = self._pass, next(iter(self.loop.loaders.in_use), None)
        saved = [
            integers(node.saved("indices"), 2) for node in sorted(graph.of(*EMBEDDINGS), key=lambda node: node.order)
        ]
        seen.inputs = [ids for ids in saved if ids is not None and tokens.are_tokens(ids)][:_MOST_INPUTS]
        if batch is not None and len(self.loop.loaders.in_use) == 1:
            seen.fields = _named_fields({path.removeprefix("batch."): each for path, each in batch.tensors().items()})
        if graph.is_compiled and "input_ids" in seen.fields and not seen.inputs:
            seen.inputs = [seen.fields["input_ids"]]
        elif not graph.is_compiled:
            seen.fields.pop("labels", None)  # The loop may do anything with them before the model sees them.
        for node in graph.of(*CLASSIFICATION) if seen.inputs else ():
            is_plain = bool(node.setting("reduction")) and node.saved("weight") is None
            self._add_targets(seen, node.saved("target"), node.setting("ignore_index"), is_plain)

    def _read_configs(self) -> None:
        modules = (each() for model in self.loop.registry.living() for each in list(model.modules.values())[:8])
        for module in (each for each in modules if has_base(each, "PreTrainedModel")):
            config = attributes(attributes(module).get("config"))
            self._is_causal_lm |= type(module).__name__.endswith(("ForCausalLM", "LMHeadModel"))
            self._vocabulary = self._vocabulary or next(iter(_token_ids(config.get("vocab_size"))), 0)
            for settings in (config, attributes(attributes(module).get("generation_config"))):
                self._ends |= _token_ids(settings.get("eos_token_id"))
                self._pads |= _token_ids(settings.get("pad_token_id")) | self._ends

    def _align(self, seen: _Pass) -> tuple[Alignment | None, bool]:
        """Of several inputs and losses, the pair that lines up as a language model's does is preferred."""
        pairs = [
            (found, plain)
            for ids in seen.inputs
            for targets, plain in seen.targets
            if (found := tokens.align(ids, targets))
        ]
        labels = seen.fields.get("labels")
        if not pairs and self._is_causal_lm and labels is not None and labels.shape == seen.inputs[0].shape:
            # The loss is fused, chunked or compiled.
            pairs = [(tokens.align(seen.inputs[0], tokens.shifted(np.maximum(labels, IGNORED)).ravel()), True)]  # type: ignore[list-item]
        if not pairs:
            return None, False
        best, is_plain = min(pairs, key=lambda pair: (1, 2, 0, None).index(pair[0].offset))
        if best.offset == 2 and len({each.tobytes() for each, _ in seen.targets if each.size == best.ids.size}) > 1:
            return None, False  # These are heads for several later tokens.
        if (
            best.offset is None
            and self._is_causal_lm
            and (best.targets != IGNORED).sum() < best.ids.shape[0] * _SHORTEST
        ):
            best = Alignment(best.ids, best.targets, 1)  # There are too few labels to tell, so the usual is assumed.
        return best, is_plain

    def _count_attention(
        self, found: TokenBatches, graph: Graph, seen: _Pass, layers: list[attention.Attention], padding: Padding
    ) -> None:
        is_recurrent = seen.layers == _LONE_READER or attention.reads_forwards(graph)
        if self._is_causal_lm or any(each.is_causal for each in layers) or is_recurrent:
            found.is_causal = True
        elif layers and found.is_causal is None:
            found.is_causal = False
        mask = seen.fields.get("attention_mask")
        if layers or (self._is_causal_lm and "input_ids" in seen.fields):
            is_masked = any(each.hides_keys for each in layers) or (not layers and mask is not None and not mask.all())
            looks_back_only = layers[0].is_causal if layers else True
            found.attended += padding.where.size
            if not is_masked and (padding.is_left or not looks_back_only):
                found.attended_padding += int(padding.where.sum())
                found.is_left_padded |= padding.is_left
        found.pad_token = found.pad_token if padding.token is None else padding.token

    def _count_labels(self, found: TokenBatches, aligned: Alignment, padding: Padding, is_plain: bool) -> None:
        if aligned.offset is not None:
            found.offsets[aligned.offset] = found.offsets.get(aligned.offset, 0) + 1
        on_padding = aligned.targets[padding.where & (aligned.targets != IGNORED)]
        if aligned.offset is not None:
            on_padding = on_padding[on_padding == padding.token]
        if is_plain:
            found.labels += int((aligned.targets != IGNORED).sum())
            found.padding_labels += len(on_padding) if len(np.unique(on_padding)) == 1 else 0
            found.pad_token = padding.token if len(on_padding) else found.pad_token

    def _count_rows(self, found: TokenBatches, aligned: Alignment, padding: Padding) -> None:
        ends, length = list(self._ends), aligned.ids.shape[1]
        if length > found.length:  # The longest row of a batch fills it, but only the longest of all can be at a limit.
            found.rows_cut_in_the_answer = 0
        found.rows, found.length = found.rows + len(aligned.ids), max(found.length, length)
        found.end_token = min(ends, default=None)
        found.end_labels += int(np.isin(aligned.targets, ends).sum())
        for ids, targets, is_padding in zip(aligned.ids, aligned.targets, padding.where, strict=True):
            labelled, real = np.flatnonzero(targets != IGNORED), np.flatnonzero(~is_padding)
            if not len(labelled) or not len(real):
                found.rows_without_label += len(real) == length
                continue
            closing = targets[labelled[-2:]]
            self._closing.update(set(closing.tolist()))
            self._labelled_rows += 1
            # The last label is the token after its position.
            is_end = np.isin(ids[2:], ends) & ~is_padding[2:]
            found.rows_with_ignored_end += bool((is_end & (targets[:-2] != IGNORED) & (targets[1:-1] == IGNORED)).any())
            is_padded = real[-1] == labelled[-1] + 1 < length - 1 and ids[-1] in ends
            found.rows_padded_with_end += bool(is_padded and len(labelled) > 1)  # An answer of one token needs no end.
            is_cut = len(real) == found.length and labelled[0] > 0 and labelled[-1] >= length - 2
            found.rows_cut_in_the_answer += bool(is_cut and not np.isin(closing, ends).any())
        closers = [token for token, rows in self._closing.most_common(2) if rows >= _NEARLY_ALL * self._labelled_rows]
        found.has_closing_token = bool(closers)
        found.closing_token_is_added = any(token >= _ADDED_TOKENS * self._vocabulary > 0 for token in closers)
        if (aligned.targets[:, 0] != IGNORED).all():  # An answer may follow from its prompt, however varied it is.
            found.distinct_phrases, found.evenness = _variety(
                aligned.targets[aligned.targets != IGNORED][:_MOST_TARGETS]
            )

    def measurements(self) -> Iterable[Measurement]:
        return [self._found] if self._found else []


def _kind_of_layer(event: events.ModuleCalled, seen: _Pass) -> str:
    data = readable(event.args[0]) if event.args else None
    if data is None or len(seen.inputs) != 1 or math.prod(data.shape[:-1]) != seen.inputs[0].size:
        return "other"
    is_forwards = is_a(event.module, torch.nn.RNNBase) and not attributes(event.module).get("bidirectional")
    return "recurrent" if is_forwards else "each position"


def _self_attention(graph: Graph, ids: Ints) -> tuple[Ints, list[attention.Attention]]:
    """The ids with a row for each sequence, and the layers over them. A model may put a class token in front."""
    for rows, added in ((ids, 0), (ids, 1), (ids.T, 0)):
        if rows.shape[1] > 1 and (layers := attention.attention_layers(graph, rows.shape[1] + added)):
            return rows, layers
    return ids, []


def _named_fields(given: dict[str, Any]) -> dict[str, Ints]:
    found = {name: integers(given.get(name), 2) for name in ("input_ids", "attention_mask", "labels")}
    if "shift_labels" in given:  # The model then uses those.
        del found["labels"]
    return {name: values for name, values in found.items() if values is not None}


def _token_ids(setting: Any) -> set[int]:
    return {each for each in items(setting) or [setting] if type(each) is int}


def _variety(targets: Ints) -> tuple[float, float]:
    shares = np.unique(targets, return_counts=True)[1] / len(targets)
    if len(targets) < 4 * _PHRASE or len(shares) < 2:
        return 0.0, 1.0
    phrases = np.lib.stride_tricks.sliding_window_view(targets, _PHRASE) @ (1_000_003 ** np.arange(_PHRASE))
    return rounded(len(np.unique(phrases)) / len(phrases)), rounded(
        -float(shares @ np.log(shares)) / math.log(len(shares))
    )
