"""Divides a file of Python into statements, and says what each assigns."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


@dataclass(eq=False)
class Statement:
    """A simple statement, or the head of a compound one."""

    node: ast.AST
    first: int
    last: int
    parent: Statement | None
    block: str
    """The field of the parent that holds it, such as "body" or "orelse"."""
    targets: list[list[str]] = field(default_factory=list)
    """Each name that it assigns, with the attributes that follow it. A function's head assigns its parameters."""

    @property
    def is_function(self) -> bool:
        return isinstance(self.node, _FUNCTIONS)

    @property
    def is_idle(self) -> bool:
        """Whether it computes nothing: an import, a docstring, or the head of a definition."""
        is_docstring = isinstance(self.node, ast.Expr) and isinstance(self.node.value, ast.Constant)
        idle = (*_FUNCTIONS, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Pass, ast.Global, ast.Nonlocal)
        return is_docstring or isinstance(self.node, idle)

    def ancestors(self) -> Iterator[Statement]:
        """Yield the statements that hold it, the innermost first."""
        parent = self.parent
        while parent is not None:
            yield parent
            parent = parent.parent

    def parts(self) -> Iterator[ast.AST]:
        """Yield every node of its own, and none of the statements that it holds."""
        for part in _head_of(self.node):
            yield from ast.walk(part)

    def words(self) -> list[str]:
        """Return words that are the same for the same code, however it is laid out or commented."""
        return list(_words_of(self.node, skipped=_BLOCKS))


def statements_of(text: str) -> list[Statement]:
    """Return the statements in their order. A text that is not Python, or is too new for this one, has none."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return []
    return list(_inside(tree, None))


def by_line(statements: list[Statement]) -> dict[int, Statement]:
    """Return the statement that each line belongs to. Of several on one line, the last counts."""
    return {line: each for each in statements for line in range(each.first, each.last + 1)}


def bound_names(statements: list[Statement]) -> set[str]:
    """Return the variables, attributes, functions and classes that the statements give a value to."""
    assigned = {path[-1] for each in statements for path in each.targets}
    return assigned | {each.node.name for each in statements if isinstance(each.node, (*_FUNCTIONS, ast.ClassDef))}


def _words_of(value: object, skipped: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(value, ast.Constant):
        yield repr(value.value)
    elif isinstance(value, ast.AST):
        yield f"<{type(value).__name__}>"
        for name, part in ast.iter_fields(value):
            if name not in skipped:
                yield from _words_of(part)
    elif isinstance(value, list):
        yield from (word for each in value for word in _words_of(each))
        yield "<end>"
    else:
        yield str(value)


def _inside(node: ast.AST, parent: Statement | None) -> Iterator[Statement]:
    for block in _BLOCKS:
        for child in getattr(node, block, ()):
            statement = Statement(child, _first_line(child), _last_line(child), parent, block, _targets(child))
            yield statement
            yield from _inside(child, statement)


def _first_line(node: ast.AST) -> int:
    if isinstance(node, ast.match_case):
        return node.pattern.lineno
    return int(min(each.lineno for each in [node, *getattr(node, "decorator_list", ())]))  # type: ignore[union-attr]


def _head_of(node: ast.AST) -> list[ast.AST]:
    parts: list[object] = []
    for name, value in ast.iter_fields(node):
        if name in _BLOCKS:
            continue
        if isinstance(value, list):
            parts += value
        else:
            parts.append(value)
    return [each for each in parts if isinstance(each, ast.AST)]


def _last_line(node: ast.AST) -> int:
    if not any(block in node._fields for block in _BLOCKS):
        return int(node.end_lineno)  # type: ignore[attr-defined]
    inner = [each for part in _head_of(node) for each in ast.walk(part)]
    return max([getattr(node, "lineno", 0), *(getattr(each, "end_lineno", 0) or 0 for each in inner)])


def _targets(node: ast.AST) -> list[list[str]]:
    assigned: list[ast.AST] = []
    if isinstance(node, _FUNCTIONS):
        parameters = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
        return [[each.arg] for each in parameters]
    if isinstance(node, ast.Assign):
        assigned += node.targets
    elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.For | ast.AsyncFor):
        assigned.append(node.target)
    return [path for each in assigned for path in _paths(each)]


def _paths(target: ast.AST) -> Iterator[list[str]]:
    if isinstance(target, ast.Name):
        yield [target.id]
    elif isinstance(target, ast.Attribute):
        if not isinstance(target.value, ast.Subscript):
            for path in _paths(target.value):
                yield [*path, target.attr]
    elif isinstance(target, ast.Subscript | ast.Starred):
        yield from _paths(target.value)
    elif isinstance(target, ast.Tuple | ast.List):
        for each in target.elts:
            yield from _paths(each)
