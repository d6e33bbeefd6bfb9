"""Which rows went where: into a fit, into a preprocessing step, into a prediction or an evaluation.

Large data is sampled, so a share is of the rows that were compared. No record holds the value of a cell.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from mlflow_doctor.core.evidence.measurement import Measurement

Source = Literal["call", "evaluate", "eval_set", "folds"]
"""What named the rows: the user's own call, `mlflow.models.evaluate`, a fit's validation set, or cross-validation."""


@dataclass
class Predictor:
    """A column that accounts for much of the label by itself."""

    column: str
    share: float
    has_few_values: bool


@dataclass
class Fit(Measurement):
    """One fit of a supervised model. A pipeline, a search or a cross-validation is one fit."""

    kind = "fit"
    when_missing = "no fit of scikit-learn or of a boosting library was seen"
    shows_training = True

    number: int
    model: str
    location: str
    rows: int
    columns: int
    labels_read: int = 0
    """The rows whose label was read. It is 0 for a model with several outputs."""
    distinct_labels: int = 0
    labels_drift: bool = False
    """Whether each label is close to that of the row before, as in a series."""
    is_classifier: bool = False
    is_baseline: bool = False
    """Whether it is a dummy estimator, which is not meant to learn."""
    may_drop_columns: bool = False
    """Whether it is a pipeline, whose model need not get each column."""
    predictors: list[Predictor] = field(default_factory=list)
    """Best first."""


@dataclass
class Copies:
    """The evaluated rows whose inputs equal those of a training row."""

    compared: int
    equal: int
    coverage: float = 1.0
    """The share of the training rows that they were compared with."""
    unlikely: float = 0.0
    """The share of the equal rows whose values are too rare to meet by chance."""
    same_label: float | None = None
    """The share of the equal rows that also have the label of their training row."""
    is_training_set: bool = False
    """Whether these are the very rows of the fit, in the same order."""
    examples: list[tuple[int, int]] = field(default_factory=list)
    """The positions of a few evaluated rows, each with that of its training row."""


@dataclass
class Relatives:
    """Evaluated rows that have a close relative among the training rows, and what its label says of theirs.

    An error is a share of the error of taking any training row's label.
    """

    by: Literal["group", "time", "distance"]
    share: float
    error: float
    """That of taking the relative's label."""
    control_error: float = 1.0
    """That of taking the label of a row that is similar but unrelated."""
    column: str = ""
    group_size: float = 0.0
    """The mean number of training rows in an evaluated row's group."""
    of_classes: bool = False
    """Whether a group's errors count wrong classes. Otherwise they are squares."""


@dataclass
class Windows:
    """The evaluated rows in which three cells in a row are also in a training row, in other columns."""

    share: float
    by_chance: float
    """The same share with the three cells in reverse order."""


@dataclass
class MeanOfLabel:
    """A column that holds the mean label of each row's group, taken over the training and the evaluated rows."""

    column: str
    group_size: float


@dataclass
class MovedColumn:
    """A column whose values are spread otherwise than in training."""

    name: str
    trained: tuple[float, float]
    """The mean and the standard deviation."""
    given: tuple[float, float]
    distance: float
    """The largest gap between the two cumulative distributions, from 0 to 1."""
    factor: float | None
    """The width of the middle 80% of its values over that in training, or None if that was 0."""
    drifts: bool = False
    """Whether it moved from row to row in training too, as a series does, or goes on where training ended."""
    is_blank: bool = False
    """Whether it had many values in training, and now has one or none."""
    resembles: str = ""
    """Another column that has moved, and that was spread like this in training."""


@dataclass
class Shift:
    """How the columns that a model is given differ from those that it was fitted on."""

    compared: int
    moved: int = 0
    columns: list[MovedColumn] = field(default_factory=list)
    """The first of those that moved."""
    standardised: Literal["training", "given"] | None = None
    """The side on which the columns have a deviation of 1 about 0, or a range from 0 to 1, if it is only one."""
    misplaced: list[tuple[str, str]] = field(default_factory=list)
    """For a model that goes by position: the name of a column, and that of the one that it is taken for."""


