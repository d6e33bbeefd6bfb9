"""Writes down which of the user's statements run, and what each makes the first few times."""

from __future__ import annotations

import ast
import atexit
import contextlib
import importlib._bootstrap
import linecache
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import CodeType, FrameType
from typing import Any

from mlflow_doctor.collect.loop.location import shown_path
from mlflow_doctor.collect.loop.values import attributes
from mlflow_doctor.dry_run.trace.records import Execution, Role, Settings, Source, Value
from mlflow_doctor.dry_run.trace.statements import Statement, by_line, statements_of
from mlflow_doctor.dry_run.trace.stream import TraceWriter
from mlflow_doctor.dry_run.trace.values import settings_in, values_of

_EXECUTIONS = 3
_CALLS_WITHOUT_NEWS = 30
"""A function is left to run at full speed after this many calls, until some statement runs for the first time."""
_CONFIGURATION = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin")
_LARGEST_CONFIGURATION = 100_000
_MOST_TRACED_IMPORTS = 60
"""How many imports of the user's files are traced. A project with more is a library, whose imports only define."""
_MOST_SETTINGS = 20
_MISSING = object()


class LineTracer:
    """Follows every thread of one process through `sys.settrace`."""

    def __init__(self, writer: TraceWriter) -> None:
        self.step = 0
        """The optimizer steps so far. Whoever counts them sets this."""
        self._writer = writer
        self._files: dict[str, dict[int, Statement]] = {}
        self._executions: Counter[tuple[Statement, bool]] = Counter()
        self._calls: Counter[CodeType] = Counter()
        self._imports = 0
        """The user's modules that are being imported."""
        self._role: tuple[int, Role] | None = None
        self._project = os.getcwd() + os.sep
        self._sources: set[str] = set()
        self._settings: list[Settings] = []

    def start(self) -> None:
        self._hide_imports_of_libraries()
        sys.addaudithook(self._note_configuration)
        atexit.register(self.stop)  # Python takes our modules apart as it shuts down.
        threading.settrace(self._called)
        sys.settrace(self._called)

    def stop(self) -> None:
        threading.settrace(None)
        sys.settrace(None)

    def training_has_begun(self) -> None:
        """Count the imports that are under way as finished. Some scripts train while they are being imported."""
        self._imports = 0

    def _hide_imports_of_libraries(self) -> None:
        """Stop tracing while a library is imported. That is most of a script's start, and tracing slows it greatly."""
        bootstrap: Any = importlib._bootstrap
        load = bootstrap._load_unlocked

        def load_module(spec: ModuleSpec) -> Any:
            tracer = sys.gettrace()
            is_users = bool(spec.origin and spec.origin.endswith(".py") and shown_path(spec.origin))
            if is_users:
                self._keep_source(str(spec.origin))
            if not is_users or len(self._sources) > _MOST_TRACED_IMPORTS:
                sys.settrace(None)
            self._imports += is_users
            try:
                return load(spec)
            finally:
                self._imports = max(0, self._imports - is_users)
                sys.settrace(tracer)

        bootstrap._load_unlocked = load_module

    def _called(self, frame: FrameType, event: str, argument: Any) -> Callable[..., Any] | None:
        code = frame.f_code
        statements = self._files.get(code.co_filename)
        if statements is None:
            statements = self._files[code.co_filename] = self._read(frame)
        if not statements or (code.co_name.startswith("<") and code.co_name != "<module>"):
            return None
        self._calls[code] += 1
        if self._calls[code] > _CALLS_WITHOUT_NEWS:
            return None

        head = statements.get(code.co_firstlineno)
        if head is not None and head.is_function and code.co_name != "<module>":
            self.note(frame, head, time.monotonic())
        return _Frame(self, statements).event

    def _read(self, frame: FrameType) -> dict[int, Statement]:
        path = frame.f_code.co_filename
        if not shown_path(path) or not os.path.isfile(path):
            return {}
        self._keep_source(path)
        return by_line(statements_of("".join(linecache.getlines(path))))

    def note(self, frame: FrameType, statement: Statement, began: float, returned: object = _MISSING) -> None:
        """Write down a statement that has just ended, unless it has run often enough."""
        is_at_import = self._imports > 0 or _is_main_in_a_worker(frame)
        key = (statement, is_at_import)
        if self._executions[key] >= _EXECUTIONS:
            return
        if not self._executions[key]:
            self._calls.clear()
        self._executions[key] += 1

        made = {".".join(path): _look_up(frame, path) for path in statement.targets}
        if isinstance(statement.node, ast.Return):
            made[""] = returned
        values: list[Value] = []
        for name, value in made.items():
            # Whatever the user's objects do when they are looked at must not reach the script.
            with contextlib.suppress(Exception):
                if value is not _MISSING:
                    values += values_of(name, value)
                settings = settings_in(value)
                if settings is not None and settings not in self._settings and len(self._settings) < _MOST_SETTINGS:
                    self._settings.append(settings)
                    self._writer.write(settings)

        self._note_role()
        path = os.path.abspath(frame.f_code.co_filename)
        self._writer.write(Execution(path, statement.first, began, self.step, is_at_import, values))

    def _note_role(self) -> None:
        role = (os.getpid(), role_of_this_process())
        if role != self._role:
            self._role = role
            self._writer.write(role[1])

    def _note_configuration(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not isinstance(arguments[0], str | os.PathLike) or arguments[2] & os.O_ACCMODE:
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if path.endswith(_CONFIGURATION) and path.startswith(self._project) and shown_path(path):
            with contextlib.suppress(OSError):
                if os.path.getsize(path) <= _LARGEST_CONFIGURATION:
                    self._keep_source(path)

    def _keep_source(self, path: str) -> None:
        if path not in self._sources:
            self._sources.add(path)
            self._writer.write(Source(os.path.abspath(path), "".join(linecache.getlines(path))))


class _Frame:
    """Follows one call. A statement has ended when the next one begins, or the call returns."""

    def __init__(self, tracer: LineTracer, statements: dict[int, Statement]) -> None:
        self._tracer = tracer
        self._statements = statements
        self._running: Statement | None = None
        self._began = 0.0

    def event(self, frame: FrameType, event: str, argument: Any) -> Callable[..., Any]:
        statement = self._statements.get(frame.f_lineno)
        if event == "line" and statement is not self._running:
            self._end(frame, _MISSING)
            if statement is not None and not statement.is_function:
                self._running = statement
                self._began = time.monotonic()
                if _may_never_end(statement):
                    self._end(frame, _MISSING)
        elif event == "return":
            self._end(frame, argument)
        return self.event

    def _end(self, frame: FrameType, returned: object) -> None:
        if self._running is not None:
            self._tracer.note(frame, self._running, self._began, returned)
        self._running = None


def _may_never_end(statement: Statement) -> bool:
    """Whether to write the statement down as it begins. The script may be killed inside a call such as `train()`."""
    return not statement.targets and not isinstance(statement.node, ast.Return)


def _is_main_in_a_worker(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__mp_main__"


def _look_up(frame: FrameType, path: list[str]) -> object:
    """Return what a target holds, without running a property or any other code of the user's."""
    value = frame.f_locals.get(path[0], frame.f_globals.get(path[0], _MISSING))
    for name in path[1:]:
        own = attributes(value)
        tables = [own, *(own.get(table) for table in ("_parameters", "_buffers", "_modules"))]
        value = next((table[name] for table in tables if isinstance(table, dict) and name in table), _MISSING)
    return value


def role_of_this_process() -> Role:
    distributed = sys.modules.get("torch.distributed")
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))
    with contextlib.suppress(AttributeError):  # torch may be missing, or half imported.
        if distributed and distributed.is_available() and distributed.is_initialized():
            rank = distributed.get_rank()
    worker = getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None)
    return Role(int(rank) if str(rank).isdecimal() else 0, is_worker=worker is not None)
