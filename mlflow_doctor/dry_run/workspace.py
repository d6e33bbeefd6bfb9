"""The temporary folder through which the command and the script's processes talk."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any


class Workspace:
    """A folder of messages: `plan`, from the command, and `progress`, `result` and `failure`, from the script."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.output = self.folder / "output.txt"
        """What the command prints."""

    def write(self, name: str, message: dict[str, Any]) -> None:
        partial = self.folder / f"{name}.{os.getpid()}"
        partial.write_text(json.dumps(message), encoding="utf-8")
        partial.replace(self.folder / f"{name}.json")

    def read(self, name: str) -> dict[str, Any]:
        """Return the message, which is empty if it has not been written yet."""
        path = self.folder / f"{name}.json"
        if not path.exists():
            return {}
        return json.loads(path.read_text(encoding="utf-8"))

    def add(self, name: str, line: object) -> None:
        with (self.folder / f"{name}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def lines(self, name: str) -> list[Any]:
        """Return the lines that any process has added, once each."""
        path = self.folder / f"{name}.jsonl"
        if not path.exists():
            return []
        whole = path.read_text(encoding="utf-8").split("\n")[:-1]
        return [json.loads(line) for line in dict.fromkeys(whole)]

    def claim(self) -> bool:
        """Return whether this process is the first that asks, and so the one that reports."""
        try:
            (self.folder / "claimed").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True
