from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor import Detector, Diagnosis, Evidence, NotChecked, Run, Severity
from mlflow_doctor_llm.reading import first_logged, last_streak, opening, recent


@dataclass
class DpoRewardsFalling(Detector):
    """The chosen answers are becoming less likely, along with the rejected ones.

    DPO rewards only the gap between the two, so both often fall in a good run, and that alone is info. It is a
    warning when the fall has bought almost no margin, or when the log-probability of the chosen answers has
    sunk to several times what it was. The probability has then gone to text that is in neither answer.

    ORPO, CPO and SimPO have no reference model, so their rewards do not start at 0. They are not judged.

    Bad:

        DPOConfig(learning_rate=1e-4, beta=0.01)

    Mended:

        DPOConfig(learning_rate=5e-7, beta=0.1)
    """

    rule = "dpo-rewards-falling"
    needs = ("rewards/chosen", "rewards/rejected")
    uses = ("logps/chosen",)
    window: int = 30
    """The steps over which the present level is taken."""
    min_fall: float = 1.0
    """How far below 0 both rewards must be."""
    min_margin: float = 0.1
    """The margin that makes a fall worth while, as a share of that fall."""
    max_growth: float = 4.0
    """How many times its first size the negative log-probability of the chosen answers may become."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        chosen, rejected = first_logged(run, "rewards/chosen"), first_logged(run, "rewards/rejected")
        window = recent(chosen, self.window)
        chosen_now, rejected_now = window.median(), rejected.between(window.steps[0]).median()
        if not (chosen_now < -self.min_fall and rejected_now < -self.min_fall):
            return
        if chosen.values[0] < chosen_now / 4:
            raise NotChecked("the rewards did not start near 0, as they do against a reference model")
        margin = chosen_now - rejected_now
        evidence = [
            Evidence(chosen.name, f"fell to a median of {chosen_now:.3g}"),
            Evidence(rejected.name, f"fell to a median of {rejected_now:.3g}, which leaves a margin of {margin:.2g}"),
        ]
        logps = run.series("logps/chosen").finite()
        before, now = opening(logps).median(), logps.between(window.steps[0]).median()
        if logps:
            evidence.append(Evidence(logps.name, f"its median went from {before:.4g} to {now:.4g}"))
        is_harmful = margin < self.min_margin * -chosen_now or now < self.max_growth * before < 0
        blocks = chosen.blocks(50)
        fallen = last_streak(blocks, blocks.values < -self.min_fall) or window
        yield self.diagnose(
            Severity.WARNING if is_harmful else Severity.INFO,
            "The rewards of both the chosen and the rejected answers have fallen",
            step=int(fallen.steps[0]),
            confidence=0.75 if is_harmful else 0.4,
            explanation="The model is moving away from both answers, which tends to show as worse text."
            if is_harmful
            else "This is common in DPO, and the margin has grown with it.",
            evidence=evidence,
            suggestions=[
                'Add a supervised term on the chosen answers: loss_type=["sigmoid", "sft"], or rpo_alpha in older TRL.',
                "Halve the learning rate, or raise beta.",
                "Generate from the latest checkpoint and from an early one, and compare.",
            ],
        )
