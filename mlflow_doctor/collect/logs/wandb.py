"""Weights & Biases run files: a short header, then `Record` messages in LevelDB's log format."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlflow_doctor.collect.logs import limits
from mlflow_doctor.collect.logs.damage import Damaged, has_more
from mlflow_doctor.collect.logs.json_logs import DECODER
from mlflow_doctor.collect.logs.params import as_params
from mlflow_doctor.collect.logs.table import Table
from mlflow_doctor.core.errors import InputError

if TYPE_CHECKING:
    from wandb.proto.wandb_internal_pb2 import ConfigItem, HistoryItem

MAGIC = b":W&B"
_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_FRAGMENT = struct.Struct("<IHB")  # checksum, length, kind
# The kinds of fragment that end a record.
_FULL = 1
_LAST = 4


def read_wandb(path: Path) -> tuple[Table, dict[str, str]]:
    """Return the history and the config of a run."""
    limits.check_size(path, limits.LARGEST_BINARY_FILE)
    try:
        from google.protobuf.message import DecodeError
        from wandb.proto.wandb_internal_pb2 import Record
    except ImportError as error:
        raise InputError(f"{path} is a W&B log. To read it, run: pip install 'mlflow-doctor[wandb]'") from error
    table = Table(path)
    config: dict[str, object] = {}
    try:
        for record in map(Record.FromString, _records(path)):
            kind = record.WhichOneof("record_type")
            if kind == "history":
                table.add_records([_items(record.history.item)])
            elif kind == "run":
                config |= _items(record.run.config.update)
            elif kind == "config":
                config |= _items(record.config.update)
    except (EOFError, DecodeError) as error:
        table.notes.append("The file was cut off or is damaged. Read the records before that.")
        if isinstance(error, Damaged | DecodeError):
            table.unread.append("the file is damaged, and was not read to its end")
    config.pop("_wandb", None)
    return table, as_params(config)


def _items(items: Iterable[HistoryItem | ConfigItem]) -> dict[str, Any]:
    """Return the decoded values by key, with a dictionary for each level of a nested key."""
    found: dict[str, Any] = {}
    for item in items:
        *parents, key = item.nested_key or [item.key]
        try:
            holder = found
            for parent in parents:
                holder = holder.setdefault(parent, {})
            holder[key] = DECODER.decode(item.value_json)
        except (ValueError, RecursionError, AttributeError, TypeError):  # It is not JSON, or a key inside a number.
            continue
    return found


def _records(path: Path) -> Iterator[bytes]:
    """Yield each record. Raises EOFError if the file was cut off or is damaged.

    A record that does not fit in what is left of a block is split into fragments.
    """
    fragments: list[bytes] = []
    with path.open("rb") as file:
        position = _FILE_HEADER_BYTES
        while block := file.read(_BLOCK_BYTES):
            while position + _FRAGMENT.size <= len(block):
                checksum, length, kind = _FRAGMENT.unpack_from(block, position)
                start = position + _FRAGMENT.size
                position = start + length
                if not kind and not any(block[start:]):  # The rest of the block is padding.
                    position = len(block)
                    break
                if zlib.crc32(block[start - 1 : position]) != checksum:  # It covers the kind and the data.
                    if any(block[position:]) or has_more(file):
                        raise Damaged
                    raise EOFError
                fragments.append(block[start:position])
                if kind in (_FULL, _LAST):
                    yield b"".join(fragments)
                    fragments = []
            if any(block[position:]):
                raise EOFError
            position = 0
    if fragments:
        raise EOFError
