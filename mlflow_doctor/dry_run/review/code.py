"""The user's files, divided into functions, with what a trace saw of each statement."""

from __future__ import annotations

import ast
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trace.records import Execution, Role
from mlflow_doctor.dry_run.trace.statements import Statement, statements_of

Seen = list[tuple[Role, Execution]]


@dataclass(eq=False)
class Function:
    """A function's own statements, or those at the top of a file."""

    file: File
    head: Statement | None
    statements: list[Statement] = field(default_factory=list)

    @property
    def name(self) -> str:
        if self.head is None:
            return "the top level"
        nodes = [each.node for each in (self.head, *self.head.ancestors())]
        names = [each.name for each in nodes if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)]
        return ".".join(reversed(names))

    def seen(self) -> Seen:
        return [each for statement in self.statements for each in self.file.seen(statement)]


@dataclass(eq=False)
class File:
    """One file of Python. It is parsed only when that is needed, as a project may have hundreds."""

    path: str
    text: str
    executions: defaultdict[int, Seen] = field(default_factory=lambda: defaultdict(list))

    @property
    def name(self) -> str:
        return self.path.removeprefix(os.getcwd() + os.sep)

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def functions(self) -> list[Function]:
        """The file's functions, with its top level first."""
        by_head: dict[Statement | None, Function] = {None: Function(self, None)}
        for statement in statements_of(self.text):
            if statement.is_function:
                by_head[statement] = Function(self, statement, [statement])
            else:
                owner = next((each for each in statement.ancestors() if each.is_function), None)
                by_head[owner].statements.append(statement)
        return list(by_head.values())

    def seen(self, statement: Statement) -> Seen:
        return self.executions.get(statement.first, [])


def files_of(trace: Trace) -> list[File]:
    """Return the files of Python that were imported, those that ran first coming first."""
    files = {path: File(path, source.text) for path, source in trace.sources.items() if path.endswith(".py")}
    in_order: dict[str, File] = {}
    for role, execution in trace.executions:
        if execution.path in files:
            files[execution.path].executions[execution.line].append((role, execution))
            if not execution.is_at_import:
                in_order.setdefault(execution.path, files[execution.path])
    return list((in_order | files).values())


def names_in(statement: Statement) -> Iterator[str]:
    """Yield each variable and attribute that the statement reads."""
    for node in statement.parts():
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr


def calls_in(statement: Statement) -> Iterator[str]:
    """Yield the name of each function and method that the statement calls."""
    for node in statement.parts():
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            yield node.func.id
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            yield node.func.attr
