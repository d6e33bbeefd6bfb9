"""Checks and traces trainings with one import of torch: each runs in a fork, where a dry run starts a new Python."""

import functools
import importlib
import runpy
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch

from mlflow_doctor import Config
from mlflow_doctor.collect.torch.waking import when_imported
from mlflow_doctor.dry_run.check.steps import FirstSteps
from mlflow_doctor.dry_run.check.verdict import Effort, judge_workspace, plan_for
from mlflow_doctor.dry_run.diff.sides import trace_of
from mlflow_doctor.dry_run.trace.watcher import watch
from mlflow_doctor.dry_run.workspace import Workspace
from mlflow_doctor.engine.ruleset import RuleSet
from tests.warm import ROOT, WarmPython

_IMPORTED_IN_TRAINING = (
    "mlflow_doctor.collect.torch.collector",
    "mlflow_doctor.collect.torch.patches.install",
    "mlflow_doctor.collect.torch.recording.recorder",
    "mlflow_doctor.dry_run.trace.training",
    "mlflow_doctor.observers",
    "mlflow_doctor.rules",
    "numpy.ma",
    "torch._dynamo",
    "yaml",
)


def checked(cases, name, seed=0):
    """Return the report, as JSON, of one of the MISTAKES or LOOK_ALIKES of the module `cases`."""
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(folder)
        workspace.write("plan", _plan_of_a_check())
        action = functools.partial(_check, workspace, cases.__name__, name, seed)
        _run_until_done(_warm_python(cases.__name__), action, ROOT, workspace)
        return judge_workspace(workspace, name, RuleSet(Config())).to_dict()


def traced(source, plan):
    """Return the trace of this source, as train.py in the working folder."""
    script = Path("train.py").resolve()
    script.write_text(source)
    workspace = Workspace(tempfile.mkdtemp(dir=script.parent))
    workspace.write("plan", {"trace": asdict(plan)})
    _run_until_done(_warm_python(), functools.partial(_trace, workspace, script), script.parent, workspace)
    return trace_of(workspace)


@functools.cache
def _warm_python(*modules):
    return WarmPython(__name__, *_IMPORTED_IN_TRAINING, *modules)


@functools.cache
def _plan_of_a_check():
    return plan_for(Effort(steps=12, budget=120), Config())


def _run_until_done(warm, action, folder, workspace):
    errors = workspace.folder / "errors.txt"
    with warm.fork(action, folder, workspace.output, errors) as fork:
        while workspace.read("progress").get("activity") != "done":
            if fork.has_ended(timeout=0.01):
                assert fork.returncode == 0 and not workspace.read("failure"), errors.read_text()
                break


def _check(workspace, module, name, seed):
    cases = importlib.import_module(module)
    training, *_ = {**cases.MISTAKES, **cases.LOOK_ALIKES}[name]
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    FirstSteps(workspace).install()
    training()


def _trace(workspace, script):
    torch.set_num_threads(1)
    watch(workspace, when_imported)
    runpy.run_path(str(script), run_name="__main__")
