"""Observes the token ids, masks and labels that a model and its loss are given."""

from __future__ import annotations

import inspect
import math
import zlib
from collections import Counter, deque
from collections.abc import Iterable

import numpy as np
from torch import nn

from mlflow_doctor import events
from mlflow_doctor.core.evidence.batches import TokenBatches
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.series import Ints
from mlflow_doctor.observers import attention
from mlflow_doctor.observers.attention import Attention
from mlflow_doctor.observers.token_pass import SHORTEST, TokenPass
from mlflow_doctor.observing import (
    LOSSES,
    Graph,
    LoopObserver,
    ModelRecord,
    attributes,
    has_base,
    items,
    listen,
    rounded,
    tokens,
)

_MOST_BATCHES = 16
_ENOUGH_BATCHES = 8
_MOST_STAGES = 8
_STAGES_A_MODEL = 3
"""A script may make its dataset anew for each epoch."""
_OUTER_MODULES = 8
_OPENING = 4
"""Rows that share this many first tokens follow a template. Packed ones may share a start token and a role."""
_PHRASE = 6
_MOST_TARGETS = 4096
_NEARLY_ALL = 0.9
_ADDED_TOKENS = 0.97
"""The tokens beyond this share of the vocabulary count as added to it."""
_TRAINED_ON_PADDING = ("siglip_text_model", "siglip2_text_model")
"""The values of a config's `model_type` for which the model is meant to see its padding."""


class TokenInputs(LoopObserver):
    """Adds up what the first sampled batches show, for each model of tokens and each dataset that it goes on to."""

    measures = (TokenBatches,)

    def __init__(self) -> None:
        self._stages: deque[_Totals] = deque(maxlen=_MOST_STAGES)
        self._pass = TokenPass()

    @listen(events.ModuleCalled)
    def read_arguments(self, event: events.ModuleCalled) -> None:
        if event.for_training:
            self._pass.read_call(event)

    @listen(events.LossComputed)
    def read_targets(self, event: events.LossComputed) -> None:
        if LOSSES[event.function].kind == "classes" and event.for_training and self._pass.inputs:
            given = event.arguments
            is_plain = given["reduction"] != "none" and given["weight"] is None
            self._pass.add_targets(given["target"], given["ignore_index"], is_plain)

    @listen(events.BackwardFinished)
    @listen(events.SamplingInterrupted)
    def drop(self, event: events.Event) -> None:
        self._pass = TokenPass()

    @listen(events.GraphWalked)
    def examine(self, event: events.GraphWalked) -> None:
        model = self._largest_model_in(event.graph)
        dataset = None
        if self.loop.feeding is not None:
            dataset = self.loop.feeding.dataset
        totals = self._stage_of(model, dataset)
        if totals is not None and totals.found.batches >= _MOST_BATCHES:
            return
        seen = self._pass
        if not seen.inputs:
            seen.read_graph(event.graph, self.loop.batches)
        seen.inputs = [ids for ids in seen.inputs if max(ids.shape) >= SHORTEST and ids.shape[1] > 1]
        if not seen.inputs:
            return
        if not seen.targets and "labels" not in seen.fields:  # The loss may be written out by hand.
            for node in event.graph.of("Gather")[:1]:
                seen.add_targets(node.saved("index"), tokens.IGNORED, is_plain=False)
        if totals is None:
            totals = _Totals(TokenBatches(self.loop.step, location=""), model, self.loop.models())
            self._stages.append(totals)
        totals.datasets.add(dataset)
        totals.found.location = self.loop.loss_line("classes")
        totals.found.model_line = self.loop.model_line()
        totals.add(seen, event.graph)
        if totals.found.batches < _ENOUGH_BATCHES:
            self.loop.keep_sampling()
            self.loop.trace_forward()

    def measurements(self) -> Iterable[Measurement]:
        return [totals.found for totals in reversed(self._stages)]

    def _stage_of(self, model: ModelRecord | None, dataset: int | None) -> _Totals | None:
        """Return the totals that a batch belongs to, or None if it begins a stage, such as a fine-tune."""
        stages = [totals for totals in self._stages if totals.model is model]
        for totals in stages:
            if dataset in totals.datasets or totals.found.batches < _ENOUGH_BATCHES:
                return totals
        if len(stages) < _STAGES_A_MODEL:
            return None
        return stages[-1]

    def _largest_model_in(self, graph: Graph) -> ModelRecord | None:
        records = [self.loop.parameter(tensor) for tensor, _ in graph.parameters()]
        models = [record.model for record in records if record is not None and record.model is not None]
        return max(models, key=lambda model: model.size, default=None)


