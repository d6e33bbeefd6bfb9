import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.climbs import loss_suffered
from mlflow_doctor.analysis.curves.gradients import gradient_norms
from mlflow_doctor.analysis.curves.progress import improved_since
from mlflow_doctor.analysis.curves.setup import Framework, setup
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.roles import ROLES
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, trailing
from mlflow_doctor.core.text import counted, listed, number

_SCALER_STEPS = 25
"""A gradient scaler overflows on its first steps by design, until it has found its scale."""
_LASTING_LOSSES, _LASTING_POINTS = 3, 5
"""This many bad points in a row are no single bad batch. The gradient and early validation get more than the loss."""
_FREQUENT_LOSSES, _FEWEST_FOR_SHARE = 0.1, 50
"""An infinite loss is no longer rare at this share of the points, counted over at least this many."""
_FREQUENT_OVERFLOWS, _FEWEST_OVERFLOWS = 1 / 5, 10
"""A scaler that has found its scale skips far fewer than this share of the steps."""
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
    A rare infinite loss (CTC), an overflow under fp16 loss scaling and a NaN in any other metric are info.

    Bad:

        loss = -(targets * logits.softmax(-1).log()).sum(-1).mean()  # the log of 0

    Mended:

        loss = F.cross_entropy(logits, targets)
    """

    rule = "non-finite"
    uses = ("loss", "eval_loss", "grad_norm", "lr", "loop")
    explains = ("loss-collapse", "not-learning", "plateau", "gradient-vanishing", "lr-anomaly")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        if not run.metrics and not run.series("grad_norm"):
            raise NotChecked("no metric was logged")
        curves = (
            (run.series("loss"), _loss),
            (run.derive(gradient_norms), _gradient),
            (run.series("eval_loss"), _validation),
            (run.series("lr"), _rate),
        )
        graded = [(grade(run, series), series) for series, grade in curves if len(series.finite()) < len(series)]
        judged = {series.name for series, _ in curves}
        others = [name for name, summary in run.metrics.items() if summary.non_finite and name not in judged]
        if graded:
            severity, series = max(graded, key=lambda each: each[0].rank)
            yield self._of_curve(run, severity, series, [each for _, each in graded if each is not series])
        elif others:
            yield self._of_side_metrics(run, others)

    def _of_curve(self, run: Run, severity: Severity, series: Series, others: list[Series]) -> Diagnosis:
        bad = ~np.isfinite(series.values)
        lasting = trailing(bad)
        position = len(series) - lasting if lasting and severity > Severity.INFO else int(bad.argmax())
        step, kind = int(series.steps[position]), "NaN" if math.isnan(series.values[position]) else "infinite"
        last_good = int(series.steps[position - 1]) if position else None
        if lasting and last_good is not None:
            last_good = advice.last_sound_step(run, last_good)
        hidden = series.role == "grad_norm" and run.series("loss").at(step) == 0
        evidence = [_observed(each) for each in (series, *others)] + advice.first_layer(run, self.rule)
        evidence += advice.rows_of(run, step, math.nan)
        if series.role == "grad_norm" and math.isfinite(logged := run.series("grad_norm").at(step)):
            evidence.append(Evidence(series.name, f"logged as {number(logged)}, which is how DeepSpeed shows NaN"))
        if hidden:
            evidence.append(Evidence(run.series("loss").name, "logged as 0, which is how the Trainer shows NaN"))
        what = f"The {ROLES[series.role or 'loss']}"
        if not lasting:
            problem = f"{what} was {kind} at {counted(int(bad.sum()), 'point')}, and recovered"
        else:
            problem = f"{what} became {kind}" if position else f"{what} is {kind} from the start"
        return self.diagnose(
            severity,
            problem,
            step=step,
            count=int(bad[0] + (bad[1:] & ~bad[:-1]).sum()),
            last_good_step=last_good if lasting else None,
            confidence=0.99 if lasting > 1 or hidden else 0.9,
            explanation="Once a NaN reaches the weights it stays there, and no later step can learn."
            if severity is Severity.CRITICAL
            else "Some batch gave a value that could not be computed. The weights seem unharmed so far.",
            evidence=evidence,
            suggestions=self._advice(run, series, step, last_good if severity is Severity.CRITICAL else None),
        )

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
        return [*advice.roll_back(run, last_good), *tips]

    def _of_side_metrics(self, run: Run, names: list[str]) -> Diagnosis:
        summaries = {name: run.metrics[name] for name in names}
        return self.diagnose(
            Severity.INFO,
            f"{listed(names)} {'was' if len(names) == 1 else 'were'} not always finite",
            step=min(summary.first_non_finite_step or 0 for summary in summaries.values()),
            confidence=0.99,
            explanation="The loss is unaffected. A score is often undefined early on, as for a class never predicted.",
            evidence=[
                Evidence(name, f"not finite at {summary.non_finite:,} of {counted(summary.count, 'point')}")
                for name, summary in list(summaries.items())[:_MOST_SHOWN]
            ],
            suggestions=["If checkpoints or early stopping depend on it, give the undefined case a value."],
        )


def _observed(series: Series) -> Evidence:
    bad = ~np.isfinite(series.values)
    first = int(bad.argmax())
    before = f", after {number(series.values[first - 1])} at step {series.steps[first - 1]}" if first else ""
    share = f"{int(bad.sum()):,} of {counted(len(series), 'point')} not finite"
    return Evidence(series.name, f"{series.values[first]} at step {series.steps[first]}{before}; {share}")


def _loss(run: Run, series: Series) -> Severity:
    bad, nan = ~np.isfinite(series.values), np.isnan(series.values)
    lasting, share = trailing(bad), bad.sum() / max(len(series), _FEWEST_FOR_SHARE)
    skips_bad_steps = run.derive(setup).fp16 or bad.sum() > lasting
    if lasting >= _LASTING_LOSSES or (lasting and nan[-1] and (run.finished or not skips_bad_steps)):
        return Severity.CRITICAL
    if run.finished and lasting and (lasting > 1 or loss_suffered(run, series.tail(_RUN_UP_POINTS).steps[0])):
        return Severity.CRITICAL
    is_unexpected_nan = nan.any() and not run.derive(setup).fp16
    return Severity.WARNING if share > _FREQUENT_LOSSES or is_unexpected_nan else Severity.INFO


def _gradient(run: Run, series: Series) -> Severity:
    bad = ~np.isfinite(series.values)
    lasting, loss = trailing(bad), run.series("loss")
    if lasting:
        since = series.steps[-lasting]
        if loss and not abs(loss.values[-1]) > 0 and not run.derive(setup).is_policy and loss.steps[-1] >= since:
            return Severity.CRITICAL
        if lasting >= _LASTING_POINTS and series.steps[-1] - since >= _SCALER_STEPS:
            return Severity.WARNING if improved_since(run, since) else Severity.CRITICAL
    settled = bad[series.steps > series.steps[0] + _SCALER_STEPS]
    is_frequent = settled.sum() >= max(_FEWEST_OVERFLOWS, len(settled) * _FREQUENT_OVERFLOWS)
    return Severity.WARNING if is_frequent else Severity.INFO


def _validation(run: Run, series: Series) -> Severity:
    lasting = trailing(~np.isfinite(series.values))
    if run.finished:
        return Severity.WARNING if lasting else Severity.INFO
    # Running statistics lag the weights early on, so a first validation pass may overflow and later ones recover.
    settled = series.steps[-1] > run.derive(setup).warm_until and len(series) - lasting >= _SETTLED_EVALUATIONS
    return Severity.WARNING if lasting >= (1 if settled else _LASTING_POINTS) else Severity.INFO


def _rate(run: Run, series: Series) -> Severity:
    return Severity.CRITICAL if trailing(~np.isfinite(series.values)) > 1 else Severity.INFO
