"""Which logs a folder holds, and which files make up one run.

Each of these is one run:

- The newest `checkpoint-N/trainer_state.json`. The `runs/` folder beside it is passed over.
- Event files, also in `train/` and `validation/` or the folders of `add_scalars` and `add_hparams`.
- A `metrics.csv`, `results.csv`, `log.txt` or `scalars.json`, in the place of the event files beside it.
- A `.wandb` file, and any other CSV or JSON file that has a loss.

Hidden folders and links to folders are passed over.
"""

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
_FOLDERS_OF_WANDB = ("files", "logs", "tmp")
_PEEKED_ROWS = 5
_NUMBER_KEY = re.compile(r'"([^"\\\n]{1,60})"\s*:\s*(\[\s*)?"?(?:-?\d|NaN|-?Infinity)')


@dataclass(frozen=True)
class Found:
    """One run: the path that stands for it, and the files to read."""

    path: Path
    files: list[Path]


def find_logs(path: Path) -> list[Path]:
    """Return one path for each run in a folder. A file, or a folder of one run or none, stands for itself."""
    with reading(path):
        if not path.is_dir():
            return [path]
        runs = list(runs_in(path))
    if len(runs) <= 1:
        return [path]
    return [run.path for run in runs]


def runs_in(root: Path) -> Iterator[Found]:
    """Yield the runs under a folder, its own first. Links to folders, such as W&B's `latest-run`, are not followed."""
    entries = 0
    for place, folders, files in os.walk(root):
        folder = Path(place)
        entries += len(folders) + len(files)
        if entries > limits.MOST_FOLDER_ENTRIES:
            raise InputError(
                f"{root} holds more than {limits.MOST_FOLDER_ENTRIES:,} files, the limit. Name a subfolder."
            )
        depth = len(folder.parts) - len(root.parts)
        if depth > limits.DEEPEST_FOLDER:
            raise InputError(f"{root} is more than {limits.DEEPEST_FOLDER} folders deep, the limit. Name a subfolder.")
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _NEVER_LOGS)
        visible = sorted(name for name in files if not name.startswith("."))
        yield from _runs_of(folder, visible, folders)


def _runs_of(folder: Path, files: list[str], folders: list[str]) -> Iterator[Found]:
    """Yield the runs of this folder itself. Subfolders that belong to them are taken out of `folders`."""
    wandb_files = [folder / name for name in files if name.endswith(".wandb")]
    if len(wandb_files) == 1:
        folders[:] = [name for name in folders if name not in _FOLDERS_OF_WANDB]
        yield Found(folder, wandb_files)
    elif wandb_files:
        for path in wandb_files:
            yield Found(path, [path])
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
    for name in files:
        path = folder / name
        if _is_log(path):
            yield Found(path, [path])


def _newest_trainer_state(folder: Path, folders: list[str]) -> Path | None:
    candidates = [folder / _TRAINER_STATE]
    candidates += [folder / name / _TRAINER_STATE for name in _checkpoints(folders)]
    states = [path for path in candidates if os.path.isfile(path) and path.stat().st_size]
    if not states:
        return None
    # Each state holds the whole history so far. The folder's own may be older than a checkpoint of a resumed run.
    if states[0].parent == folder:
        return max(states[:2], key=lambda path: path.stat().st_size)
    return states[0]


def _checkpoints(folders: list[str]) -> list[str]:
    """Return the names of the Trainer's checkpoints, the newest first."""
    matches = filter(None, map(_CHECKPOINT.fullmatch, folders))
    numbered = [(int(match[1]), match[0]) for match in matches]
    return [name for _, name in sorted(numbered, reverse=True)]


def _event_files(folder: Path, files: list[str], folders: list[str]) -> list[Path]:
    """Return the event files of this folder's run. The subfolders that hold some are taken out of `folders`."""
    events = [folder / name for name in files if is_event_file(name)]
    has_own = bool(events)
    splits = names.TRAIN_SPLITS | names.EVAL_SPLITS
    for name in list(folders):
        subfolder = folder / name
        if name.lower() in splits:  # Keras writes to train/ and validation/.
            inner = sorted(path for path in subfolder.glob("*tfevents*") if is_event_file(path.name))
        elif has_own:
            inner = files_of_same_writer(subfolder)
        else:
            continue
        if inner:
            events += inner
            folders.remove(name)
    return events


def _is_log(path: Path) -> bool:
    """Return whether a text file is a training log, and not one of the datasets and settings that lie around."""
    if path.suffix.lower() not in _TEXT_SUFFIXES or not os.path.isfile(path):
        return False
    try:
        head = read_head(path)
        if is_json(head):
            columns = _columns_of_json(head)
        else:
            columns = _columns_of_table(path, head)
    except (InputError, OSError):
        reraise_if_from_signal()
        return path.name in _TWINS_OF_EVENTS and path.name != "log.txt"  # Reading it will say what is wrong.
    losses = [name for name in columns if names.is_known(name) and recognise(name, {}).role in ("loss", "eval_loss")]
    if any("loss" in name.lower() for name in losses):
        return True
    return bool(losses) and any(map(names.is_axis, columns))


def _columns_of_json(head: str) -> list[str]:
    """Return the keys that hold a number again and again, or a list of numbers."""
    keys = _NUMBER_KEY.findall(head)
    counts = Counter(key for key, _ in keys)
    repeated = [key for key, count in counts.items() if count > 1]
    lists = [key for key, is_list in keys if is_list]
    return repeated + lists


def _columns_of_table(path: Path, head: str) -> list[str]:
    """Return the names in the header, if the text is a table with numbers."""
    dialect = sniff(path, head, names.is_known)
    cells = (cell for row in dialect.sample[:_PEEKED_ROWS] for cell in row)
    has_numbers = any(cell[:1].isdigit() and " " not in cell for cell in cells)
    if has_numbers and len(dialect.names) > 1:
        return list(dialect.names)
    return []
