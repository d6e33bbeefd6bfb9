import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.climbs import loss_suffered
from mlflow_doctor.analysis.curves.gradients import gradient_norms
from mlflow_doctor.analysis.curves.progress import improved_since
from mlflow_doctor.analysis.curves.quoting import point
from mlflow_doctor.analysis.curves.setup import Framework, setup
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.updates import NanWeights
from mlflow_doctor.core.roles import ROLES
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, trailing
from mlflow_doctor.core.text import counted, listed, number

_SCALER_STEPS = 25
"""A gradient scaler overflows on its first steps by design, until it has found its scale."""
_LASTING_LOSSES = 3
"""This many bad losses in a row are no single bad batch."""
_LASTING_POINTS = 5
"""The gradient and early validation get this many points."""
_FREQUENT_LOSSES = 0.1
"""An infinite loss is no longer rare at this share of the points."""
_FEWEST_FOR_SHARE = 50
"""That share is counted over at least this many points."""
_FREQUENT_OVERFLOWS = 1 / 5
"""A scaler that has found its scale skips far fewer than this share of the steps."""
_FEWEST_OVERFLOWS = 10
"""Fewer overflows than this are never frequent."""
_RUN_UP_POINTS = 10
"""A last infinite loss is critical if the loss had already suffered within this many points."""
_SETTLED_EVALUATIONS = 10
"""After this many good evaluations, running statistics no longer lag the weights."""
_MOST_SHOWN = 5
"""This many other metrics are listed as evidence."""


