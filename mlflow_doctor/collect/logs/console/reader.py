"""Turns console output into one Log for each training in it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlflow_doctor.collect.logs.console.columns import ABSENT
from mlflow_doctor.collect.logs.console.counters import FEWEST_ROWS, Counted, counted, own_counters, trainings
from mlflow_doctor.collect.logs.console.ending import ending
from mlflow_doctor.collect.logs.console.lines import SPLITS, TOTAL, UNNAMED
from mlflow_doctor.collect.logs.console.scanning import Scan
from mlflow_doctor.collect.logs.console.streams import Stream, streams_of
from mlflow_doctor.collect.logs.limits import check_runs
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.roles import is_of_validation, recognise, words_of
from mlflow_doctor.core.scores import REWARD, kind_of, score_direction
from mlflow_doctor.core.series import Floats, Ints, Series
from mlflow_doctor.core.text import listed

_CURVES = ("loss", "eval_loss", "train_score", "eval_score")
_FEWEST_UNCOUNTED = 5
"""Lines with no step and no epoch must repeat this often to be a training."""
_MOST_UNKNOWN_STREAMS = 3
"""This many streams with no role are kept, so that `--role` can name a field of theirs."""
_MOST_NAMES = 16
_SHORTEST_HOLD = 5
"""A rounded loss may stay the same for fewer lines than this by chance."""
_EVERYDAY_WORDS = frozenset({"cost", "error", "err", "accuracy", "score", "return", "returns"})
_STANDARD_ERRORS, _PLAIN_TREND = 3, 0.9
"""Values improve if their rank correlation with time is beyond chance or, for the few that cannot show that, plain."""


class LoggedTraining(NamedTuple):
    main: Counted
    steps: Ints
    source: Stream
    """The whole stream that `main` is a part of."""


@np.errstate(all="ignore")
def read_console(path: Path) -> Log:
    with path.open("rb") as file:
        scan = Scan(file)
    streams = streams_of(scan.rows)
    found = _trainings(streams, path)
    if not found:
        crash = _ending(scan, 0)
        raise InputError(
            f"{path} holds no training: no lines repeat with names and numbers, as `step 10 loss 2.31` would."
            + (f" It ends in {crash.exception}." if crash else "")
        )
    logs = [_log(training, others) for training, others in zip(found, _shared_out(found, streams), strict=True)]
    last = logs[-1]
    notes = ["The last line was cut off, and was left out."] * scan.was_cut
    if scan.passed_over:
        notes.append(f"Very many lines differ in more than their numbers, so {scan.passed_over:,} were passed over.")
    last = replace(last, notes=[*last.notes, *notes])
    if crash := _ending(scan, int(found[-1].source.lines[-1])):
        last = replace(last, evidence=[crash])
    if len(logs) == 1:
        return last
    logs[-1] = last
    return Log([], runs=[replace(log, name=f"training {number}") for number, log in enumerate(logs, 1)])


def _ending(scan: Scan, after_line: int) -> Ending | None:
    lines = scan.tail.decode(errors="replace").split("\n")
    # A traceback may begin on the line of the last progress bar.
    return ending([piece for line in lines[-(scan.lines + 2 - after_line) :] for piece in line.split("\r")])


def _trainings(streams: Sequence[Stream], path: Path) -> list[LoggedTraining]:
    """In the order of the file. The longest stream with a loss comes first, and others may fill the gaps."""
    found: list[LoggedTraining] = []
    for role in (*_CURVES, None):
        for stream in (each for each in streams if role in each.roles.values() and len(each) >= FEWEST_ROWS):
            if any(stream is each.source for each in found):
                continue
            main, curve = counted(stream, streams), next(name for name, has in stream.roles.items() if has == role)
            if not _is_training(main, curve) or (found and not _is_another_training(main, role)):
                continue
            taken = [(each.main.stream.order[0], each.main.stream.order[-1]) for each in found]
            for part, steps in trainings(main, curve):
                first, last = part.stream.order[[0, -1]]
                if not any(first <= end and begin <= last for begin, end in taken):
                    found.append(LoggedTraining(part, steps, stream))
                    check_runs(path, len(found))
    return sorted(found, key=lambda each: each.main.stream.order[0])


def _is_another_training(main: Counted, role: str | None) -> bool:
    """A closing test also prints a loss or a score for each batch."""
    if role == "loss" and main.epoch is not None:
        return True
    is_counted = own_counters(main.stream).step is not None and "batch" not in main.step_name.lower()
    is_pass = TOTAL in main.stream.columns or main.stream.layout.label
    return role is not None and is_counted and not is_pass and len(main) >= _FEWEST_UNCOUNTED


def _is_training(main: Counted, curve: str) -> bool:
    """Source code, settings and the logs of servers also repeat words such as `loss`, `error` and `return`."""
    values, guess = main.stream.columns[curve], recognise(curve, {})
    values = values[values != ABSENT]
    own = own_counters(main.stream)
    has_own_counter = own.step is not None or own.epoch is not None
    is_varied = len(np.unique(values)) >= FEWEST_ROWS
    if len(values) < FEWEST_ROWS or (guess.role is None and any(main.stream.roles.values())):
        return False
    if _is_in_doubt(main, curve, has_own_counter) and np.isfinite(values).all() and not _improves(values, curve):
        return False
    is_named_loss = "loss" in words_of(curve)
    if np.isfinite(values).all() and (values == np.floor(values)).all():
        return has_own_counter and ((is_named_loss and not guess.part) or kind_of(words_of(curve)) is REWARD)
    progress = main.step if main.epoch is None else main.epoch
    moves = 0 if progress is None else int((np.diff(progress) > 0).sum())
    is_in_order = moves == len(main) - 1 or main.step is not None or (moves and len(values) >= 2 * _FEWEST_UNCOUNTED)
    if is_in_order and (has_own_counter or is_varied):
        return True
    return is_varied and len(values) >= _FEWEST_UNCOUNTED and (guess.role is None or (is_named_loss and not guess.part))


def _is_in_doubt(main: Counted, curve: str, has_own_counter: bool) -> bool:
    """Bills have a `cost` and benchmarks an `error`, and a lone evaluation or a sweep prints validation losses."""
    roles, words = main.stream.roles, words_of(curve)
    if roles[curve] is None or main.epoch is not None or "episode" in main.step_name.lower():
        return False
    if roles[curve] != "loss" and (not has_own_counter or (main.stream.layout.label and TOTAL in main.stream.columns)):
        return True
    has_split = not SPLITS.isdisjoint(words)
    return not has_split and not _EVERYDAY_WORDS.isdisjoint(words) and {"lr", "grad_norm"}.isdisjoint(roles.values())


def _improves(values: Floats, curve: str) -> bool:
    ranks = np.unique(values, return_inverse=True)[1]
    trend = (score_direction(words_of(curve)) or -1) * np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]
    return bool(trend >= min(_PLAIN_TREND, _STANDARD_ERRORS / math.sqrt(len(ranks))))


def _shared_out(found: Sequence[LoggedTraining], streams: Sequence[Stream]) -> Iterator[list[Counted]]:
    """The rows of the other streams, such as evaluations, that belong to each training."""
    unknown = [each for each in streams if not any(each.roles.values()) and _is_curve(each)][:_MOST_UNKNOWN_STREAMS]
    has_roles = any(found[0].source.roles.values())  # If not, the streams with a role have proved to be no training.
    others = [own_counters(each) for each in streams if (has_roles and any(each.roles.values())) or each in unknown]
    begins = [0] * len(others)
    for training, following in zip(found, [*found[1:], None], strict=True):
        parts = []
        for number, other in enumerate(others):
            order, progress = other.stream.order, other.step if other.epoch is None else other.epoch
            end = int(order.searchsorted(following.main.stream.order[0] if following else math.inf))
            # An evaluation before the first step has a counter that has already begun again.
            if following and progress is not None and end > 1 and order[end - 1] > training.main.stream.order[-1]:
                end -= bool(progress[end - 1] < progress[end - 2] and not other.stream.layout.redraw)
            if other.stream is not training.source and end > begins[number]:
                parts.append(other[begins[number] : end])
            begins[number] = end
        yield parts


def _is_curve(stream: Stream) -> bool:
    columns = (stream.columns[name] for name in stream.roles)
    return any(2 * len(np.unique(values)) > len(values) and (values != np.floor(values)).any() for values in columns)


def _log(training: LoggedTraining, others: Sequence[Counted]) -> Log:
    main, series = training.main, dict[str, Series]()
    names = _add(series, main.stream, training.steps, "")
    if main.epoch is not None:
        series.setdefault("epoch", Series("epoch", training.steps, main.epoch))
    axis = main.step_name if main.step is not None else "counting those lines"
    if main.step is None and main.epoch is not None and np.array_equal(main.epoch, training.steps):
        axis = "the epoch"
    notes = [f"{_read_as(main.stream, names)} Steps come from {axis}."]
    has_loss = "loss" in main.stream.roles.values()
    for other in others:
        stream, steps = _on_steps(other, training)
        # Settings are printed once, or once by each rank.
        if len(np.unique(steps)) >= (2 if any(stream.roles.values()) else _FEWEST_UNCOUNTED):
            is_scored_apart = has_loss and set(stream.roles.values()) - {None, "step_time"} == {"train_score"}
            if names := _add(series, stream, steps, "val/" if is_scored_apart else ""):
                notes.append(_read_as(other.stream, names))
    if (stride := max(each.stream.stride for each in (main, *others))) > 1:
        notes.append(f"The log is long, so one line in {stride} was kept. A spike between those is not seen.")
    return Log(list(series.values()), notes=notes)


def _on_steps(other: Counted, training: LoggedTraining) -> tuple[Stream, Ints]:
    """One row for each place between the training's steps, and the step that each belongs to."""
    stream, steps = other.stream, training.steps
    following = training.main.stream.order.searchsorted(stream.order)
    before, after = np.append(0, steps)[following], np.append(steps, np.inf)[following]
    is_own = other.step is not None and ((before <= other.step) & (other.step <= after)).all()
    if is_own and other.step is not None and len(np.unique(following)) > len(stream) / 2:
        return stream, other.step.astype(np.int64)
    lasts = np.flatnonzero(np.append(np.diff(following) != 0, True))
    batch = stream.columns.get(f"{UNNAMED}0") if other.step is None and TOTAL in stream.columns else other.step
    if batch is not None and stream.layout.redraw == "mean":  # A second pass is of other weights or other data.
        ends = np.union1d(lasts, np.flatnonzero(np.diff(batch) < 0))
        lasts = ends[np.unique(following[ends], return_index=True)[1]]
    kept = stream[lasts]
    is_of_batches = not stream.layout.redraw or (stream.layout.redraw == "step" and stream.layout.label)
    if batch is not None and is_of_batches:
        kept = replace(kept, columns=stream.columns.reduced(len(lasts), lambda values: _means(values, lasts)))
    return kept, before[lasts]


