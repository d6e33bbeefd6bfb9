"""What a verdict does not cover, for the report's summary and notes."""

from collections.abc import Collection

from mlflow_doctor.analysis.curves.objective import is_preference_tuning
from mlflow_doctor.analysis.curves.setup import Framework, setup
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.run import Run


def unseen(run: Run) -> list[str]:
    """The whole kinds of evidence that this training could have had, and lacks."""
    if not run.has_training:
        return []
    known, missing = run.derive(setup), []
    if LoopCounts not in run.evidence.classes() and known.framework is not Framework.BOOSTING:
        missing.append("the training loop was not observed")
    if not (run.series("eval_loss") or run.series("eval_score") or known.meaningless_level):
        missing.append("no validation was logged")
    return missing


def plugin_notes(run: Run, rules: Collection[str]) -> list[str]:
    """`rules` are those that are installed."""
    samples_text = run.param("num_generations") or any(
        "completions/" in name or "objective/" in name for name in run.metrics
    )
    if "kl-runaway" in rules or not (samples_text or is_preference_tuning(run)):
        return []
    return ["This looks like DPO or reinforcement learning of a language model. mlflow-doctor-llm has rules for those."]