class _Totals:
    """What has been seen of one model's batches in one stage."""

    def __init__(self, found: TokenBatches, model: ModelRecord | None, models: list[ModelRecord]) -> None:
        self.found = found
        self.model = model
        self.datasets: set[int | None] = set()
        self._pads: set[int] = set()
        self._ends: set[int] = set()
        self._vocabulary = 0
        self._lengths: set[int] = set()
        self._is_causal_lm = False
        """Whether the model is one of Hugging Face's that shift their labels themselves."""
        self._closing: Counter[int] = Counter()
        """The rows whose last two labels hold each token."""
        self._labelled_rows = 0
        self._openings: dict[bytes, int] = {}
        """For the first tokens of each row, a checksum of the first row that began with them."""
        for each in models:
            for reference in list(each.modules.values())[:_OUTER_MODULES]:
                if has_base(reference(), "PreTrainedModel"):
                    self._read_config(reference())

    def add(self, seen: TokenPass, graph: Graph) -> None:
        self._pads |= seen.pads
        self.found.batches += 1
        self._count_batch(self.found, seen, graph)

    def _read_config(self, model: nn.Module) -> None:
        own_config = attributes(model).get("config")
        config = attributes(own_config)
        generation_config = attributes(attributes(model).get("generation_config"))
        if _is_causal_lm(model):
            self._is_causal_lm = True
        if "vocab_size" in config and _field(own_config, "model_type") not in _TRAINED_ON_PADDING:
            self.found.expects_mask = True
        self._vocabulary = self._vocabulary or min(_numbers(config.get("vocab_size")), default=0)
        for settings in (config, generation_config):
            self._ends |= _numbers(settings.get("eos_token_id"))
            self._pads |= _numbers(settings.get("pad_token_id")) | self._ends

    def _count_batch(self, found: TokenBatches, seen: TokenPass, graph: Graph) -> None:
        aligned = seen.align(shifts_own_labels=self._is_causal_lm)
        # The mask belongs to the first input, which is the encoder's if there is one.
        ids = seen.inputs[0]
        is_first = aligned is not None and np.shares_memory(aligned.alignment.ids, ids)
        if aligned is not None and is_first:
            ids = aligned.alignment.ids
        ids, layers = _self_attention(graph, ids)
        padding = tokens.find_padding(ids, seen.mask(), self._pads)
        self._note_causality(found, seen, graph, layers)
        self._count_attention(found, seen, layers, padding)
        if aligned is None or (not is_first and aligned.alignment.offset is None):
            return

        alignment = aligned.alignment
        if ids is not alignment.ids:
            padding = tokens.find_padding(alignment.ids, None, self._pads)
        if alignment.offset == 0:
            if not is_first and any(layer.is_causal for layer in _self_attention(graph, alignment.ids)[1]):
                found.is_causal = True
            if (seen.has_own_embeddings or not self._is_causal_lm) and attention.may_shift(graph):
                found.may_shift_inside = True
        if alignment.offset is not None:
            found.offsets[alignment.offset] = found.offsets.get(alignment.offset, 0) + 1
        if aligned.is_plain:
            _count_labels(found, alignment, padding)
            if padding.where.any():
                found.may_generate_padding = not self._is_declared(padding, seen, alignment)
            if alignment.offset == 1 and len(seen.inputs) == 1:
                self._count_rows(found, alignment, padding)

    def _is_declared(self, padding: tokens.Padding, seen: TokenPass, alignment: tokens.Alignment) -> bool:
        """Return whether the user's own mask or settings say that the model has no need to predict this padding."""
        mask = seen.mask()
        if mask is not None and not mask.all():
            return True
        if alignment.offset != 1 or padding.token not in self._pads:
            return False
        # With no end token, the padding is how the model says that it has finished.
        return padding.is_left or padding.token in self._ends or _follows_an_end_token(alignment.ids, padding)

    def _note_causality(self, found: TokenBatches, seen: TokenPass, graph: Graph, layers: list[Attention]) -> None:
        is_recurrent = seen.is_lone_reader() or attention.reads_forwards(graph)
        if self._is_causal_lm or is_recurrent or any(layer.is_causal for layer in layers):
            found.is_causal = True
        elif layers and found.is_causal is None:
            found.is_causal = False

    def _count_attention(
        self, found: TokenBatches, seen: TokenPass, layers: list[Attention], padding: tokens.Padding
    ) -> None:
        if padding.token is not None:
            found.pad_token = padding.token
        if layers:
            is_masked = any(layer.hides_keys for layer in layers)
            looks_back_only = layers[0].is_causal
        elif self._is_causal_lm and "input_ids" in seen.fields:
            is_masked = "attention_mask" in seen.fields and not seen.fields["attention_mask"].all()
            looks_back_only = True
        else:
            return
        found.attended += padding.where.size
        self._lengths.add(padding.where.shape[1])
        found.has_one_length = len(self._lengths) == 1
        if not is_masked and (padding.is_left or not looks_back_only):
            found.attended_padding += int(padding.where.sum())
            found.is_left_padded |= padding.is_left

    def _count_rows(self, found: TokenBatches, alignment: tokens.Alignment, padding: tokens.Padding) -> None:
        rows, length = alignment.ids.shape
        if length > found.length:  # The longest row of a batch fills it, but only the longest of all can be at a limit.
            found.length = length
            found.rows_cut_in_the_answer = 0
        found.rows += rows
        found.end_token = min(self._ends, default=None)
        found.end_labels += int(np.isin(alignment.targets, list(self._ends)).sum())
        for ids, targets, is_padding in zip(alignment.ids, alignment.targets, padding.where, strict=True):
            self._count_row(found, ids, targets, ~is_padding)

        closers = [token for token, count in self._closing.most_common(2) if count >= _NEARLY_ALL * self._labelled_rows]
        found.has_closing_token = bool(closers)
        found.closing_token_is_added = any(token >= _ADDED_TOKENS * self._vocabulary > 0 for token in closers)
        is_label = alignment.targets != tokens.IGNORED
        if is_label[:, 0].all():  # An answer may follow from its prompt, however varied it is.
            found.distinct_phrases, found.evenness = _variety(alignment.targets[is_label][:_MOST_TARGETS])

    def _count_row(self, found: TokenBatches, ids: Ints, targets: Ints, is_real: tokens.Bools) -> None:
        ends = list(self._ends)
        is_label = targets != tokens.IGNORED
        labelled = np.flatnonzero(is_label)
        real = np.flatnonzero(is_real)
        if not len(labelled) or not len(real):
            if is_real.all():
                found.rows_without_label += 1
            return
        closing = targets[labelled[-2:]]
        self._closing.update(set(closing.tolist()))
        self._labelled_rows += 1

        # Each label is the token after its position.
        is_end = np.isin(ids[2:], ends) & is_real[2:]
        if (is_end & is_label[:-2] & ~is_label[1:-1]).any():
            found.rows_with_ignored_end += 1
        has_labels_up_to_padding = real[-1] == labelled[-1] + 1 < len(ids) - 1
        if has_labels_up_to_padding and ids[-1] in ends and len(labelled) > 1:  # An answer of one token needs no end.
            found.rows_padded_with_end += 1
        # A chunk of text ends anywhere. An example is told from one by its ignored prompt, or by its template.
        is_example = self._follows_template(ids[real]) or labelled[0] > 0
        is_labelled_to_limit = len(real) == found.length and labelled[-1] >= len(ids) - 2
        if is_example and is_labelled_to_limit and not np.isin(closing, ends).any():
            found.rows_cut_in_the_answer += 1

    def _follows_template(self, row: Ints) -> bool:
        """Return whether the row begins as a different one did, and does not begin again as packed examples do."""
        if len(row) <= _OPENING:
            return False
        opening = row[:_OPENING]
        own = zlib.crc32(row.tobytes())
        is_shared = self._openings.setdefault(opening.tobytes(), own) != own
        later = np.lib.stride_tricks.sliding_window_view(row[1:], _OPENING)
        return is_shared and not (later == opening).all(1).any()


