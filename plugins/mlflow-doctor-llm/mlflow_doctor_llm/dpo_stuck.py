import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor import Detector, Diagnosis, Evidence, NotChecked, Run, Severity
from mlflow_doctor_llm.reading import first_logged, recent, standard_error


@dataclass
class DpoStuck(Detector):
    """Long after warm-up, the model prefers neither answer of a pair.

    DPO starts at a loss of ln 2 = 0.693, because the policy equals the reference. It is a warning when the loss
    is still there and the reward margin cannot be told from zero. A margin that is small but steadily positive
    is slow learning, and passes.

    It is critical, whatever the loss type, when the margin is exactly zero. That takes a beta of 0, weights that
    do not change, a reference that is the policy itself, or pairs whose two answers are the same.

    Bad:

        DPOConfig(beta=0.0)

    Mended:

        DPOConfig(beta=0.1)
    """

    rule = "dpo-stuck"
    needs = ("loss", "rewards/margins")
    uses = ("lr", "rewards/chosen")
    explains = ("not-learning", "plateau", "gradient-vanishing")
    patience: int = 100
    """Steps after warm-up before the run is judged. A margin of exactly zero is judged after a fifth of them."""
    tolerance: float = 0.005
    """How close to ln 2 the loss must be."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        margins = first_logged(run, "rewards/margins")
        warm = margins.between(_end_of_warm_up(run))
        is_exact = not margins.values.any()
        window = recent(warm, self.patience // 5 if is_exact else self.patience)
        loss = run.series("loss").between(window.steps[0]).median()
        margin = float(window.values.mean())
        is_at_start = abs(loss - math.log(2)) <= self.tolerance and margin <= 2 * standard_error(window)
        has_learned_before = margins.blocks(10).values.max() > 0.1
        if not is_exact and (not is_at_start or has_learned_before):
            return
        yield self.diagnose(
            Severity.CRITICAL if is_exact else Severity.WARNING,
            "The reward margin is exactly 0" if is_exact else "The DPO loss has stayed at ln 2",
            step=int(margins.steps[0]),
            confidence=0.95 if is_exact else 0.8,
            explanation="The model prefers the chosen answers no more than the reference model does.",
            evidence=[
                Evidence(run.series("loss").name, f"a median of {loss:.4f} since step {window.steps[0]}"),
                Evidence(margins.name, "0 at every point" if is_exact else f"a mean of {margin:.2g} in that time"),
            ],
            suggestions=_advice(run, is_exact),
        )


def _end_of_warm_up(run: Run) -> float:
    lr = run.series("lr").finite()
    if len(lr) > 1:
        peak = int(lr.values.argmax())
        if peak == len(lr) - 1:
            raise NotChecked("the learning rate is still warming up")
        return float(lr.steps[peak])
    steps = run.number("warmup_steps") or run.number("warmup_ratio") or 0
    return steps if steps >= 1 else steps * max(run.number("max_steps") or 0, 0)


def _advice(run: Run, is_exact: bool) -> list[str]:
    same_answers = "Print a tokenized pair: truncation by max_length can cut off all that tells its answers apart."
    if run.number("beta") == 0:
        return ["Set beta above 0; 0.1 is usual. At 0 the loss does not depend on the model."]
    if not is_exact:
        return [
            "Try ten times the learning rate. LoRA needs more than full fine-tuning does.",
            "Read twenty pairs, and check that the chosen answer is the better one.",
        ]
    if run.series("rewards/chosen").finite().values.any():  # the policy has moved, and both answers with it
        return [same_answers]
    return [
        "Check that ref_model is a separate copy, or None, and that the model has trainable parameters.",
        same_answers,
    ]
