"""Python imports this as it starts, because `check` puts this folder first in PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _import_from(name: str, folders: list[str]) -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


# The script may have an environment of its own, and must get the same release as the command.
_import_from("mlflow_doctor", [os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))])
importlib.import_module("mlflow_doctor.check.script").prepare()
_import_from("sitecustomize", [folder for folder in sys.path if os.path.abspath(folder) != _HERE])
