"""The temporary folder through which the command and the script's processes talk."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

VARIABLE = "CHECKED_BY_MLFLOW_DOCTOR"
"""Holds the folder's path. A script may test for it."""


class Workspace:
    """Its messages are `plan`, from the command, and `progress`, `result` and `failure`, from the script."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.output = self.folder / "output.txt"
        """What the command prints."""

    def write(self, name: str, message: dict[str, Any]) -> None:
        partial = self.folder / f"{name}.{os.getpid()}"
        partial.write_text(json.dumps(message), encoding="utf-8")
        partial.replace(self.folder / f"{name}.json")

    def read(self, name: str) -> dict[str, Any]:
        """Empty if there is no such message yet."""
        path = self.folder / f"{name}.json"
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}

    def add(self, name: str, line: object) -> None:
        with (self.folder / f"{name}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def lines(self, name: str) -> list[Any]:
        """What any process has added, once each."""
        path = self.folder / f"{name}.jsonl"
        whole = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in dict.fromkeys(whole)]

    def claim(self) -> bool:
        """True for the first process that asks, which is then the one that reports."""
        try:
            (self.folder / "claimed").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True
