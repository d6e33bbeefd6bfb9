"""Checks many trainings with one import of torch: each runs in a fork, where `check` would start a new Python.

    python -m tests.dry_run.forking MODULE [NAME...]

prints one report as JSON for each of the module's MISTAKES and LOOK_ALIKES.
"""

import gc
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time

import torch
import torch._dynamo  # Each optimizer imports it.

from mlflow_doctor import Config
from mlflow_doctor.dry_run.check.steps import FirstSteps
from mlflow_doctor.dry_run.check.verdict import Effort, judge_workspace, plan_for, rules_for_check
from mlflow_doctor.dry_run.workspace import Workspace
from tests.support import ROOT


def reports_of(module, seed=0):
    command, environment = [sys.executable, "-m", __name__, module], {**os.environ, "SEED": str(seed)}
    printed = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return {line["name"]: line["report"] for line in map(json.loads, printed.splitlines())}


def checked(name, training):
    def run():
        os.dup2(2, 1)
        torch.manual_seed(int(os.environ.get("SEED", 0)))
        FirstSteps(workspace).install()
        training()

    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(folder)
        workspace.write("plan", plan_for(Effort(steps=12, budget=120), Config()))
        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        while process.is_alive() and workspace.read("progress").get("activity") != "done":
            time.sleep(0.01)
        process.kill()
        return judge_workspace(workspace, name, rules_for_check(Config()))


if __name__ == "__main__":
    torch.set_num_threads(1)
    module = importlib.import_module(sys.argv[1])
    for preloaded in ("observers", "collect.torch.recording.recorder"):
        importlib.import_module(f"mlflow_doctor.{preloaded}")
    rules_for_check(Config())
    gc.freeze()  # The probe would look through all that has been imported, in each fork.
    for name, (training, *_) in {**module.MISTAKES, **module.LOOK_ALIKES}.items():
        if name in sys.argv[2:] or not sys.argv[2:]:
            report = checked(name, training)
            print(json.dumps({"name": name, "report": report and report.to_dict()}), flush=True)
