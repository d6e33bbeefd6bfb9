"""The collector of a run's `Source`."""

from __future__ import annotations

import sys
import threading
from dataclasses import replace
from itertools import islice

from mlflow_doctor.collect.source import command
from mlflow_doctor.collect.source.files import HashedFile, config_files, hash_file, hash_module, imported_files
from mlflow_doctor.core.collector import Collector
from mlflow_doctor.core.evidence.source import Source, SourceFile
from mlflow_doctor.core.signals import ignoring
from mlflow_doctor.core.threads import run_in_background

_MOST_FILES = 500
_CLOSING_WAIT = 0.5
"""In seconds. A slow disk costs the record, and not the user's time."""


class SourceCollector(Collector):
    """Reads in the background as the run opens, and again as it ends for the modules that were imported in between."""

    name = Source.kind

    def __init__(self) -> None:
        self._source: Source | None = None
        self._configs: dict[str, HashedFile | None] = {}
        self._modules_seen = 0
        self._may_be_stale = False
        self._is_read = threading.Event()

    def start(self) -> None:
        self._is_read.clear()
        self._modules_seen = len(sys.modules)
        run_in_background(self._read, "mlflow-doctor-source")

    def stop(self) -> None:
        self._may_be_stale = len(sys.modules) != self._modules_seen
        self._read_again_if_stale()

    def _read_again_if_stale(self) -> None:
        if self._may_be_stale and self._is_read.is_set():
            self._may_be_stale = False
            self.start()

    def collect(self, wait: bool) -> list[Source]:
        if wait:
            self._is_read.wait(_CLOSING_WAIT)
        if wait and self._may_be_stale:  # A short run may have ended before the first reading did.
            self._read_again_if_stale()
            self._is_read.wait(_CLOSING_WAIT)
        if self._source is None:
            return []
        return [self._source]

    def _read(self) -> None:
        with ignoring(Exception):  # No rule needs this record, so a comparison simply does without it.
            if self._source is None:
                self._source = self._read_command()
            self._source = self._with_files(self._source)
        self._is_read.set()

    def _read_command(self) -> Source:
        program = command.program()
        if not program:
            return Source()
        arguments = command.arguments_of(sys.argv[1:])
        self._configs = {name: hash_file(path) for name, path in config_files(arguments)}
        return Source(program=program, arguments=arguments)

    def _with_files(self, source: Source) -> Source:
        modules = {name: hash_module(path) for name, path in islice(imported_files(), _MOST_FILES)}
        hashed = self._configs | modules
        files = [SourceFile(name, file.digest, file.is_uncommitted) for name, file in hashed.items() if file]
        return replace(source, files=files)
