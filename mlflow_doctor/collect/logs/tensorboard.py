"""TensorBoard event files: records of a length, a checksum, an `Event` message and another checksum."""

import contextlib
import json
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from mlflow_doctor.collect.logs import limits
from mlflow_doctor.collect.logs.params import as_params
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.series import Series

_HEADER = struct.Struct("<Q4x")
_CHECKSUM_BYTES = 4
_LARGEST_USEFUL_RECORD = limits.MIB
"""A larger one is an image or a graph."""
_FLOAT_TYPES = (1, 2, 19)  # DT_FLOAT, DT_DOUBLE and DT_HALF
_TRAINER_SETTINGS = ("args/text_summary", "model_config/text_summary")
_HPARAMS_TAG = "_hparams_/session_start_info"
_PEEKED_RECORDS = 500
"""This many records tell what wrote a file. `add_hparams` writes one for each of its closing metrics, and four more."""


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.endswith((".profile-empty", ".csv", ".json"))


def files_of_same_writer(subfolder: Path) -> list[Path]:
    """The event files in a subfolder, if the `add_scalars` or `add_hparams` of the parent folder's writer made it."""
    # tensorboardX writes `add_scalars` one level deeper than PyTorch does.
    found = (path for pattern in ("*tfevents*", "*/*tfevents*") for path in subfolder.glob(pattern))
    files = sorted(path for path in found if is_event_file(path.name) and path.is_file())
    return files if all(_is_side_file(path, subfolder.parent) for path in files) else []


def _is_side_file(path: Path, root: Path) -> bool:
    tags, has_hparams = _peek(path)
    if _holds_closing_values(tags, has_hparams):
        return True
    return bool(tags) and all(_key_of_add_scalars(_folder_of(path, root), tag) for tag in tags)


def _holds_closing_values(scalar_tags: list[str], has_hparams: bool) -> bool:
    return has_hparams and len(set(scalar_tags)) == len(scalar_tags) < _PEEKED_RECORDS / 2


def _peek(path: Path) -> tuple[list[str], bool]:
    """The tags of the first scalars, and whether hyperparameters are among the first records."""
    event, damaged = _event_classes(path)
    values: list[Any] = []
    with contextlib.suppress(EOFError, damaged):
        for record in islice(_records(path), _PEEKED_RECORDS):
            values += event.FromString(record).summary.value
    return [each.tag for each in values if _scalar(each) is not None], any(each.tag == _HPARAMS_TAG for each in values)


def _event_classes(path: Path) -> tuple[Any, type[Exception]]:
    """The `Event` message, and the error that a damaged one raises."""
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
    except ImportError as error:
        raise InputError(
            f"{path} is a TensorBoard log. To read it, run: pip install 'mlflow-doctor[tensorboard]'"
        ) from error
    return Event, DecodeError


def read_events(files: Sequence[Path], root: Path) -> Log:
    """The event files of one run. Tags in a subfolder of `root`, such as `validation`, are named after it."""
    events = _Events(root)
    for path in files:
        if path.stat().st_size:
            limits.check_size(path, limits.LARGEST_BINARY_FILE)
            events.read(path)
    if not events.points:
        raise InputError(" ".join([f"{files[0] if len(files) == 1 else root} has no scalars.", *events.notes]))
    series = [
        Series(name, np.array(steps), np.array(values), np.array(times))
        for name, (steps, values, times) in events.points.items()
    ]
    return Log(series, events.params, events.notes)


class _Events:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.points: dict[str, tuple[array[int], array[float], array[float]]] = {}
        self.params: dict[str, str] = {}
        self.notes: list[str] = []

    def read(self, path: Path) -> None:
        message, damaged = _event_classes(path)
        folder = _folder_of(path, self.root)
        # The closing values that `add_hparams` writes beside its params are no points of a curve.
        only_params = bool(folder) and _holds_closing_values(*_peek(path))
        try:
            for event in map(message.FromString, _records(path)):
                for value in event.summary.value:
                    if (number := _scalar(value)) is not None:
                        if not only_params:
                            self._add(_name(folder, value.tag), event.step, number, event.wall_time)
                    elif value.tag == _HPARAMS_TAG:
                        self.params |= _hparams(value)
                    elif value.tag in _TRAINER_SETTINGS:
                        with contextlib.suppress(ValueError, IndexError, RecursionError):  # someone else's text
                            self.params = as_params(json.loads(value.tensor.string_val[0])) | self.params
        except (EOFError, damaged):
            self.notes.append(f"{path.name} was cut off or is damaged. Read the events before that.")

    def _add(self, name: str, step: int, value: float, time: float) -> None:
        if name not in self.points:
            self.points[name] = array("q"), array("d"), array("d")
        steps, values, times = self.points[name]
        steps.append(step)
        values.append(value)
        times.append(time)


def _records(path: Path) -> Iterator[bytes]:
    left = path.stat().st_size
    with path.open("rb") as file:
        while left:
            header = file.read(_HEADER.size)
            length = _HEADER.unpack(header)[0] if len(header) == _HEADER.size else 0
            left -= _HEADER.size + length + _CHECKSUM_BYTES
            if left < 0 or not length:
                raise EOFError
            if length > _LARGEST_USEFUL_RECORD:
                file.seek(length + _CHECKSUM_BYTES, os.SEEK_CUR)
            else:
                yield file.read(length + _CHECKSUM_BYTES)[:length]


def _scalar(value: Any) -> float | None:
    """PyTorch writes a scalar as a plain value, and TensorFlow 2 as a tensor with no dimensions."""
    kind = value.WhichOneof("value")
    if kind == "simple_value":
        return value.simple_value
    if kind == "tensor" and value.tensor.dtype in _FLOAT_TYPES and not value.tensor.tensor_shape.dim:
        from tensorboard.util.tensor_util import make_ndarray

        with contextlib.suppress(ValueError):
            return float(make_ndarray(value.tensor))
    return None


def _hparams(value: Any) -> dict[str, str]:
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    given = HParamsPluginData.FromString(value.metadata.plugin_data.content).session_start_info.hparams
    return as_params({name: getattr(each, kind) for name, each in given.items() if (kind := each.WhichOneof("kind"))})


def _folder_of(path: Path, root: Path) -> str:
    return "/".join(path.parent.relative_to(root).parts)


def _key_of_add_scalars(folder: str, tag: str) -> str:
    """`add_scalars("loss", {"val": x})` writes the tag `loss` to the folder `loss_val`. The key is "val"."""
    return folder[len(tag) + 1 :] if folder.replace("/", "_").startswith(f"{tag.replace('/', '_')}_") else ""


def _name(folder: str, tag: str) -> str:
    if key := _key_of_add_scalars(folder, tag):
        return f"{tag}/{key}"
    return f"{folder}/{tag}" if folder else tag