@dataclass
class Step:
    """A fitted preprocessing step that the evaluated rows have been through."""

    name: str
    location: str
    rows: int
    """Those that it was fitted on."""
    learns: Literal["labels", "rows", "statistics", "nothing"]
    """What it keeps of them. An imputer that fills from other rows keeps "rows", and a scaler "statistics"."""
    saw_evaluated: bool = False
    replaces: str | None = None
    """Where the training rows went through another fit of this step, which learned other values."""


@dataclass
class Quality:
    """How predictions compare with their labels."""

    rows: int
    answers: int | None = None
    """The distinct predictions."""
    classes: int | None = None
    rarest: int | None = None
    """The rows of the rarest class."""
    accuracy: float | None = None
    majority: float | None = None
    mean_recall: float | None = None
    recall_noise: float | None = None
    """The standard deviation of the mean recall of a model that gives these answers blindly."""
    auc: float | None = None
    auc_noise: float | None = None
    r2: float | None = None
    """Against the mean of these labels or of the training labels, whichever is the worse guess."""
    unknown_labels: float = 0.0
    """The share of the rows whose class was not in training."""
    label_factor: float | None = None
    """The spread of the labels over that of the training labels, if the model's own output was scored."""


@dataclass
class Evaluation(Measurement):
    """The rows that a fitted model was given, beside those that it was fitted on."""

    kind = "evaluation"
    when_missing = "no prediction of a fitted model was seen"

    fit: int
    location: str
    rows: int
    source: Source = "call"
    has_labels: bool = False
    """Whether the predictions were scored. If not, they may be for a plot or for use."""
    scores: list[float] = field(default_factory=list)
    """What `score` and the metric functions returned, by which a logged metric can be traced to these rows."""
    copies: Copies | None = None
    relatives: list[Relatives] = field(default_factory=list)
    windows: Windows | None = None
    means_of_label: list[MeanOfLabel] = field(default_factory=list)
    shift: Shift | None = None
    steps: list[Step] = field(default_factory=list)
    quality: Quality | None = None


@dataclass
class FitProgress(Measurement):
    """What is known of a run's fits as a whole."""

    kind = "fit-progress"

    passed_over: int = 0
    """The fits and first predictions that were not examined, because their line had been examined many times."""
    is_registering: bool = False
    """Whether a model of the run has been offered to the registry, so that its evaluation is taken to be over."""


@dataclass
class HeldOutLoader(Measurement):
    """The rows of a DataLoader that is not the training one, beside those of the first epoch."""

    kind = "held-out-loader"

    step: int
    location: str
    copies: Copies | None = None
    """None if its batches could not be compared with those of training."""


@dataclass
class EvaluationPass(Measurement):
    """How much of its table an evaluation in batches has read."""

    kind = "evaluation-pass"

    location: str
    through: Literal["drop_last", "loader", "slices"]
    """What gave the batches: a DataLoader that dropped its last one, any other, or slices of an array or a tensor."""
    total: int
    """The rows that there were to read. It equals `rows` if no more are known of."""
    rows: int
    batches: int
    batch_size: int
    step: int | None = None
    """None for the predictions of a fitted model."""
    is_over: bool = False
    is_scored: bool = False
    """Whether a metric function was given just so many rows."""


@dataclass
class LabelInInput(Measurement):
    """The channel or the column of a network's input that accounts for most of the classes that its loss is given."""

    kind = "label-in-input"

    step: int
    location: str
    best: Predictor | None
    is_spatial: bool
    """Whether there is a label for each position, as in segmentation."""
    has_measurements: bool
    """Whether any channel has many values. If none has, the input is a code that the model may be meant to restore."""


@dataclass
class LossTargets(Measurement):
    """How many of a loss's targets lie where the model's output cannot go."""

    kind = "loss-targets"

    output: Literal["Sigmoid", "Tanh", "Softmax"]
    step: int
    location: str
    batches: int = 0
    unfit: int = 0
    """The elements outside the output's range or, for a softmax, the rows that do not sum to 1."""
    read: int = 0
