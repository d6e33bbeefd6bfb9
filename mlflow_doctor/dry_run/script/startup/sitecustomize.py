"""Python imports this as it starts, because a dry run puts this folder first in PYTHONPATH.

The script may start any release of Python 3, so this file uses no newer syntax than annotations.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_OLDEST_PYTHON = (3, 10)


def _import_from(name: str, folders: "list[str]") -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        spec.loader.exec_module(module)


def _enter() -> None:
    if sys.version_info >= _OLDEST_PYTHON:
        # The script may have an environment of its own, and must get the same release as the command.
        _import_from("mlflow_doctor", [os.path.normpath(os.path.join(_HERE, "..", "..", "..", ".."))])
        importlib.import_module("mlflow_doctor.dry_run.script.prepare").prepare()
    elif "CHECKED_BY_MLFLOW_DOCTOR" in os.environ:
        # An older Python runs unwatched. What it logs must still not reach a server that the environment names.
        os.environ["MLFLOW_TRACKING_URI"] = os.path.join(os.environ["CHECKED_BY_MLFLOW_DOCTOR"], "unwatched")
        os.environ["MLFLOW_REGISTRY_URI"] = os.environ["MLFLOW_TRACKING_URI"]


try:
    # The file that this one hides belongs to Python's own start, so it runs before anything is traced.
    _import_from("sitecustomize", [folder for folder in sys.path if os.path.abspath(folder) != _HERE])
finally:
    _enter()
