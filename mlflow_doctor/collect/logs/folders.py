"""Which logs a folder holds, and which files make up one run."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlflow_doctor.collect.dialect import sniff
from mlflow_doctor.collect.files import read_head, reading
from mlflow_doctor.collect.logs import limits, names
from mlflow_doctor.collect.logs.json_logs import is_json
from mlflow_doctor.collect.logs.tensorboard import files_of_same_writer, is_event_file
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.roles import recognise
from mlflow_doctor.core.signals import reraise_if_from_signal

_TRAINER_STATE = "trainer_state.json"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_TEXT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".log", ".txt")
# Lightning, Ultralytics, DETR's descendants and MMEngine write these beside event files of the same run.
_TWINS_OF_EVENTS = ("metrics.csv", "results.csv", "log.txt", "scalars.json")
_MMENGINE_COPY = re.compile(r"\d{8}_\d{6}\.json")
_NEVER_LOGS = ("__pycache__", "node_modules", "site-packages")
_NUMBER_KEY = re.compile(r'"([^"\\\n]{1,60})"\s*:\s*(\[\s*)?"?(?:-?\d|NaN|-?Infinity)')


@dataclass(frozen=True)
class Found:
    """One run: the path that stands for it, and the files to read."""

    path: Path
    files: list[Path]


def find_logs(path: Path) -> list[Path]:
    """One path for each run in a folder. A file, or a folder of one run or none, stands for itself."""
    with reading(path):
        runs = list(runs_in(path)) if path.is_dir() else []
    return [run.path for run in runs] if len(runs) > 1 else [path]


def runs_in(root: Path) -> Iterator[Found]:
    """The runs under a folder, its own first. Links to folders, such as W&B's `latest-run`, are not followed."""
    entries = 0
    for place, folders, files in os.walk(root):
        folder = Path(place)
        entries += len(folders) + len(files)
        if entries > limits.MOST_FOLDER_ENTRIES:
            raise InputError(
                f"{root} holds more than {limits.MOST_FOLDER_ENTRIES:,} files, the limit. Name a subfolder."
            )
        if len(folder.parts) - len(root.parts) > limits.DEEPEST_FOLDER:
            raise InputError(f"{root} is more than {limits.DEEPEST_FOLDER} folders deep, the limit. Name a subfolder.")
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _NEVER_LOGS)
        yield from _runs_of(folder, sorted(name for name in files if not name.startswith(".")), folders)


def _runs_of(folder: Path, files: list[str], folders: list[str]) -> Iterator[Found]:
    """The runs of this folder itself. Subfolders that belong to them are taken out of `folders`."""
    if wandb := [folder / name for name in files if name.endswith(".wandb")]:
        if len(wandb) == 1:
            folders[:] = [name for name in folders if name not in ("files", "logs", "tmp")]
        yield from (Found(folder if len(wandb) == 1 else path, [path]) for path in wandb)
    elif state := _newest_trainer_state(folder, folders):
        folders[:] = [name for name in folders if not _CHECKPOINT.fullmatch(name) and name != "runs"]
        yield Found(folder, [state])
        files = [name for name in files if not name.startswith("trainer_")]
    else:
        events = _event_files(folder, files, folders)
        twin = next((name for name in _TWINS_OF_EVENTS if name in files and _is_log(folder / name)), None)
        if twin == "scalars.json":
            files = [name for name in files if not _MMENGINE_COPY.fullmatch(name)]
        if events and not twin:
            yield Found(folder, events)
    yield from (Found(folder / name, [folder / name]) for name in files if _is_log(folder / name))


def _newest_trainer_state(folder: Path, folders: list[str]) -> Path | None:
    numbered = sorted((int(found[1]), name) for name in folders if (found := _CHECKPOINT.fullmatch(name)))
    candidates = [folder / _TRAINER_STATE, *(folder / name / _TRAINER_STATE for _, name in reversed(numbered))]
    states = [path for path in candidates if os.path.isfile(path) and path.stat().st_size]
    # Each state holds the whole history so far. The folder's own may be older than a checkpoint of a resumed run.
    if states and states[0].parent == folder:
        return max(states[:2], key=lambda path: path.stat().st_size)
    return next(iter(states), None)


def _event_files(folder: Path, files: list[str], folders: list[str]) -> list[Path]:
    events = [folder / name for name in files if is_event_file(name)]
    has_own = bool(events)
    splits = names.TRAIN_SPLITS | names.EVAL_SPLITS
    for name in list(folders):
        if name.lower() in splits:  # Keras writes to train/ and validation/
            inner = sorted(path for path in (folder / name).glob("*tfevents*") if is_event_file(path.name))
        else:
            inner = files_of_same_writer(folder / name) if has_own else []
        if inner:
            events += inner
            folders.remove(name)
    return events


def _is_log(path: Path) -> bool:
    """Whether a text file is a training log, and not one of the datasets and settings that lie around."""
    if path.suffix.lower() not in _TEXT_SUFFIXES or not os.path.isfile(path):
        return False
    try:
        head = read_head(path)
        if is_json(head):
            keys = _NUMBER_KEY.findall(head)
            repeated = {key for key, count in Counter(key for key, _ in keys).items() if count > 1}
            columns = [*repeated, *(key for key, is_list in keys if is_list)]
        else:
            dialect = sniff(path, head, names.is_known)
            has_numbers = any(cell[:1].isdigit() and " " not in cell for row in dialect.sample[:5] for cell in row)
            columns = list(dialect.names) if has_numbers and len(dialect.names) > 1 else []
    except (InputError, OSError):
        reraise_if_from_signal()
        return path.name in _TWINS_OF_EVENTS and path.name != "log.txt"  # reading it will say what is wrong
    losses = [name for name in columns if names.is_known(name) and recognise(name, {}).role in ("loss", "eval_loss")]
    return any("loss" in name.lower() for name in losses) or (any(map(names.is_axis, columns)) and bool(losses))
