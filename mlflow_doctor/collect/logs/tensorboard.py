"""TensorBoard event files: records of a length, a checksum, an `Event` message and another checksum.

The checksums are not verified. The files of TensorFlow 2 and Keras are tested only through PyTorch's writer of the same
format.
"""

from __future__ import annotations

import contextlib
import json
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mlflow_doctor.collect.logs import limits
from mlflow_doctor.collect.logs.damage import Damaged, has_more
from mlflow_doctor.collect.logs.params import as_params
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.evidence.measurement import Missing, points_left_out
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.series import Series

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary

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
    """Return whether a file's name is that of an event file."""
    return "tfevents" in name and not name.endswith((".profile-empty", ".csv", ".json"))


def files_of_same_writer(subfolder: Path) -> list[Path]:
    """Return a subfolder's event files, if the `add_scalars` or `add_hparams` of the parent's writer made it."""
    # tensorboardX writes `add_scalars` one level deeper than PyTorch does.
    found = (path for pattern in ("*tfevents*", "*/*tfevents*") for path in subfolder.glob(pattern))
    files = sorted(path for path in found if is_event_file(path.name) and path.is_file())
    if all(_is_side_file(path, subfolder.parent) for path in files):
        return files
    return []


def _is_side_file(path: Path, root: Path) -> bool:
    tags, has_hparams = _peek(path)
    if _holds_closing_values(tags, has_hparams):
        return True
    return bool(tags) and all(_key_of_add_scalars(_folder_of(path, root), tag) for tag in tags)


def _holds_closing_values(scalar_tags: list[str], has_hparams: bool) -> bool:
    """Return whether a file is that of `add_hparams`, which has one value for each of a few tags."""
    has_each_once = len(set(scalar_tags)) == len(scalar_tags)
    return has_hparams and has_each_once and len(scalar_tags) < _PEEKED_RECORDS / 2


def _peek(path: Path) -> tuple[list[str], bool]:
    """Return the tags of the first scalars, and whether hyperparameters are among the first records."""
    event_class, decode_error = _event_classes(path)
    values: list[Summary.Value] = []
    with contextlib.suppress(EOFError, decode_error):
        for record in islice(_records(path), _PEEKED_RECORDS):
            values += event_class.FromString(record).summary.value
    scalar_tags = [value.tag for value in values if _scalar(value) is not None]
    has_hparams = any(value.tag == _HPARAMS_TAG for value in values)
    return scalar_tags, has_hparams


def _event_classes(path: Path) -> tuple[type[Event], type[Exception]]:
    """Return the `Event` message, and the error that a damaged one raises."""
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
    except ImportError as error:
        raise InputError(
            f"{path} is a TensorBoard log. To read it, run: pip install 'mlflow-doctor[tensorboard]'"
        ) from error
    return Event, DecodeError


def read_events(files: Sequence[Path], root: Path) -> Log:
    """Read the event files of one run. Tags in a subfolder of `root`, such as `validation`, are named after it."""
    events = _Events(root)
    for path in files:
        if path.stat().st_size:
            limits.check_size(path, limits.LARGEST_BINARY_FILE)
            events.read(path)
    if not events.points:
        source = files[0] if len(files) == 1 else root
        raise InputError(" ".join([f"{source} has no scalars.", *events.notes]))
    series = [
        Series(name, np.array(steps), np.array(values), np.array(times))
        for name, (steps, values, times) in events.points.items()
    ]
    return Log(series, events.params, events.notes, evidence=events.unread)


