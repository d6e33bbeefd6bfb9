"""What a verdict does not cover, for the report's summary and notes."""

from collections.abc import Collection

from mlflow_doctor.analysis.curves.objective import is_preference_tuning
from mlflow_doctor.analysis.curves.setup import Framework, setup
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.rows import Fit
from mlflow_doctor.core.roles import is_of_validation
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.rows import reading


def unseen(run: Run) -> list[str]:
    """Return the whole kinds of evidence that this training could have had, and lacks."""
    if not run.has_training:
        return []
    known = run.derive(setup)
    if Fit in run.evidence and LoopCounts not in run.evidence:
        return _unseen_in_fits(run)
    missing = []
    if LoopCounts not in run.evidence.classes() and known.framework is not Framework.BOOSTING:
        missing.append("the training loop was not observed")
    has_validation = run.series("eval_loss") or run.series("eval_score")
    if not has_validation and not known.meaningless_level:
        if any(map(is_of_validation, run.metrics)):
            missing.append("no validation metric has a name that we know")
        else:
            missing.append("no validation was logged")
    return missing


def _unseen_in_fits(run: Run) -> list[str]:
    is_scored = any(use.is_held_out for use in run.derive(reading.scored))
    if is_scored or run.series("eval_loss"):
        return []
    return ["no scoring of held-out rows was seen"]


def plugin_notes(run: Run, rules: Collection[str]) -> list[str]:
    """Return a note on each plugin that has rules for this kind of run. `rules` are those that are installed."""
    if "kl-runaway" in rules:
        return []
    if not _samples_text(run) and not is_preference_tuning(run):
        return []
    return ["This looks like DPO or reinforcement learning of a language model. mlflow-doctor-llm has rules for those."]


def _samples_text(run: Run) -> bool:
    if run.param("num_generations"):
        return True
    return any("completions/" in name or "objective/" in name for name in run.metrics)
