from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves.chance import is_language_model, now
from mlflow_doctor.analysis.curves.quoting import median_of
from mlflow_doctor.analysis.curves.setup import Framework, setup
from mlflow_doctor.analysis.curves.splits import SCORES, Split, training, validation
from mlflow_doctor.analysis.curves.task import task
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.data import IMPORTANCE_FILE, Data, DatasetProfile, TopFeature
from mlflow_doctor.core.evidence.rows import Fit, LabelInInput
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import listed, number
from mlflow_doctor.rules.rows import learning
from mlflow_doctor.rules.rows.reading import unless_unchecked

_FEWEST_POINTS = 3
"""Fewer evaluations may be luck."""
_ALMOST_NOTHING = 0.02
"""A loss below this share of the first one is almost nothing."""
_ALMOST_NOTHING_FOR_TREES = 0.1
"""Boosting removes a fixed share of the loss in each round, so a short run ends higher than that."""
_ALMOST_NOTHING_FOR_TEXT = 0.1
"""Text ends higher too: even with no causal mask, the last token of each window is still unknown."""
_LEAST_LOSS_OF_TEXT = 0.3
"""Real text costs more nats a token than this."""
_OTHER_TASK = 10
"""A training loss that stays this many times the validation loss may measure a harder task."""
_AT_ONCE = 1 / 10
"""It got there at once if it took less than this share of the run."""
_PERFECT = 0.999
"""An AUC or an accuracy from here upwards is perfect."""
_NOTHING_TO_JUDGE = "no validation loss was logged, and no dataset with labels was given"


