"""How well references work.

    python -m benchmarks.invariants

Each error and its healthy twin are judged against one narrower, shallower ten-step reference. Then 40 healthy runs of
random width, depth, batch size, rate, length and seed are judged against such a reference of their pipeline.
"""

import os
import random
import time

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

from benchmarks.invariants import healthy, ranks, single
from benchmarks.invariants.harness import FULL, SMALL, as_references, observe, verdict
from mlflow_doctor.rules import loop

_OF_THE_LOOP = {"invariant-violated", "worse-than-reference", *(rule.rule for rule in loop.RULES)}


def main() -> None:
    observed = ranks.observe_all()
    for name, training in single.CASES.items():
        runs = ((SMALL, False), (FULL, False), (FULL, True))
        observed[name] = [observe(training, size, broken, single.TRACE) for size, broken in runs]
    caught = alarms = 0
    for name, (reference, twin, error) in observed.items():
        quiet, found = (set(verdict(each, [reference]).flagged_rules) for each in (twin, error))
        found &= _OF_THE_LOOP
        caught, alarms = caught + bool(found), alarms + bool(quiet)
        print(f"{name}: {', '.join(sorted(found)) or 'MISSED'}{f'; twin flagged: {quiet}' if quiet else ''}")
    print(f"caught {caught} of {len(observed)}; {alarms} twins flagged")

    chance, flagged, references = random.Random(0), 0, []
    for training in healthy.PIPELINES:
        references.append(observe(training, SMALL))
        for _ in range(10):
            size = healthy.varied_size(chance)
            if rules := _OF_THE_LOOP & set(verdict(observe(training, size), references[-1:]).flagged_rules):
                flagged += 1
                print(f"{training.__name__} at {size}: {rules}")
    print(f"{flagged} of 40 healthy runs flagged")

    references = [observe(healthy.language, FULL)] * 10
    began = time.perf_counter()
    count = len(as_references(references)[0].invariants)
    elapsed, size_in_kb = time.perf_counter() - began, len(references[0]["evidence"]) // 1000
    print(f"{count} invariants from 10 references of {size_in_kb} KB each in {elapsed * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
