"""Callbacks for the Hugging Face Trainer and Lightning, and their base. A framework is imported only on use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["DoctorCallback", "HuggingFaceCallback", "LightningCallback"]
_HOMES = {
    "DoctorCallback": ("callback", "mlflow-doctor"),
    "HuggingFaceCallback": ("huggingface", "transformers"),
    "LightningCallback": ("lightning", "lightning"),
}
"""The module of each class, and the package that it needs."""

if TYPE_CHECKING:
    from mlflow_doctor.integrations.callback import DoctorCallback
    from mlflow_doctor.integrations.huggingface import HuggingFaceCallback
    from mlflow_doctor.integrations.lightning import LightningCallback


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, package = _HOMES[name]
    try:
        return getattr(import_module(f"{__name__}.{module}"), name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{name} needs {package}. Install it with: pip install {package}") from error