@dataclass
class TargetLeak(Detector):
    """The result is too good to be true, because the answer is among the inputs.

    A validation loss that falls to almost nothing almost at once is only info, since easy tasks do that too. It is a
    warning with a second sign: the loss is that of the next token of varied text, which no model can foretell, or, for
    trees, one feature holds nearly all of the importance that autologging stores.

    In a dataset, it names a column that alone tells the label of nearly every row. So it does in the rows of a fit,
    unless the task is plainly easy or the rows are a series. A pipeline may drop the column, so there the held-out
    score must be almost perfect too. In a PyTorch loop, it names the input channel that tells each pixel's class.

    Bad:

        features = table.drop(columns="churned")  # keeps `cancellation_date`

    Mended:

        features = table.drop(columns=["churned", "cancellation_date"])
    """

    rule = "target-leak"
    uses = ("loss", "eval_loss", *SCORES, "loop", Data, TopFeature, Fit, LabelInInput)
    explains = ("loss-collapse", "gradient-vanishing", "plateau")
    importance: float = 0.95
    """The share of the importance that one feature must hold."""
    explained: float = 0.99
    """The share of the labels' variety that one column must account for."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        has_other_rows = LabelInInput in run.evidence or any(fit.labels_read for fit in run.evidence.all(Fit))
        found = list(unless_unchecked(self._in_data_and_curves(run), has_other_rows))
        if all(each.severity is Severity.INFO for each in found):
            found = list(learning.label_among_inputs(self, run, self.explained)) or found
        yield from found

    def _in_data_and_curves(self, run: Run) -> Iterator[Diagnosis]:
        datasets = [each for data in run.evidence.all(Data) for each in data.datasets if each.predictors is not None]
        for dataset in datasets:
            yield from self._in_dataset(dataset)
        split = run.derive(validation)
        if not split and _may_be_language_model(run):
            split = run.derive(training)
        if split and len(split.levels) >= _FEWEST_POINTS and not run.derive(setup).meaningless_level:
            yield from self._in_curves(run, split)
        elif not datasets:
            if split:
                raise NotChecked("fewer than three evaluations")
            raise NotChecked(_NOTHING_TO_JUDGE)

    def _in_dataset(self, dataset: DatasetProfile) -> Iterator[Diagnosis]:
        columns = {name: share for name, share in (dataset.predictors or {}).items() if share >= self.explained}
        if not columns or dataset.held_out:
            return
        severity = Severity.WARNING
        is_lag_of_series = dataset.labels_drift and max(columns.values()) < 1
        if dataset.label_from == "position" or is_lag_of_series:
            severity = Severity.INFO
        names = listed([repr(name) for name in columns])
        yield self.diagnose(
            severity,
            f"In {dataset.name}, the label {dataset.label!r} can be read off {names}",
            confidence=0.85,
            explanation="A model will use that column alone, and fail where it is not yet known.",
            evidence=[Evidence(name, f"accounts for {share:.1%} of the label") for name, share in columns.items()],
            suggestions=[f"Leave {names} out of the inputs, unless it is known before the label is."],
            subject=dataset.name,
            location=dataset.location,
        )

    def _in_curves(self, run: Run, held_out: Split) -> Iterator[Diagnosis]:
        is_boosting = run.derive(setup).framework is Framework.BOOSTING
        is_low_for_text = _may_be_language_model(run) and now(held_out.levels) < _LEAST_LOSS_OF_TEXT
        if is_low_for_text:
            share = _ALMOST_NOTHING_FOR_TEXT
        elif is_boosting:
            share = _ALMOST_NOTHING_FOR_TREES
        else:
            share = _ALMOST_NOTHING
        seen = _almost_perfect(run, held_out, share)
        if not seen:
            return
        position, evidence = seen
        step = held_out.levels.step(position)
        came_at_once = position <= len(held_out.levels) * _AT_ONCE
        if is_boosting:
            run.evidence.require_whole(IMPORTANCE_FILE)
        top = run.evidence.get(TopFeature)
        known = run.derive(task)
        # A training loss also nears 0 when a small text has been seen many times.
        is_on_new_data = known.has_fresh_batches or held_out is run.derive(validation)
        if known.predicts_varied_text and is_on_new_data:
            yield self.diagnose(
                Severity.WARNING,
                "The next token of varied text is foretold almost perfectly",
                step=step,
                confidence=0.9,
                explanation="No model can do that, so this one sees the token that it is asked for.",
                evidence=[evidence],
                suggestions=["Check that attention has a causal mask, and that the labels are shifted by one token."],
            )
        elif top and top.share >= self.importance:
            yield self.diagnose(
                Severity.WARNING,
                f"Validation is almost perfect, and rests on the feature {top.feature!r} alone",
                step=step,
                confidence=0.85,
                explanation="That feature probably holds the label, or something that is known only afterwards.",
                evidence=[evidence, Evidence(top.feature, f"{top.share:.1%} of the importance by {top.by}")],
                suggestions=[f"Train without {top.feature!r}, unless it is known before the label is."],
            )
        elif run.finished and (came_at_once or is_low_for_text or (is_boosting and not top)):
            yield self.diagnose(
                Severity.INFO,
                f"{held_out.name} has been almost perfect since step {step}",
                step=step,
                confidence=0.4,
                explanation="The task may be easy, or the answer may be among the inputs.",
                evidence=[evidence],
                suggestions=["Check that no input holds the label, and that no validation row is also trained on."],
            )


def _may_be_language_model(run: Run) -> bool:
    known = run.derive(task)
    return known.predicts_varied_text or (known.among == "tokens" and is_language_model(run))


def _almost_perfect(run: Run, held_out: Split, share: float) -> tuple[int, Evidence] | None:
    """Return the position from which validation has been almost perfect, and the evidence for it."""
    if held_out.loss is None:
        score = held_out.score
        if not score or not score.kind.is_share or score.now < _PERFECT:
            return None
        position = int((score.points.values >= _PERFECT * score.scale).argmax())
        return position, Evidence(score.points.name, f"now at {median_of(score.now * score.scale)}")
    levels = held_out.loss
    opening = levels.points
    train = run.derive(training)
    if train and train.loss and now(train.loss) < _OTHER_TASK * now(levels):
        # A first loss far above the training loss is a burst, and no level to fall from.
        opening = train.loss.points
    first = float(opening.values[0])
    if levels.offset or not now(levels) < share * first:
        return None
    position = int((levels.points.values < share * first).argmax())
    return position, Evidence(
        held_out.name, f"now at {median_of(now(levels))}; {opening.name} began at {number(first)}"
    )