def _means(values: Floats, lasts: Ints) -> Floats:
    firsts, present = np.append(0, lasts[:-1] + 1), values != ABSENT
    counts = np.add.reduceat(present, firsts, dtype=np.int64)
    return np.where(counts, np.add.reduceat(np.where(present, values, 0), firsts) / counts, ABSENT)


def _add(series: dict[str, Series], stream: Stream, steps: Ints, score_prefix: str) -> list[str]:
    """Adds a series for each field, and returns their names."""
    added = []
    for field, role in stream.roles.items():
        values, words = stream.columns[field], words_of(field)
        keep = values != ABSENT
        if _is_held(stream, field):
            keep[1:] &= values[1:] != values[:-1]
        is_plain_score = role == "train_score" and "train" not in words and kind_of(words) is not REWARD
        name = score_prefix + field if is_plain_score else field
        if name in series:
            name = f"{name} (line {stream.lines[0]:.0f})"
        if keep.any() and name not in series:
            series[name] = Series(name, steps[keep], values[keep])
            added.append(name)
    return sorted(added, key=lambda name: recognise(name, {}).role is None)


def _is_held(stream: Stream, field: str) -> bool:
    """Whether the result of the last evaluation, or of the last epoch, is shown again until there is a new one."""
    is_bar, role, values = stream.layout.redraw == "step", stream.roles[field], stream.columns[field]
    if is_bar and (is_of_validation(field) or "epoch" in words_of(field)):
        return True
    lengths = np.diff(np.flatnonzero(values[1:] != values[:-1]))
    may_be = role == "eval_loss" or (is_bar and role == "loss")
    return bool(may_be and len(lengths) and np.median(lengths) >= _SHORTEST_HOLD)


def _read_as(stream: Stream, names: Sequence[str]) -> str:
    first, last = stream.lines[[0, -1]]
    where = f"line {first:.0f}" if first == last else f"lines {first:.0f} to {last:.0f}"
    return f"Read {listed(names, _MOST_NAMES)} from {where}."
