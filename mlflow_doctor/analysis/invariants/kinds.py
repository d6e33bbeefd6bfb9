"""The questions that the probe asks, and which answers are worth holding a later run to.

No question involves a width, a depth, a batch size, a seed or a rate, which is why invariants carry over.
In the wording, `{subject}` is what was asked about, and `{value}` the answer.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

ANY = "*"
_HALVES = ("bfloat16", "float16")


@dataclass(frozen=True)
class Kind:
    """How the answers to one question become invariants, and how they read."""

    cause: str
    """Violations with one cause are one diagnosis. Those of a traced function go by its name instead."""
    held: Mapping[str, str]
    """The answers that may become invariants, each as a clause."""
    broken: Mapping[str, str]
    """The answers that break one, each as a clause."""
    unit: str = "step"
    support: int = 3
    """The observations that an invariant needs."""
    patience: int = 3
    """The contrary observations in a row that make a violation. Fewer do if there is no other kind."""
    neutral: tuple[str, ...] = ()
    """Answers that count neither way."""
    allows: Callable[[str, str], bool] = lambda held, seen: False
    """Whether a different answer is a harmless change."""
    slack: float | None = None
    """For a measured number: by what factor it may leave the references' range."""


def _gained_mixed_precision(held: str, seen: str) -> bool:
    return held == "float32" and any(half in seen for half in _HALVES)


