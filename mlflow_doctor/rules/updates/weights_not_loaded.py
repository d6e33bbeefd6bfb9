"""The rule weights-not-loaded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.state import PartialLoad
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.loop import reading
from mlflow_doctor.rules.updates.resuming import Resume, resume

_LEAST_FALL, _UNDONE = 0.3, 0.8
"""The loss must have fallen by this share before a resume, and be back by this share of that fall after it."""
_LAST_POINTS = 5
"""The level before the resume is the median of this many."""


@dataclass
class WeightsNotLoaded(Detector):
    """A checkpoint's weights did not reach the model.

    `strict=False` hides keys that do not match, as when the checkpoint was saved from inside a wrapper and its keys
    begin with `module.` or `_orig_mod.`. The model then trains from its random weights.

    Fires when a change of prefix would match more keys than were loaded, when no key matched at all, or when the loss
    after a resume is back where the run began. A new head, tied weights, an adapter and a shard are quiet.

    Bad:

        model.load_state_dict(torch.load("ddp.pt"), strict=False)

    Mended:

        model.load_state_dict({key.removeprefix("module."): value for key, value in torch.load("ddp.pt").items()})
    """

    rule = "weights-not-loaded"
    needs = ("loop",)
    uses = ("loss",)
    explains = (*reading.POOR_LEARNING, *reading.INSTABILITY, "state-not-restored", "overfitting", "lr-anomaly")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        if reason := reading.why_unobserved(run, "saved state", PartialLoad.kind):
            raise NotChecked(reason)
        failed = [each for each in run.evidence.all(PartialLoad) if each.would_match > each.loaded or not each.loaded]
        for load in failed[:1]:
            yield self._keys_differ(load)
        if not failed and (resumed := run.derive(resume)) and _is_back_at_its_start(resumed):
            yield self._starts_again(resumed)

    def _keys_differ(self, load: PartialLoad) -> Diagnosis:
        given = f"it was given {load.unexpected_key}" if load.unexpected_key else "it was given no key"
        fix = "Compare the checkpoint's keys with model.state_dict().keys(). It may hold the weights under one key."
        if load.would_match:
            changes = [
                f"{verb} the prefix {prefix!r}"
                for verb, prefix in (("remove", load.remove_prefix), ("add", load.add_prefix))
                if prefix
            ]
            fix = f"In the checkpoint's keys, {' and '.join(changes)}. Then {load.would_match:,} more match."
        return self.diagnose(
            Severity.CRITICAL if load.would_match else Severity.WARNING,
            f"{load.missing:,} of the {load.missing + load.loaded:,} tensors of {load.module} were not loaded",
            explanation="The keys of the checkpoint are not those of the model, and strict=False let that pass.",
            confidence=0.95,
            step=load.step,
            evidence=[
                Evidence(load.module, f"it wants {load.missing_key}, and {given}"),
                *reading.located(load.location, "the weights are loaded here"),
            ],
            suggestions=[fix, "Load with strict=True, or check the missing_keys that it returns."],
        )

    def _starts_again(self, resumed: Resume) -> Diagnosis:
        before, after = resumed.before, resumed.after
        first, last, again = map(number, (before.values[0], before.values[-1], after.values[0]))
        seen = f"{first} at first, {last} before the resume, and {again} after it"
        return self.diagnose(
            Severity.CRITICAL,
            "After the resume, the loss is back where the run began",
            explanation="The model scores as an untrained one, so the checkpoint's weights did not reach it.",
            confidence=0.85,
            step=after.steps[0],
            evidence=[Evidence(after.name, seen), *reading.located(resumed.start.location, "training goes on here")],
            suggestions=[
                "Load the checkpoint into the model that is trained, after any step that initialises weights."
            ],
        )


def _is_back_at_its_start(resumed: Resume) -> bool:
    if len(resumed.before) < 2:
        return False
    first, last = resumed.before.values[0], median(resumed.before.values[1:][-_LAST_POINTS:])
    has_fallen = first > 0 and last < (1 - _LEAST_FALL) * first
    return bool(has_fallen and _UNDONE <= (resumed.after.values[0] - last) / (first - last) <= 1 / _UNDONE**2)
