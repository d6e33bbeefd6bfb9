"""The rule weights-not-loaded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.state import PartialLoad, UntrainedCopy
from mlflow_doctor.core.roles import is_of_test, words_of
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.loop import reading
from mlflow_doctor.rules.updates.resuming import Resume, resume

_LEAST_FALL = 0.3
"""The loss must have fallen by this share before a resume."""
_UNDONE = 0.8
"""After the resume, it must be back by this share of that fall."""
_CLOCK_SLACK = 0.001
"""MLflow keeps whole milliseconds."""
_LAST_POINTS = 5
"""The level before the resume is the median of this many."""


@dataclass
class WeightsNotLoaded(Detector):
    """A checkpoint's weights did not reach the model.

    `strict=False` hides keys that do not match, as when the checkpoint was saved from inside a wrapper and its keys
    begin with `module.` or `_orig_mod.`. The model then trains from its random weights.

    Fires when a change of prefix would match more keys than were loaded, when no key matched at all, or when the loss
    after a resume is back where the run began. It also fires when the only test is that of a new model with the weights
    that training began from. A new head, tied weights, an adapter's keys, a shard and a baseline are quiet.

    Keys that `from_pretrained` leaves out are not seen, since it does not call `load_state_dict`. The test of an
    untrained model is noticed only if that model is not compiled, and its metric has `test` in its name.

    Bad:

        model.load_state_dict(torch.load("ddp.pt"), strict=False)

    Mended:

        model.load_state_dict({key.removeprefix("module."): value for key, value in torch.load("ddp.pt").items()})
    """

    rule = "weights-not-loaded"
    needs = ("loop",)
    uses = ("loss", "eval_loss", "eval_score")
    explains = (*reading.POOR_LEARNING, *reading.INSTABILITY, "state-not-restored", "overfitting", "lr-anomaly")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        reason = reading.why_unobserved(run, "saved state", PartialLoad.kind)
        if reason:
            raise NotChecked(reason)
        for load in run.evidence.all(PartialLoad):
            if load.would_match > load.loaded or not load.loaded:
                yield self._keys_differ(load)
                return
        resumed = run.derive(resume)
        if resumed and _is_back_at_its_start(resumed):
            yield self._starts_again(resumed)
            return
        copy = run.evidence.get(UntrainedCopy)
        if copy is not None and run.finished:
            tests = _closing_tests(run, copy)
            if tests:
                yield self._tests_untrained(copy, tests[0])

    def _tests_untrained(self, copy: UntrainedCopy, test: Series) -> Diagnosis:
        return self.diagnose(
            Severity.WARNING,
            "The closing test ran on the model as it was before training",
            explanation="What was trained, such as an adapter, is missing from it, so the result is not this run's.",
            confidence=0.85,
            location=copy.location,
            evidence=[Evidence(copy.module, f"it had the weights that training began from, and gave {test.name}")],
            suggestions=[
                "Load the trained weights into it first. With PEFT, call PeftModel.from_pretrained(base, folder)."
            ],
        )

    def _keys_differ(self, load: PartialLoad) -> Diagnosis:
        given = load.unexpected_key or "no key"
        if load.would_match:
            severity = Severity.CRITICAL
            fix = f"In the checkpoint's keys, {_change_of_prefix(load)}. Then {load.would_match:,} more match."
        else:
            severity = Severity.WARNING
            fix = "Compare the checkpoint's keys with model.state_dict().keys(). It may hold the weights under one key."
        return self.diagnose(
            severity,
            f"{load.missing:,} of the {load.missing + load.loaded:,} tensors of {load.module} were not loaded",
            explanation="The keys of the checkpoint are not those of the model, and strict=False let that pass.",
            confidence=0.95,
            step=load.step,
            location=load.location,
            evidence=[Evidence(load.module, f"it wants {load.missing_key}, and it was given {given}")],
            suggestions=[fix, "Load with strict=True, or check the missing_keys that it returns."],
        )

    def _starts_again(self, resumed: Resume) -> Diagnosis:
        after = resumed.after
        first = number(resumed.before.values[0])
        last = number(resumed.before.values[-1])
        again = number(after.values[0])
        seen = f"{first} at first, {last} before the resume, and {again} after it"
        return self.diagnose(
            Severity.CRITICAL,
            "After the resume, the loss is back where the run began",
            explanation="The model scores as an untrained one, so the checkpoint's weights did not reach it.",
            confidence=0.85,
            step=after.steps[0],
            location=resumed.start.location,
            evidence=[Evidence(after.name, seen)],
            suggestions=[
                "Load the checkpoint into the model that is trained, after any step that initialises weights."
            ],
        )


def _closing_tests(run: Run, copy: UntrainedCopy) -> list[Series]:
    """Return the test results, if all came from the untrained copy. As a baseline, it would have others beside it."""
    tests = []
    for role in ("eval_loss", "eval_score"):
        tests += [series for series in run.all_series(role) if is_of_test(series.name)]
    kinds = {words_of(series.name)[-1] for series in tests}
    is_measured_twice = len(kinds) < len(tests) or any(len(series) > 1 for series in tests)
    came_earlier = any(series.times is not None and series.times[0] < copy.since - _CLOCK_SLACK for series in tests)
    if is_measured_twice or came_earlier:
        return []
    return tests


def _change_of_prefix(load: PartialLoad) -> str:
    changes = []
    if load.remove_prefix:
        changes.append(f"remove the prefix {load.remove_prefix!r}")
    if load.add_prefix:
        changes.append(f"add the prefix {load.add_prefix!r}")
    return " and ".join(changes)


def _is_back_at_its_start(resumed: Resume) -> bool:
    if len(resumed.before) < 2:
        return False
    first = resumed.before.values[0]
    last = median(resumed.before.values[1:][-_LAST_POINTS:])
    has_fallen = first > 0 and last < (1 - _LEAST_FALL) * first
    if not has_fallen:
        return False
    undone = (resumed.after.values[0] - last) / (first - last)
    return bool(_UNDONE <= undone <= 1 / _UNDONE**2)
