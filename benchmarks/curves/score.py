"""How often the curve rules are right, on real small trainings that are generated from a seed.

    python -m benchmarks.curves.score [--seeds 1 2] [--cache FOLDER]

A run is labelled by script, from the fault that was planted in it. A fault that left no mark on the curves
(a tiny dataset whose validation loss never rose) is not scored.
"""

from __future__ import annotations

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.curves.trainings import FAULTS, SCHEDULES, TASKS, Row, train, train_gan
from mlflow_doctor import Doctor

WRONG_CAUSES = {
    "lr-too-high": {"nan_batch", "bad_batches", "lr_dies", "lr_too_low", "no_step", "labels_masked", "tiny_dataset"},
    "lr-too-low": set(FAULTS) - {"lr_too_low", "lr_dies"},
}


def cases(seeds: list[int]) -> Iterator[tuple[str, str, Callable[[], Iterator[Row]]]]:
    for seed in seeds:
        for name in TASKS:
            for case in (*SCHEDULES, *FAULTS):
                yield f"{name}-{case}-{seed}", case, partial(train, name, case, seed)
        for number in range(3):
            yield f"gan-{number}-{seed}", "gan", partial(train_gan, seed * 3 + number)


def verdicts(rows: list[Row]) -> dict[str, set[str]]:
    doctor = Doctor()
    doctor.set_auto_print(False)
    live = {found.rule for step, row in rows for found in doctor.log(step, row) if found.severity != "info"}
    return {"live": live, "closing": set(doctor.report().flagged_rules)}


def left_a_mark(case: str, rows: list[Row]) -> bool:
    evals = [row["val_loss"] for _, row in rows if "val_loss" in row]
    return case != "tiny_dataset" or evals[-1] > min(evals) + 0.15 * abs(min(evals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--cache", type=Path, help="keep the curves here, to score them again without training")
    options = parser.parse_args()
    torch.set_num_threads(1)
    totals: dict[str, Counter[str]] = {"closing": Counter(), "live": Counter()}
    for name, case, training in cases(options.seeds):
        saved = options.cache and options.cache / f"{name}.json"
        rows = json.loads(saved.read_text()) if saved and saved.exists() else list(training())
        if saved:
            saved.parent.mkdir(exist_ok=True)
            saved.write_text(json.dumps(rows))
        if not left_a_mark(case, rows):
            continue
        for when, rules in verdicts(rows).items():
            mistakes = {
                "missed": case in FAULTS and not rules & FAULTS[case],
                "false alarm": case not in FAULTS and bool(rules),
                "wrong cause": any(case in WRONG_CAUSES.get(rule, ()) for rule in rules),
            }
            totals[when].update(["faulty" if case in FAULTS else "healthy"])
            for mistake in filter(mistakes.__getitem__, mistakes):
                totals[when].update([mistake])
                print(f"{when:8}{mistake:12}{name}: {sorted(rules)}", flush=True)
    for when, total in totals.items():
        print(
            f"{when}: caught {total['faulty'] - total['missed']}/{total['faulty']}, "
            f"wrong cause {total['wrong cause']}, false alarms {total['false alarm']}/{total['healthy']}"
        )


if __name__ == "__main__":
    main()