@dataclass
class NonFinite(Detector):
    """A metric became NaN or infinite.

    One NaN in the loss usually reaches every weight at the next step, and the rest of the run is wasted. The
    Trainer hides this: it logs a loss of 0 beside a NaN gradient norm. DeepSpeed hides that norm too, behind -1 or
    a constant such as 1.414.

    Every metric is covered, graded by what it means. A loss, gradient norm or learning rate that stays
    non-finite is critical. A NaN loss that recovered, or a validation loss that ends non-finite, is a warning.
    A rare infinite loss (CTC), an overflow under fp16 loss scaling and a NaN in any other metric are info. Weights
    that the probe finds to hold NaN are critical, whatever was logged.

    A scan reads only the last value of a metric that no rule needs, so there it counts only if it ends non-finite. On a
    GPU, the first layer to go NaN is named only if the weights stayed finite, as they do under a GradScaler.

    Bad:

        loss = -(targets * logits.softmax(-1).log()).sum(-1).mean()  # the log of 0

    Mended:

        loss = F.cross_entropy(logits, targets)
    """

    rule = "non-finite"
    uses = ("loss", "eval_loss", "grad_norm", "lr", "loop")
    explains = ("loss-collapse", "not-learning", "plateau", "gradient-vanishing", "lr-anomaly")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        weights = run.evidence.get(NanWeights)
        if not run.metrics and not run.series("grad_norm") and weights is None:
            raise NotChecked("no metric was logged")
        curves = (
            *((series, _grade_loss) for series in _optimised_losses(run)),
            (run.derive(gradient_norms), _grade_gradient),
            (run.series("eval_loss"), _grade_validation),
            (run.series("lr"), _grade_rate),
        )
        graded = [(grade(run, series), series) for series, grade in curves if len(series.finite()) < len(series)]
        judged = {series.name for series, _ in curves}
        others = [name for name, summary in run.metrics.items() if summary.non_finite and name not in judged]
        is_critical = any(severity is Severity.CRITICAL for severity, _ in graded)
        if weights is not None and not is_critical:
            yield self._of_weights(run, weights)
        elif graded:
            severity, series = max(graded, key=lambda each: each[0].rank)
            yield self._of_curve(run, severity, series, [each for _, each in graded if each is not series])
        elif others:
            yield self._of_side_metrics(run, others)

    def _of_weights(self, run: Run, weights: NanWeights) -> Diagnosis:
        seen = f"{weights.broken:,} of {weights.tensors:,} trained tensors, seen at optimizer step {weights.step:,}"
        loss = run.series("loss").finite()
        sound_steps = loss.steps[loss.values != 0]  # The Trainer logs 0 for NaN.
        last_good = None
        if len(sound_steps):
            last_good = advice.last_sound_step(run, int(sound_steps[-1]))
        return self.diagnose(
            Severity.CRITICAL,
            "The weights became NaN",
            step=weights.step,
            last_good_step=last_good,
            confidence=0.99,
            explanation="Once a NaN reaches the weights it stays there, and no later step can learn.",
            evidence=[Evidence("weights", seen), *advice.first_layer(run, self.rule)],
            suggestions=[
                "Find the operation that gives NaN with torch.autograd.set_detect_anomaly(True).",
                *advice.roll_back(run, last_good),
            ],
        )

    def _of_curve(self, run: Run, severity: Severity, series: Series, others: list[Series]) -> Diagnosis:
        bad = ~np.isfinite(series.values)
        lasting = trailing(bad)
        if lasting and severity > Severity.INFO:
            position = len(series) - lasting
        else:
            position = int(bad.argmax())
        step = int(series.steps[position])
        last_good = None
        if lasting and position:
            last_good = advice.last_sound_step(run, int(series.steps[position - 1]))
        if severity is Severity.CRITICAL:
            explanation = "Once a NaN reaches the weights it stays there, and no later step can learn."
            resume_at = last_good
        else:
            explanation = "Some batch gave a value that could not be computed. The weights seem unharmed so far."
            resume_at = None
        is_sure = lasting > 1 or _is_hidden_by_trainer(run, series, step)
        return self.diagnose(
            severity,
            _problem(series, position),
            step=step,
            count=int(bad[0] + (bad[1:] & ~bad[:-1]).sum()),
            last_good_step=last_good,
            confidence=0.99 if is_sure else 0.9,
            explanation=explanation,
            evidence=self._evidence(run, series, others, step),
            suggestions=self._advice(run, series, step, resume_at),
        )

    def _evidence(self, run: Run, series: Series, others: list[Series], step: int) -> list[Evidence]:
        evidence = [_observed(each) for each in (series, *others)]
        evidence += advice.first_layer(run, self.rule)
        evidence += advice.rows_of(run, step, math.nan)
        if series.role == "grad_norm":
            logged = run.series("grad_norm").at(step)
            if math.isfinite(logged):
                evidence.append(Evidence(series.name, f"logged as {number(logged)}, which is how DeepSpeed shows NaN"))
        if _is_hidden_by_trainer(run, series, step):
            evidence.append(Evidence(run.series("loss").name, "logged as 0, which is how the Trainer shows NaN"))
        return evidence

    def _advice(self, run: Run, series: Series, step: int, last_good: int | None) -> list[str]:
        data = "NaN inputs, a log or a division at zero, or labels that are all ignored"
        if series.role == "lr":
            return ["Check the scheduler's arguments: zero total or warm-up steps make it divide by zero."]
        if series.role == "eval_loss":
            return [f"Check the validation data for {data}."]
        tips = [f"Check the batches just before step {step} for {data}."]
        if run.derive(setup).fp16:
            tips.insert(0, "Train in bf16 or fp32: fp16 overflows above 65,504.")
        framework = run.derive(setup).framework
        if framework is Framework.KERAS:
            tips.append("Add keras.callbacks.TerminateOnNaN() to stop at the first such batch.")
        elif framework is not Framework.BOOSTING:
            tips.append("In PyTorch, torch.autograd.set_detect_anomaly(True) finds the operation.")
        return [tips[0], *advice.roll_back(run, last_good), *tips[1:]]

    def _of_side_metrics(self, run: Run, names: list[str]) -> Diagnosis:
        summaries = {name: run.metrics[name] for name in names}
        verb = "was" if len(names) == 1 else "were"
        return self.diagnose(
            Severity.INFO,
            f"{listed(names)} {verb} not always finite",
            step=min(summary.first_non_finite_step or 0 for summary in summaries.values()),
            confidence=0.99,
            explanation="The loss is unaffected. A score is often undefined early on, as for a class never predicted.",
            evidence=[
                Evidence(name, f"not finite at {summary.non_finite:,} of {counted(summary.count, 'point')}")
                for name, summary in list(summaries.items())[:_MOST_SHOWN]
            ],
            suggestions=["If checkpoints or early stopping depend on it, give the undefined case a value."],
        )


