"""Measurements of what the model and the loss are given. They hold counts and row numbers, never a sample's content."""

from __future__ import annotations

from dataclasses import dataclass, field

from mlflow_doctor.core.evidence.measurement import Measurement


@dataclass
class BadRow(Measurement):
    """A row that holds NaN or infinity, in a batch whose loss was not finite."""

    kind = "bad-rows"

    step: int
    field: str
    position: int
    """In its batch."""
    index: int | None
    """In the dataset, if the batch came from a DataLoader with a sampler."""
    location: str


@dataclass
class LossJump(Measurement):
    """One of the steps whose loss was furthest above its recent level, or the first whose loss was not finite."""

    kind = "loss-jumps"

    step: int
    loss: float
    ratio: float
    rows: list[int]
    """The first of its rows, by their indices in the dataset."""
    more_rows: int = 0


@dataclass
class TokenBatches(Measurement):
    """Totals over the sampled batches of a model that takes token ids, in one stage. The latest comes first."""

    kind = "token-batches"

    step: int
    location: str
    batches: int = 0
    is_causal: bool | None = None
    """Each position sees only those before it. None if that could not be seen."""
    pad_token: int | None = None
    end_token: int | None = None
    model_line: str = ""
    """The user's line that calls the model. `location` is that of the loss."""

    # The first input, where its attention could be seen.
    attended: int = 0
    attended_padding: int = 0
    """Positions of padding that no mask kept from the attention."""
    is_left_padded: bool = False
    has_one_length: bool = False
    """Every batch was padded to the same length."""
    expects_mask: bool = False
    """The model's config is of a kind that is trained with an attention mask."""

    # The targets that the loss was given, position by position.
    offsets: dict[int, int] = field(default_factory=dict)
    """The number of batches in which the target at each position was the input this many positions later."""
    may_shift_inside: bool = False
    """The model cuts, pads or joins its sequence, so the positions of its inputs and outputs may differ."""
    labels: int = 0
    padding_labels: int = 0
    may_generate_padding: bool = False
    """No mask hides those positions, and it is not a model of next tokens that declares the token as its pad."""

    # Rows, for a model that predicts the next token.
    rows: int = 0
    length: int = 0
    """Of the longest."""
    rows_without_label: int = 0
    """These fill the whole length."""
    rows_cut_in_the_answer: int = 0
    """These begin with an ignored prompt or with a template, and fill the whole length with no end token."""
    end_labels: int = 0
    rows_with_ignored_end: int = 0
    """They hold an end token that is not a label, though the token before it is."""
    rows_padded_with_end: int = 0
    """They have labels up to their padding, which is the end token."""
    has_closing_token: bool = False
    """Nearly all rows' labels end in one and the same token."""
    closing_token_is_added: bool = False
    """That token is among the last of the vocabulary, where a chat template's own tokens are."""
    distinct_phrases: float = 0.0
    """The share of the runs of six targets that occur once."""
    evenness: float = 1.0
    """The entropy of the targets' frequencies, over the most that so many distinct tokens could have."""


@dataclass
class ClassLabels(Measurement):
    """The labels of a loss that has one for each row."""

    kind = "class-labels"

    step: int
    location: str
    classes: int
    batch_size: int
    counts: list[int] = field(default_factory=list)
    """Of the commonest labels in training, from the largest."""
    is_whole_epoch: bool = False
    """Every batch of an epoch has been counted."""
    held_out: int = 0
    held_out_unseen: int = 0
    """Rows of evaluation, and those of them whose label was never counted in training."""

    # A stretch is a run of rows with one label. They are followed until the first epoch ends or a label comes back.
    stretches: list[int] = field(default_factory=list)
    """The rows that were read of each."""
    first_stretch_batches: int = 0
    is_sorted: bool = True
    came_back: bool = False
    loader_length: int | None = None
    takes_series: bool = False
    """The model reads floating-point sequences with a recurrent layer or a 1-D convolution."""


@dataclass
class EpochOrder(Measurement):
    """Whether a shuffling sampler began each epoch with the same rows as the one before."""

    kind = "epoch-order"

    sampler: str
    has_set_epoch: bool
    step: int
    location: str
    same: int = 0
    different: int = 0


@dataclass
class HeldOutSteps(Measurement):
    """The first steps that the training optimizer took in eval mode, on another dataset than its own."""

    kind = "held-out-steps"

    step: int
    location: str
    in_a_row: int = 0
    """Of those that were sampled."""
    training_went_on: bool = False
    """That optimizer was back on its own dataset when `eval()` was next called."""
    was_undone: bool = False
    """A state dict was loaded before then."""
    other_datasets: int = 0
    """How many besides those two the model had been evaluated on by then. All data with no DataLoader counts as one."""


@dataclass
class SplitInputs(Measurement):
    """The mean and the standard deviation of what enters a model, for a few batches of training and of evaluation.

    An input has one of these for each dataset that is evaluated, in the order in which they came.
    """

    kind = "split-inputs"

    name: str
    dimensions: int
    training: list[tuple[float, float]] = field(default_factory=list)
    evaluation: list[tuple[float, float]] = field(default_factory=list)
    step: int = 0
    location: str = ""
    training_range: tuple[float, float] | None = None
    evaluation_range: tuple[float, float] | None = None
    """The lowest and the highest value that was read."""
