"""How the loop rules read the observations, and the wording that they share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NoReturn, cast

from mlflow_doctor.core import storage
from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.errors import InputError, NotChecked
from mlflow_doctor.core.loop import SCHEMA_VERSION, Fact, Loop, ParameterGroup, Tally
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, listed

POOR_LEARNING = ("not-learning", "plateau", "lr-too-low", "worse-than-reference")
INSTABILITY = ("divergence", "loss-spike", "gradient-explosion", "gradient-noise", "non-finite", "lr-too-high")


def observations(run: Run) -> Loop:
    try:
        return cast(Loop, storage.check_version(run.loop, SCHEMA_VERSION, "The record of the loop"))
    except InputError as error:
        raise NotChecked(str(error)) from error


def skip(loop: Loop, otherwise: str, *features: str) -> NoReturn:
    """Say why there is nothing to judge: what the probe could not see, if that is the reason."""
    raise NotChecked(next((loop["blind"][each] for each in (*features, "probe") if each in loop["blind"]), otherwise))


def facts(loop: Loop, kind: str, otherwise: str, *features: str) -> list[Fact]:
    return [fact for fact in loop["facts"] if fact["kind"] == kind] or skip(loop, otherwise, *features)


def total(fact: Fact) -> int:
    return sum(tally["count"] for tally in fact["values"].values())


def persistent(found: Sequence[Fact], value: str, steps: int) -> Iterator[tuple[Fact, Tally]]:
    """The facts that had this value that many times in a row, or as often and about half the time."""
    for fact in found:
        tally = fact["values"].get(value)
        if tally and (tally["streak"] >= steps or tally["count"] >= max(steps, 0.45 * total(fact))):
            yield fact, tally


def onset(tally: Tally) -> int:
    return tally["since"] if 2 * tally["streak"] > tally["count"] else tally["first"]


def names(tally: Tally, otherwise: str = "the model") -> str:
    return listed(tally.get("names", ()), 5) or otherwise


def located(location: str | None, what: str) -> list[Evidence]:
    return [Evidence(location, what)] if location else []


def trained_groups(loop: Loop, samples: int) -> list[ParameterGroup]:
    """The groups that are not frozen, once enough steps have been sampled to judge them."""
    groups = [group for group in loop["parameters"] if group["state"] not in ("frozen", "unused")]
    if not groups:
        skip(loop, "no step of a torch optimizer was observed", "steps", "graph")
    if loop["sampled_steps"] < samples:
        raise NotChecked(f"only {counted(loop['sampled_steps'], 'optimizer step')} could be observed")
    return groups


def size(groups: Sequence[ParameterGroup]) -> int:
    return sum(group["size"] for group in groups)


def group_names(groups: Sequence[ParameterGroup]) -> str:
    shown = [name for group in groups for name in group["names"]][:3]
    more = sum(group["tensors"] for group in groups) - len(shown)
    return listed([*shown, f"{more:,} more"] if more else shown, 4)


def share(groups: Sequence[ParameterGroup], everything: Sequence[ParameterGroup]) -> str:
    return f"{size(groups):,} of {size(everything):,} trainable values"


def ended_normally(run: Run) -> bool:
    """Whatever comes at the end of an epoch or of the script has had its chance."""
    return run.finished and (run.observed("ending") or {}).get("kind", "ended") == "ended"
