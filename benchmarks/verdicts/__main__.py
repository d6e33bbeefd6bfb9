"""Trains each case with the real library, and compares the verdict with the right one.

    python -m benchmarks.verdicts [PATTERN...] [--seeds 1 2] [--record]

`--record` keeps the curves and params of the first seed, which the tests replay without these libraries.
The GPTs and the runs beside a reference are left out, since their verdicts rest on more than that.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
import warnings
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from benchmarks.verdicts import boosting, language, networks, reinforcement  # noqa: F401  (they register cases)
from benchmarks.verdicts.cases import CASES, Case

RECORDED = Path(__file__).resolve().parents[2] / "tests" / "rules" / "curves" / "recorded"


def attempt(name: str, case: Case, seed: int) -> Any:
    import mlflow

    mlflow.set_experiment(f"{name}-{seed}")
    if case.reference:
        with mlflow.start_run(tags={"doctor.reference": "true"}):
            case.reference(seed + 100)
    with contextlib.suppress(*[Exception] * ("crashed" in case.causes)), mlflow.start_run() as run:
        case.train(seed)
    return mlflow.get_run(run.info.run_id)


def record(name: str, case: Case, run: Any) -> None:
    import mlflow

    def points(key: str) -> list[list[float]]:
        history = mlflow.MlflowClient().get_metric_history(run.info.run_id, key)
        return [[each.step for each in history], [float(f"{each.value:.5g}") for each in history]]

    evidence = mlflow.artifacts.load_dict(f"{run.info.artifact_uri}/doctor/evidence.json")["evidence"]
    found = {
        "causes": case.causes,
        "says": case.says,
        "params": {key: value for key, value in run.data.params.items() if value != "None" and "/" not in value},
        "metrics": {key: points(key) for key in sorted(run.data.metrics)},
        "evidence": {origin: evidence[origin] for origin in ("importance", "ending") if origin in evidence},
    }
    RECORDED.mkdir(exist_ok=True)
    (RECORDED / f"{name}.json").write_text(json.dumps(found, separators=(",", ":")) + "\n")


def is_right(case: Case, report: dict[str, Any]) -> bool:
    causes = [each["rule"] for each in report["diagnoses"] if each["severity"] != "info" and not each["explained_by"]]
    if not case.causes:
        return report["status"] == "healthy"
    return len(causes) == 1 and causes[0] in case.causes and case.says in json.dumps(report["diagnoses"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="print each diagnosis of a wrong verdict")
    options = parser.parse_args()
    names = [name for name in CASES if any(fnmatch(name, pattern) for pattern in options.patterns)]
    warnings.simplefilter("ignore")
    right = 0
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(MLFLOW_TRACKING_URI=f"sqlite:///{folder}/mlflow.db", KERAS_BACKEND="torch")
        os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
        import mlflow

        for name in names:
            for seed in options.seeds:
                with contextlib.redirect_stdout(io.StringIO()):
                    run = attempt(name, CASES[name], seed)
                report = mlflow.artifacts.load_dict(f"{run.info.artifact_uri}/doctor/report.json")
                right += (is_ok := is_right(CASES[name], report))
                found = [f"{each['rule']} ({each['severity']})" for each in report["diagnoses"]]
                print(
                    f"{'ok   ' if is_ok else 'WRONG'} {name} {seed}: {', '.join(found) or report['status']}", flush=True
                )
                if options.verbose and not is_ok:
                    print(json.dumps(report["diagnoses"]))
                if options.record and seed == options.seeds[0] and not CASES[name].reference and "gpt" not in name:
                    record(name, CASES[name], run)
    print(f"{right} of {len(names) * len(options.seeds)} verdicts right")
    return right < len(names) * len(options.seeds)


if __name__ == "__main__":
    sys.exit(main())
