"""Counts the mistakes that are named and the false alarms: `python -m benchmarks.check [SEED...]`."""

import sys

from benchmarks.check import architectures
from mlflow_doctor.rules import FAMILIES
from tests.dry_run import cases, idioms
from tests.dry_run.forking import checked
from tests.support import flagged

RULES = {rule.rule for rule in FAMILIES["experiments"]}

for seed in sys.argv[1:] or ["1"]:
    for module in (cases, idioms, architectures):
        reports = {name: checked(module, name, int(seed)) for name in [*module.MISTAKES, *module.LOOK_ALIKES]}
        missed = [name for name, (_, rule, _) in module.MISTAKES.items() if rule not in flagged(reports[name])]
        alarms = {name: found for name in module.LOOK_ALIKES if (found := flagged(reports[name]))}
        passed = sum(len(RULES.intersection(reports[name]["passed"])) for name in module.LOOK_ALIKES)
        print(f"{module.__name__}, seed {seed}: missed {len(missed)} of {len(module.MISTAKES)} {missed}")
        print(f"  flagged {len(alarms)} of {len(module.LOOK_ALIKES)} healthy {alarms}; {passed} experiments passed")
