"""The download caches. They are shared with the command, so that the real run need not download again."""

from __future__ import annotations

import os
from pathlib import Path


def download_caches() -> list[Path]:
    """Return where the usual libraries keep what they download, whether or not the folders exist yet."""
    home = Path.home()
    cache = _setting("XDG_CACHE_HOME", home / ".cache")
    hugging_face = _setting("HF_HOME", cache / "huggingface")
    keras = _setting("KERAS_HOME", home / ".keras")
    return [
        _setting("HF_HUB_CACHE", _setting("HUGGINGFACE_HUB_CACHE", hugging_face / "hub")),
        _setting("HF_DATASETS_CACHE", hugging_face / "datasets"),
        _setting("HF_XET_CACHE", hugging_face / "xet"),
        _setting("TORCH_HOME", cache / "torch") / "hub",
        _setting("KAGGLEHUB_CACHE", home / ".cache" / "kagglehub"),
        _setting("SCIKIT_LEARN_DATA", home / "scikit_learn_data"),
        keras / "datasets",
        keras / "models",
        home / ".cache" / "clip",
        cache / "whisper",
    ]


def _setting(variable: str, default: Path) -> Path:
    value = os.environ.get(variable)
    if not value:
        return default
    return Path(os.path.expandvars(value)).expanduser()
