"""Past these limits a log is refused at once, rather than after minutes or with the machine out of memory."""

from pathlib import Path

from mlflow_doctor.collect.files import size_of
from mlflow_doctor.core.errors import InputError

MIB = 1 << 20
LARGEST_TEXT_FILE = 1024 * MIB
LARGEST_JSON_DOCUMENT = 256 * MIB
"""A document, unlike JSON Lines, is held in memory whole."""
LARGEST_BINARY_FILE = 8192 * MIB
"""Most of a large event or W&B file is images and console output, which are passed over."""
LARGEST_SETTINGS_FILE = MIB
LARGEST_CONSOLE_LOG = 8192 * MIB
MOST_RUNS = 1000
"""In one file."""
DEEPEST_NESTING = 16
DEEPEST_FOLDER = 12
MOST_FOLDER_ENTRIES = 200_000


def check_size(path: Path, limit: int) -> None:
    """Raise InputError if a file has more bytes than the limit."""
    size = size_of(path)
    if size > limit:
        raise InputError(
            f"{path} is {size // MIB:,} MiB, and the limit for this format is {limit // MIB:,} MiB. "
            "Split it, or keep every tenth line."
        )


def check_runs(path: Path, count: int) -> None:
    """Raise InputError if a file holds too many runs."""
    if count > MOST_RUNS:
        raise InputError(f"{path} holds more than {MOST_RUNS:,} runs, the limit. Split it.")
