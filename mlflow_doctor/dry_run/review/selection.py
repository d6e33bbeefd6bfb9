"""Chooses the statements of a listing: those that ran, and those of a later evaluation, save or resume."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from mlflow_doctor.dry_run.review.code import File, Function, calls_in, names_in
from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trace.statements import Statement

_EVALUATES_SAVES_OR_LOADS = frozenset(
    {"eval", "no_grad", "inference_mode", "predict", "predict_proba", "generate"}
    | {"state_dict", "save_pretrained", "save_state", "save_file", "load_state_dict", "load_state"}
)
"""The names that torch, scikit-learn and Hugging Face give to those things."""
_DEEPEST_CALL = 2
_MOST_FUNCTIONS_OF_A_NAME = 2
"""A name that more functions have does not say which one is called."""
_MOST_ARGUMENT_DEFINITIONS = 30
"""Past this, the calls of `add_argument` are left to the settings, which give their values in far fewer lines."""


@dataclass(eq=False)
class Excerpt:
    """The chosen statements of one function."""

    function: Function
    ran: list[Statement] = field(default_factory=list)
    not_run: list[Statement] = field(default_factory=list)

    @property
    def statements(self) -> list[Statement]:
        return [*self.ran, *self.not_run]

    @property
    def length(self) -> int:
        return sum(each.last - each.first + 1 for each in self.statements)


def select(files: list[File], trace: Trace) -> list[Excerpt]:
    """Return the excerpts, the nearest to the loss first."""
    traced = [function for file in files if file.executions for function in file.functions]
    excerpts = {function: Excerpt(function, _that_ran(function)) for function in traced}
    _add_constants(excerpts.values())

    callees = _Callees(files)
    for excerpt in [each for each in excerpts.values() if each.ran]:
        excerpt.not_run = _still_to_come(excerpt, trace, callees)
        for function in callees.of(excerpt.not_run):
            if not excerpts.setdefault(function, Excerpt(function)).statements:
                excerpts[function].not_run = [each for each in function.statements if _is_worth_listing(each)]
    first_loss = _time_of_first_loss(trace)
    return sorted(
        (each for each in excerpts.values() if each.statements), key=lambda each: _remoteness(each, first_loss)
    )


def _is_worth_listing(statement: Statement) -> bool:
    return statement.is_function or not statement.is_idle


def _that_ran(function: Function) -> list[Statement]:
    """Return the statements that ran. What ran only while a file was imported defines things, and is left out."""
    ran = [each for each in function.statements if any(not seen.is_at_import for _, seen in function.file.seen(each))]
    ran = [each for each in ran if _is_worth_listing(each)]
    definitions = [each for each in ran if "add_argument" in calls_in(each)]
    if len(definitions) > _MOST_ARGUMENT_DEFINITIONS:
        return [each for each in ran if each not in definitions]
    return ran


def _add_constants(excerpts: Iterable[Excerpt]) -> None:
    """Add what an import assigned, if a statement that ran reads it."""
    excerpts = list(excerpts)
    read = {name for excerpt in excerpts for statement in excerpt.ran for name in names_in(statement)}
    for excerpt in excerpts:
        if excerpt.function.head is None:
            for statement in excerpt.function.statements:
                is_read = any(path[-1] in read for path in statement.targets) and _is_assignment(statement)
                if is_read and statement not in excerpt.ran and excerpt.function.file.seen(statement):
                    excerpt.ran.append(statement)


def _is_assignment(statement: Statement) -> bool:
    return isinstance(statement.node, ast.Assign | ast.AnnAssign)


def _still_to_come(excerpt: Excerpt, trace: Trace, callees: _Callees) -> list[Statement]:
    """Return the statements after the one at which the script was stopped, and the branches that evaluate or save."""
    function = excerpt.function
    waiting = [each for each in function.statements if not function.file.seen(each) and _is_worth_listing(each)]
    stopped_at = _stopped_at(function, trace)
    chosen = [each for each in waiting if stopped_at is not None and _follows(each, stopped_at, function)]

    for statement in waiting:
        if callees.evaluates_saves_or_loads(statement):
            branch = _branch_of(statement, function.file)
            chosen += [each for each in waiting if _branch_of(each, function.file) == branch]
    return list(dict.fromkeys(chosen))


def _stopped_at(function: Function, trace: Trace) -> Statement | None:
    if trace.has_ended:
        return None
    if trace.stop is None:  # The time ran out, so only the main file's place is known.
        ran = [each for each in function.statements if function.file.seen(each)]
        is_main = function.head is None and any(not each.is_at_import for _, each in function.seen())
        return ran[-1] if is_main else None
    lines = [line for path, line in trace.stop.stack if path == function.file.path]
    found = (each for each in reversed(function.statements) for line in lines if each.first <= line <= each.last)
    return next((each for each in found if not each.is_function), None)


def _follows(statement: Statement, stopped_at: Statement, function: Function) -> bool:
    """Whether it comes later, and in no branch that the script has already passed by."""
    if statement.first <= stopped_at.last:
        return False
    head, _ = _branch_of(statement, function.file)
    if head is None or head is function.head:
        return True
    return head in stopped_at.ancestors() and _is_in_block_of(statement, stopped_at, head)


def _is_in_block_of(statement: Statement, other: Statement, head: Statement) -> bool:
    def block_in_head(each: Statement) -> str:
        return next(inner.block for inner in [each, *each.ancestors()] if inner.parent is head)

    return block_in_head(statement) == block_in_head(other)


def _branch_of(statement: Statement, file: File) -> tuple[Statement | None, str]:
    """Return the nearest statement around it that ran, and the block of that in which it lies."""
    inner = statement
    for outer in statement.ancestors():
        if file.seen(outer):
            return outer, inner.block
        inner = outer
    return None, inner.block


class _Callees:
    """Finds the user's functions by the names under which they are called."""

    def __init__(self, files: list[File]) -> None:
        self._files = files
        self._by_name: dict[str, list[Function]] = {}

    def of(self, statements: list[Statement], depth: int = _DEEPEST_CALL) -> list[Function]:
        """Return the functions that the statements call, and those that these call in turn."""
        if not depth:
            return []
        direct = [function for each in statements for name in calls_in(each) for function in self._named(name)]
        further = [each for function in dict.fromkeys(direct) for each in self.of(function.statements, depth - 1)]
        return list(dict.fromkeys([*direct, *further]))

    def evaluates_saves_or_loads(self, statement: Statement) -> bool:
        called = [each for function in self.of([statement]) for each in function.statements]
        return any(name in _EVALUATES_SAVES_OR_LOADS for each in [statement, *called] for name in calls_in(each))

    def _named(self, name: str) -> list[Function]:
        if name not in self._by_name:
            files = [file for file in self._files if f"def {name}(" in file.text]
            found = []
            if len(files) <= _MOST_FUNCTIONS_OF_A_NAME:
                found = [each for file in files for each in file.functions if each.name.rpartition(".")[2] == name]
            self._by_name[name] = found if len(found) <= _MOST_FUNCTIONS_OF_A_NAME else []
        return self._by_name[name]


def _time_of_first_loss(trace: Trace) -> float:
    """Return when the first loss was computed. Without torch, the last statement that ran stands in for the loss."""
    before_first_step = [each.time for role, each in trace.executions if not each.step and not role.is_worker]
    return max(before_first_step, default=0.0)


def _remoteness(excerpt: Excerpt, first_loss: float) -> tuple[int, float]:
    """Return a key by which the model and the loss come first, then the rest of the loop, then the setting up."""
    seen = [(role, each) for role, each in excerpt.function.seen() if not each.is_at_import]
    nearness = min((abs(each.time - first_loss) for _, each in seen), default=math.inf)
    if any(value.is_from_weights for _, each in seen for value in each.values):
        return 0, nearness
    if any(each.step or role.is_worker for role, each in seen):
        return 1, nearness
    if excerpt.ran:
        return 2, nearness
    return 3, nearness