class _Events:
    """Gathers the scalars and the params of a run's event files."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.points: dict[str, tuple[array[int], array[float], array[float]]] = {}
        """The steps, values and times of each scalar."""
        self.params: dict[str, str] = {}
        self.notes: list[str] = []
        self.unread: list[Missing] = []

    def read(self, path: Path) -> None:
        event_class, decode_error = _event_classes(path)
        folder = _folder_of(path, self.root)
        # The closing values that `add_hparams` writes beside its params are no points of a curve.
        only_params = bool(folder) and _holds_closing_values(*_peek(path))
        try:
            for event in map(event_class.FromString, _records(path)):
                for value in event.summary.value:
                    number = _scalar(value)
                    if number is None:
                        self._add_params(value)
                    elif not only_params:
                        self._add(_name(folder, value.tag), event.step, number, event.wall_time)
        except (EOFError, decode_error) as error:
            self.notes.append(f"{path.name} was cut off or is damaged. Read the events before that.")
            if isinstance(error, Damaged | decode_error):
                self.unread.append(points_left_out(f"{path.name} is damaged, and was not read to its end"))

    def _add_params(self, value: Summary.Value) -> None:
        if value.tag == _HPARAMS_TAG:
            self.params |= _hparams(value)
        elif value.tag in _TRAINER_SETTINGS:
            with contextlib.suppress(ValueError, IndexError, RecursionError):  # It may be someone else's text.
                settings = json.loads(value.tensor.string_val[0])
                self.params = as_params(settings) | self.params

    def _add(self, name: str, step: int, value: float, time: float) -> None:
        if name not in self.points:
            self.points[name] = (array("q"), array("d"), array("d"))
        steps, values, times = self.points[name]
        steps.append(step)
        values.append(value)
        times.append(time)


def _records(path: Path) -> Iterator[bytes]:
    """Yield each record that may hold a scalar. Raises EOFError if the file was cut off."""
    left = path.stat().st_size
    with path.open("rb") as file:
        while left:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size:
                raise EOFError
            length = _HEADER.unpack(header)[0]
            left -= _HEADER.size + length + _CHECKSUM_BYTES
            is_garbage = length > limits.LARGEST_BINARY_FILE or not length
            if is_garbage and has_more(file):
                raise Damaged
            if left < 0 or not length:
                raise EOFError
            if length > _LARGEST_USEFUL_RECORD:
                file.seek(length + _CHECKSUM_BYTES, os.SEEK_CUR)
            else:
                yield file.read(length + _CHECKSUM_BYTES)[:length]


def _scalar(value: Summary.Value) -> float | None:
    """Return the number, if a value is a scalar.

    PyTorch writes a scalar as a plain value, and TensorFlow 2 as a tensor with no dimensions.
    """
    kind = value.WhichOneof("value")
    if kind == "simple_value":
        return value.simple_value
    if kind == "tensor" and value.tensor.dtype in _FLOAT_TYPES and not value.tensor.tensor_shape.dim:
        from tensorboard.util.tensor_util import make_ndarray

        with contextlib.suppress(ValueError):
            return float(make_ndarray(value.tensor))
    return None


def _hparams(value: Summary.Value) -> dict[str, str]:
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    data = HParamsPluginData.FromString(value.metadata.plugin_data.content)
    settings: dict[str, object] = {}
    for name, setting in data.session_start_info.hparams.items():
        kind = setting.WhichOneof("kind")
        if kind:
            settings[name] = getattr(setting, kind)
    return as_params(settings)


def _folder_of(path: Path, root: Path) -> str:
    return "/".join(path.parent.relative_to(root).parts)


def _key_of_add_scalars(folder: str, tag: str) -> str:
    """Return the key that `add_scalars` was given, or "" if that did not write this tag.

    `add_scalars("loss", {"val": x})` writes the tag `loss` to the folder `loss_val`, and the key is "val".
    """
    prefix = tag.replace("/", "_") + "_"
    if folder.replace("/", "_").startswith(prefix):
        return folder[len(prefix) :]
    return ""


def _name(folder: str, tag: str) -> str:
    if not folder:
        return tag
    key = _key_of_add_scalars(folder, tag)
    if key:
        return f"{tag}/{key}"
    return f"{folder}/{tag}"
