"""The questions that the built-in observers ask. Those that only invariants use have plain literals for answers."""

from __future__ import annotations

from typing import Any, Literal

from mlflow_doctor.core.evidence.facts import Answer, Question, Tally


class Match(Answer):
    """Whether two things that were compared are equal."""

    SAME = "same"
    DIFFERENT = "different"

    @classmethod
    def of(cls, first: object, second: object) -> Match:
        if first == second:
            return cls.SAME
        return cls.DIFFERENT


class Mode(Answer):
    """The mode of a model, or of its layers."""

    TRAIN = "train"
    EVAL = "eval"
    MIXED = "mixed"


class Randomness(Answer):
    """Whether a forward pass drew random numbers."""

    DRAWS = "draws"
    NONE = "none"


class Reset(Answer):
    """What became of the last step's gradients."""

    CLEARED = "cleared"
    CARRIED_OVER = "carried over"


class Accumulation(Answer):
    """What became of the gradients of a step's earlier batches."""

    KEPT = "kept"
    ZEROED = "zeroed"


class SchedulerTarget(Answer):
    """Why a scheduler's optimizer is not the one that trains."""

    REPLACED = "replaced"
    """The scheduler's optimizer is idle, and another of its class trains the same parameters."""
    IDLE = "idle"
    """The same, but the other optimizer is of another class."""
    NEXT_STAGE = "next stage"
    """The idle optimizer has begun to step after all."""


class LossInput(Answer):
    """What was last done to the scores that a loss is given."""

    LOGITS = "logits"
    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"
    SIGMOID_INTO_SOFTMAX = "sigmoid before its softmax"
    SOFTMAX_INTO_SIGMOID = "softmax before its sigmoid"
    RELU = "relu"
    SOFTMAX_INTO_NLL = "softmax with no logarithm"


class SoftmaxAxis(Answer):
    """What the dimension holds that a softmax runs over."""

    CLASSES = "classes"
    ONE_UNIT = "one unit"
    OTHER = "other"


class Pairing(Answer):
    """Whether each prediction met one target, or was broadcast to all."""

    PAIRED = "paired"
    BROADCAST = "crossed"


class Labels(Answer):
    """Whether any label of a batch counts in the loss."""

    PRESENT = "present"
    ALL_IGNORED = "all ignored"
    ONLY_OTHER_TERMS = "only other terms"
    """All are ignored, and the loss is not 0. The measured number is the loss over that of a uniform guess."""
    NOT_USED = "not used"


class NewWeights(Answer):
    """How a weight that is made anew on each step is filled."""

    RANDOM = "random"
    FIXED = "fixed"


# The order and count of calls in a step. The subject is an optimizer.
BACKWARDS = Question[Literal["one", "several"]]("backwards")
CLIP = Question[Literal["before", "misplaced", "never"]]("clip")
"""The measured number is the limit."""
UNSCALE = Question[Literal["first", "late"]]("unscale")
"""Asked when gradients are both scaled and clipped. If late, the measured number is the limit over the scale."""
ZERO = Question[Literal["between", "outside"]]("zero")
SCHEDULER = Question[Literal["absent", "not", "once", "several", "once for each process"]]("scheduler")
SCHEDULER_ORDER = Question[Literal["before", "after"]]("scheduler_order")
SCHEDULER_START = Question[Literal["early", "after"]]("scheduler_start")
SCHEDULER_TARGET = Question[SchedulerTarget]("scheduler_target")
"""Details: `scheduler`, its class."""
EMPTY_STEP = Question[Literal["never called"]]("backward")
"""Counted for each step that has no gradient and changes nothing, while backward has never been called."""
BY_HAND = "updates by hand"
"""The subject of `GRADIENT_RESET` in a loop with no optimizer."""
GRADIENT_RESET = Question[Reset]("gradients")
"""Details: how many parameter tensors were `carried` over, of those `followed`."""
ACCUMULATION = Question[Accumulation]("accumulated")
"""Details: how many batches were `zeroed` unused, of the step's `batches`. The measured number is `batches`."""
BATCH_WEIGHT = Question[Literal["measured"]]("batch_weight")
"""The measured number is what one batch's mean loss was multiplied by. Details: the step's `batches`."""
OPTIMIZER_HOLDS = Question[Literal["trainable", "nothing trainable"]]("optimizer_holds")
"""Details: the number of `tensors` that it holds."""

# Parameters. The subject is a pattern of names, or a model.
UPDATES = Question[Literal["updated", "not updated"]]("updates")
TRAINABLE = Question[Literal["all", "some", "none"]]("trainable")
FROZEN_COUNT = Question[str]("frozen_count")
TIED = Question[Literal["tied", "separate"]]("tied")
WEIGHT_DTYPE = Question[str]("weight_dtype")
DEVICE = Question[str]("device")
NEW_WEIGHTS = Question[NewWeights]("fresh_weights")
"""Asked when a layer's weight is another tensor on each step. Details: its `shape`."""