def _is_causal_lm(model: nn.Module) -> bool:
    """Return whether a Hugging Face model is a lone decoder that generates, and has the loss of such a model."""
    settings = attributes(model)
    generates = settings.get("generation_config") is not None
    has_encoder = _field(settings.get("config"), "is_encoder_decoder") is True
    # With no `loss_type`, as in GPT-2, Transformers uses the causal loss.
    return generates and not has_encoder and settings.get("loss_type") in (None, "ForCausalLM")


def _field(config: object, name: str) -> object:
    """Return a field of a config or of its class, without running any of its code."""
    return inspect.getattr_static(config, name, None)


def _count_labels(found: TokenBatches, alignment: tokens.Alignment, padding: tokens.Padding) -> None:
    is_label = alignment.targets != tokens.IGNORED
    on_padding = alignment.targets[padding.where & is_label]
    if alignment.offset is not None:
        on_padding = on_padding[on_padding == padding.token]
    found.labels += int(is_label.sum())
    if len(np.unique(on_padding)) == 1:
        found.padding_labels += len(on_padding)
    if len(on_padding):
        found.pad_token = padding.token


def _self_attention(graph: Graph, ids: Ints) -> tuple[Ints, list[Attention]]:
    """Return the ids with a row for each sequence, and the layers over them. A class token may be put in front."""
    for rows, added in ((ids, 0), (ids, 1), (ids.T, 0)):
        if rows.shape[1] > 1:
            layers = attention.attention_layers(graph, rows.shape[1] + added)
            if layers:
                return rows, layers
    return ids, []


def _numbers(setting: object) -> set[int]:
    """Return the integers of a setting that is one, a list of them, or None."""
    return {number for number in items(setting) or [setting] if type(number) is int}


def _variety(targets: Ints) -> tuple[float, float]:
    """Return `distinct_phrases` and `evenness`."""
    _, counts = np.unique(targets, return_counts=True)
    if len(targets) < 4 * _PHRASE or len(counts) < 2:
        return 0.0, 1.0
    phrases = np.lib.stride_tricks.sliding_window_view(targets, _PHRASE)
    hashes = phrases @ (1_000_003 ** np.arange(_PHRASE))
    shares = counts / len(targets)
    entropy = -float(shares @ np.log(shares))
    return rounded(len(np.unique(hashes)) / len(hashes)), rounded(entropy / math.log(len(shares)))


def _follows_an_end_token(ids: Ints, padding: tokens.Padding) -> bool:
    """Return whether several rows are padded, and all of them after the same token."""
    is_pad = ids == padding.token
    last_real = ids[:, :-1][~is_pad[:, :-1] & is_pad[:, 1:]]
    return len(last_real) > 1 and len(set(last_real.tolist())) == 1
