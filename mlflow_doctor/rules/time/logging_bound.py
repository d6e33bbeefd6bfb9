"""The rule logging-bound."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.time import LOGGING, TimeBudget
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import duration
from mlflow_doctor.rules.loop import reading
from mlflow_doctor.rules.time.budget import TimeRule, part_of, per_step, trusted_budget


@dataclass
class LoggingBound(TimeRule):
    """The loop spends much of its time in MLflow's logging calls.

    By default each call waits for the tracking store, which often takes longer than a training step. Calls from other
    threads, and one long outage of the store, do not count.

    Bad:

        for step, (x, y) in enumerate(loader):
            mlflow.log_metric("loss", train_step(x, y), step=step)

    Mended:

        mlflow.config.enable_async_logging()
        for step, (x, y) in enumerate(loader):
            mlflow.log_metric("loss", train_step(x, y), step=step)
    """

    rule = "logging-bound"
    explains = ("gpu-idle",)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        budget = trusted_budget(run)
        if not budget.logging_calls or not self.is_bound_by(budget, LOGGING):
            return
        whole = budget.whole
        calls = budget.logging_calls
        lost = whole.seconds[LOGGING]
        seen = f"{calls:,}, of {duration(lost / calls)} on average; {budget.synchronous_calls:,} waited for the store"
        yield self.diagnose(
            Severity.WARNING,
            f"MLflow's logging calls take {lost / whole.total:.0%} of the loop's time",
            explanation=f"Logging that did not hold the loop up would save {part_of(lost, whole.total)}.",
            confidence=0.95,
            evidence=[per_step(whole, LOGGING), Evidence("calls", seen)],
            suggestions=list(_advice(run, budget)),
            lost_seconds=lost,
        )


def _advice(run: Run, budget: TimeBudget) -> Iterator[str]:
    most_calls_wait = 2 * budget.synchronous_calls > budget.logging_calls
    if most_calls_wait:
        how = reading.in_its_words(
            run,
            "call mlflow.config.enable_async_logging() before the loop",
            trainer="set MLFLOW_ENABLE_ASYNC_LOGGING=true",
            lightning="pass MLFlowLogger(synchronous=False)",
        )
        yield f"Log in the background: {how}."
    yield reading.in_its_words(
        run,
        "Log every 50th step, and send a step's metrics in one call of mlflow.log_metrics.",
        trainer="Log less often: raise logging_steps in TrainingArguments.",
        lightning="Log less often: raise log_every_n_steps in the Trainer.",
    )