KINDS: dict[str, Kind] = {
    # Order and count of calls
    "backwards": Kind(
        "accumulation",
        {"one": "one backward pass fed the step", "several": "gradients were accumulated over several batches"},
        {"one": "there is one backward pass", "several": "there are several"},
    ),
    "clip": Kind(
        "clipping",
        {"before": "gradients were clipped before the optimizer stepped"},
        {"never": "they are not clipped", "misplaced": "they are clipped, but not between backward and the step"},
    ),
    "unscale": Kind(
        "clipping",
        {"first": "gradients were unscaled before they were clipped"},
        {"late": "they are clipped while still scaled"},
    ),
    "zero": Kind(
        "zeroing",
        {"outside": "zero_grad was not called between backward and the step"},
        {"between": "it is"},
    ),
    "scheduler": Kind(
        "scheduler",
        {"once": "the scheduler stepped once", "not": "the scheduler did not step with the optimizer"},
        {
            "not": "it does not step",
            "once": "it steps each time",
            "several": "it steps several times",
            "absent": "there is no scheduler",
        },
        neutral=("once for each process",),  # as Accelerate does by design
        allows=lambda held, seen: (held, seen) == ("not", "absent"),
    ),
    "scheduler_order": Kind(
        "scheduler", {"after": "the scheduler stepped after the optimizer"}, {"before": "it steps before it"}
    ),
    "scheduler_start": Kind(
        "scheduler",
        {"after": "the optimizer took its first step before the scheduler did"},
        {"early": "the scheduler goes first, which skips the first rate"},
        unit="start",
        support=1,
    ),
    # What a call does
    "gradients": Kind(
        "zeroing", {"cleared": "the last step's gradients had been cleared"}, {"carried over": "they are carried over"}
    ),
    "updates": Kind("parameters", {"updated": "{subject} was updated"}, {"not updated": "it is not"}, patience=6),
    "train_random": Kind(
        "mode", {"draws": "the training forward pass drew random numbers"}, {"none": "it draws none"}, patience=5
    ),
    "eval_random": Kind(
        "evaluation",
        {"none": "eval mode drew no random numbers"},
        {"draws": "it draws some, as if dropout were still on"},
        unit="evaluation",
        support=1,
    ),
    "first_use": Kind(
        "evaluation",
        {"trained": "the model's first forward pass was in training mode"},
        {"evaluated": "it is evaluated first, before spectral norm has estimated its scale"},
        unit="start",
        support=1,
    ),
    # Modes, the trainable set, dtypes and devices
    "mode": Kind("mode", {"train": "the model was in training mode"}, {"eval": "it is in eval mode"}),
    "layer_mode": Kind(
        "mode",
        {"train": "every {subject} layer was in training mode", "eval": "every {subject} layer was in eval mode"},
        {"train": "they are in training mode", "eval": "they are in eval mode", "mixed": "only some are"},
    ),
    "trainable": Kind(
        "parameters",
        {"all": "{subject} was trainable", "none": "{subject} was frozen", "some": "{subject} was partly frozen"},
        {"all": "it is all trainable", "none": "it is frozen", "some": "it is partly frozen"},
        allows=lambda held, seen: {held, seen} == {"none", "some"},  # "the first two layers", at another depth
    ),
    "frozen_count": Kind("parameters", {ANY: "{value} of {subject} were frozen"}, {ANY: "{value} are"}),
    "tied": Kind(
        "parameters", {"tied": "{subject} was tied to another weight"}, {"separate": "it is not"}, support=1, patience=1
    ),
    "weight_dtype": Kind("precision", {ANY: "the weights were {value}"}, {ANY: "they are {value}"}, support=1),
    "compute_dtype": Kind(
        "precision",
        {ANY: "matrix products gave {value}"},
        {ANY: "they give {value}"},
        unit="batch",
        allows=_gained_mixed_precision,
    ),
    "output_dtype": Kind(
        "precision",
        {ANY: "the model's output was {value}"},
        {ANY: "it is {value}"},
        unit="batch",
        allows=_gained_mixed_precision,
    ),
    "device": Kind(
        "device",
        {ANY: "the weights were on {value}"},
        {ANY: "they are on {value}"},
        support=1,
        allows=lambda held, seen: "cpu" in held or "cpu" not in seen,  # a trial on a CPU may vouch for a GPU run
    ),
    # The loss and the data
    "loss_input": Kind("loss", {"logits": "the loss was given logits"}, {ANY: "it is given a {value}"}, unit="batch"),
    "loss_shapes": Kind(
        "loss", {"paired": "each prediction met one target"}, {"crossed": "each meets every target"}, unit="batch"
    ),
    "labels": Kind(
        "loss",
        {"present": "some labels counted"},
        {"all ignored": "none do"},
        unit="batch",
        patience=5,
        neutral=("not used", "only other terms"),
    ),
    "input_scale": Kind(
        "data", {"measured": "the inputs had a size of {value}"}, {ANY: "it is {value}"}, unit="batch", slack=8.0
    ),
    "batch_form": Kind("data", {ANY: "{subject} was {value}"}, {ANY: "it is {value}"}, unit="batch"),
    "batch_lengths": Kind(
        "data", {"equal": "the fields of a batch had one length"}, {"different": "they do not"}, unit="batch"
    ),
    "workers": Kind(
        "workers",
        {"different": "{subject} differed between DataLoader workers"},
        {"same": "it is the same from each, as when they share a random seed"},
        unit="batch",
        support=2,
    ),
    # Between ranks
    "rank_weights": Kind("replicas", {"same": "{subject} was equal between ranks"}, {"different": "it differs"}),
    "rank_data": Kind(
        "sharding",
        {"different": "the ranks had different batches", "same": "the ranks had the same batch"},
        {"same": "they have the same", "different": "they have different ones"},
    ),
    # Traced functions, whose subjects begin with the function's name
    "trace_form": Kind("", {ANY: "{subject} was {value}"}, {ANY: "it is {value}"}, unit="call", support=1),
    "trace_length": Kind(
        "", {"equal": "{subject} had the same length"}, {"different": "they differ"}, unit="call", support=1, patience=1
    ),
    "trace_limit": Kind(
        "",
        {"reached": "{subject} was kept"},
        {"over": "it is exceeded"},
        unit="call",
        support=1,
        patience=1,
        neutral=("under",),
    ),
    "trace_repeat": Kind(
        "",
        {"once": "{subject} was given a module or parameter that it had not had before"},
        {"again": "it is given the same one again"},
        unit="call",
        support=2,
        patience=1,
    ),
    "trace_step": Kind("", {"called": "{subject} was called"}, {"not called": "it is not"}),
    "trace_ranks": Kind(
        "", {"same": "{subject} had like arguments on each rank"}, {"different": "they differ between ranks"}
    ),
}


def clause(wordings: Mapping[str, str], subject: str, value: str, key: str | None = None) -> str:
    wording = wordings.get(key or value, wordings.get(ANY, "it is {value}"))
    return wording.format(subject=subject, value=value)