# Train and eval mode.
MODE = Question[Mode]("mode")
"""Details: the kinds of `layers` that eval mode switches off."""
LAYER_MODE = Question[Mode]("layer_mode")
TRAIN_RANDOM = Question[Randomness]("train_random")
EVAL_RANDOM = Question[Randomness]("eval_random")
EVAL_DROPOUT = Question[Literal["on"]]("eval_dropout")
"""Counted when a module in eval mode calls `F.dropout` with `training` true."""

# The loss and the data.
LOSS_INPUT = Question[LossInput]("loss_input")
LARGEST_LOG_PROBABILITY = Question[Literal["measured"]]("log_probability")
"""The subject is a loss function that expects log-probabilities."""
SOFTMAX_AXIS = Question[SoftmaxAxis]("softmax_axis")
"""Details: the `shape` of the scores, and the softmax's `dim`."""
LOSS_SHAPES = Question[Pairing]("loss_shapes")
"""Details: the prediction's `own` shape, that of the `result`, and whether the crossing `may_be_meant`."""
LABELS = Question[Labels]("labels")
"""Details: the number of `labels`, and the `ignore_index`."""
COMPUTE_DTYPE = Question[str]("compute_dtype")
OUTPUT_DTYPE = Question[str]("output_dtype")
INPUT_SCALE = Question[Literal["measured"]]("input_scale")
"""The measured number is the root mean square of the first layer's input. Details: its `low`, `high` and `mean`."""
BATCH_FORM = Question[str]("batch_form")
BATCH_LENGTHS = Question[Literal["equal", "different"]]("batch_lengths")
"""Details: the `lengths` of the fields."""
WORKERS = Question[Match]("workers")

# Between ranks. Details: `rank`, which is ours, and `peer`.
REPLICAS = Question[Match]("replicas")
RANK_BATCHES = Question[Match]("rank_batches")
"""These two are asked only of ranks in one data-parallel group."""
RANK_WEIGHTS = Question[Match]("rank_weights")
RANK_DATA = Question[Match]("rank_data")

# The functions of the `trace` setting. Each subject begins with the function's name.
TRACE_FORM = Question[str]("trace_form")
TRACE_LENGTH = Question[Literal["equal", "different"]]("trace_length")
"""Details: the lengths of the `result` and of the `argument`."""
TRACE_LIMIT = Question[Literal["under", "reached", "over"]]("trace_limit")
"""Details: the `length`, and the `name` and value of the `limit`."""
TRACE_REPEAT = Question[Literal["once", "again"]]("trace_repeat")
TRACE_STEP = Question[Literal["called", "not called"]]("trace_step")
TRACE_RANKS = Question[Match]("trace_ranks")

DETAILS = {
    SCHEDULER_TARGET.kind: "{scheduler}",
    GRADIENT_RESET.kind: "{carried} of {followed} parameter tensors",
    ACCUMULATION.kind: "{zeroed:,} of the {batches:,} batches",
    NEW_WEIGHTS.kind: "{shape}",
    BATCH_WEIGHT.kind: "{batches:,} batches",
    OPTIMIZER_HOLDS.kind: "{tensors:,} parameter tensors",
    SOFTMAX_AXIS.kind: "dim={dim} of scores of shape {shape}",
    MODE.kind: "{layers}",
    LOSS_SHAPES.kind: "predictions of shape {own} were broadcast to {result}",
    LABELS.kind: "all {labels:,} labels equal ignore_index ({ignore_index})",
    INPUT_SCALE.kind: "values from {low:.3g} to {high:.3g}, with mean {mean:.3g}",
    BATCH_LENGTHS.kind: "{lengths}",
    TRACE_LENGTH.kind: "{result:,} for {argument:,}",
    TRACE_LIMIT.kind: "{length:,} with {name}={limit:,}",
    **{each.kind: "ranks {rank} and {peer}" for each in (REPLICAS, RANK_BATCHES, RANK_WEIGHTS, RANK_DATA, TRACE_RANKS)},
}
"""How each question's details read in a sentence. Version 1 stored such phrases, so those may not change."""

_PRECONDITIONS = {
    UNSCALE.kind: "a GradScaler is used with clipping",
    TRAIN_RANDOM.kind: "dropout is on",
    "first_use": "the model has spectral norm",  # Only version 1 asked this.
}


def detail(question: Question[Any] | str, tally: Tally) -> str:
    """Return the tally's details as a phrase, or nothing if it has none."""
    if not tally.details:
        return ""
    if isinstance(question, Question):
        question = question.kind
    return DETAILS.get(question, "").format(**tally.details)


def precondition(question: str, among: int = 0) -> str:
    """Return when the question is asked, in the words of the invariants file."""
    if among:
        return f"there are {among} of them"
    return _PRECONDITIONS.get(question, "")
