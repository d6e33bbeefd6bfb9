"""Compares many pairs of scripts with one import of torch: each run is a fork, where `diff` would start a new Python.

    python -m tests.dry_run.diff.forking [NAME...]

prints, for each of the cases' PAIRS and RESUMES, what was found and its report as JSON.
"""

import gc
import json
import multiprocessing
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # Each optimizer imports it.

import mlflow_doctor.dry_run.trace.training  # noqa: F401
from mlflow_doctor import Config
from mlflow_doctor.collect.torch.waking import when_imported
from mlflow_doctor.core.evidence.measurement import encode
from mlflow_doctor.dry_run.diff.comparison import compare_runs
from mlflow_doctor.dry_run.diff.resume import RESUMED_PLAN, compare_resume
from mlflow_doctor.dry_run.diff.sides import trace_of
from mlflow_doctor.dry_run.trace.plan import TracePlan
from mlflow_doctor.dry_run.trace.watcher import watch
from mlflow_doctor.dry_run.workspace import Workspace
from mlflow_doctor.engine.judge import judge_measurements
from mlflow_doctor.engine.ruleset import RuleSet
from tests.dry_run.diff import cases
from tests.support import ROOT

BASELINES = {}


def results():
    printed = subprocess.run([sys.executable, "-m", __name__], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    return {line["name"]: line for line in map(json.loads, printed.splitlines())}


def traced(source, plan):
    def run():
        os.dup2(os.open(workspace.output, os.O_WRONLY | os.O_CREAT), 1)
        watch(workspace, when_imported)
        runpy.run_path(os.path.abspath("train.py"), run_name="__main__")

    Path("train.py").write_text(source)
    workspace = Workspace(tempfile.mkdtemp(dir="."))
    workspace.write("plan", {"trace": asdict(plan)})
    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    while process.is_alive() and workspace.read("progress").get("activity") != "done":
        time.sleep(0.005)
    assert not process.exitcode
    process.kill()
    return trace_of(workspace)


def compared(baseline, run):
    return compare_runs(partial(shared_trace, baseline), partial(traced, run))


def shared_trace(source, plan):
    """Most pairs have one baseline, which is traced once for each plan."""
    key = source, repr(plan)
    if key not in BASELINES:
        BASELINES[key] = pickle.dumps(traced(source, plan))
    return pickle.loads(BASELINES[key])


def resumed(source):
    def afresh(plan):
        Path("last.pt").unlink(missing_ok=True)
        return traced(source, plan)

    broken = afresh(TracePlan(detailed_steps=[], stops_at_checkpoint=True))
    return compare_resume(broken, traced(source, RESUMED_PLAN), afresh)


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()
    work = {name: partial(compared, *pair) for name, pair in cases.PAIRS.items()}
    work |= {name: partial(resumed, source) for name, (source, _) in cases.RESUMES.items()}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in sys.argv[1:] or work:
            found = work[name]()
            report = judge_measurements([found], RuleSet(Config()), name).to_dict()
            print(json.dumps({"name": name, "found": encode(found), "report": report}), flush=True)