def _optimised_losses(run: Run) -> list[Series]:
    """Return the main loss or, where no total stands for them, all the losses, as a GAN's two are."""
    main = run.series("loss")
    if run.curves.part(main):
        return run.all_series("loss")
    return [main]


def _is_hidden_by_trainer(run: Run, series: Series, step: int) -> bool:
    """Return whether this is a bad gradient norm beside the loss of 0 that the Trainer logs for NaN."""
    return series.role == "grad_norm" and run.series("loss").at(step) == 0


def _problem(series: Series, position: int) -> str:
    what = f"The {ROLES[series.role or 'loss']}"
    kind = "NaN" if math.isnan(series.values[position]) else "infinite"
    bad = ~np.isfinite(series.values)
    if not bad[-1]:
        return f"{what} was {kind} at {counted(int(bad.sum()), 'point')}, and recovered"
    if position:
        return f"{what} became {kind}"
    return f"{what} is {kind} from the start"


def _observed(series: Series) -> Evidence:
    bad = ~np.isfinite(series.values)
    first = int(bad.argmax())
    onset = point(series, first)
    if first:
        onset += f", after {point(series, first - 1)}"
    share = f"{int(bad.sum()):,} of {counted(len(series), 'point')} not finite"
    return Evidence(series.name, f"{onset}; {share}")


def _grade_loss(run: Run, series: Series) -> Severity:
    bad = ~np.isfinite(series.values)
    nan = np.isnan(series.values)
    lasting = trailing(bad)
    if lasting >= _LASTING_LOSSES:
        return Severity.CRITICAL
    skips_bad_steps = run.derive(setup).fp16 or bad.sum() > lasting
    if nan[-1] and (run.finished or not skips_bad_steps):
        return Severity.CRITICAL
    ended_bad = run.finished and lasting > 0
    if ended_bad and (lasting > 1 or loss_suffered(run, series.tail(_RUN_UP_POINTS).steps[0])):
        return Severity.CRITICAL
    is_frequent = bad.sum() / max(len(series), _FEWEST_FOR_SHARE) > _FREQUENT_LOSSES
    is_unexpected_nan = nan.any() and not run.derive(setup).fp16
    if is_frequent or is_unexpected_nan:
        return Severity.WARNING
    return Severity.INFO


def _grade_gradient(run: Run, series: Series) -> Severity:
    bad = ~np.isfinite(series.values)
    lasting = trailing(bad)
    if lasting:
        since = series.steps[-lasting]
        if _loss_has_died(run, since):
            return Severity.CRITICAL
        if lasting >= _LASTING_POINTS and series.steps[-1] - since >= _SCALER_STEPS:
            if improved_since(run, since):
                return Severity.WARNING
            return Severity.CRITICAL
    settled = bad[series.steps > series.steps[0] + _SCALER_STEPS]
    is_frequent = settled.sum() >= max(_FEWEST_OVERFLOWS, len(settled) * _FREQUENT_OVERFLOWS)
    if is_frequent:
        return Severity.WARNING
    return Severity.INFO


def _loss_has_died(run: Run, since: int) -> bool:
    """Return whether the latest loss is 0 or NaN, and was logged at or after this step."""
    loss = run.series("loss")
    if not loss or run.derive(setup).is_policy:
        return False
    is_dead = loss.values[-1] == 0 or math.isnan(loss.values[-1])
    return bool(is_dead and loss.steps[-1] >= since)


def _grade_validation(run: Run, series: Series) -> Severity:
    lasting = trailing(~np.isfinite(series.values))
    if not lasting:
        return Severity.INFO
    if run.finished:
        return Severity.WARNING
    # Running statistics lag the weights early on, so a first validation pass may overflow and later ones recover.
    has_settled = series.steps[-1] > run.derive(setup).warm_until and len(series) - lasting >= _SETTLED_EVALUATIONS
    if has_settled or lasting >= _LASTING_POINTS:
        return Severity.WARNING
    return Severity.INFO


def _grade_rate(run: Run, series: Series) -> Severity:
    if trailing(~np.isfinite(series.values)) > 1:
        return Severity.CRITICAL
    return Severity.INFO
