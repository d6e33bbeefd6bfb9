"""Turns console output into one Log for each training in it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlflow_doctor.collect.logs.console.columns import ABSENT
from mlflow_doctor.collect.logs.console.counters import FEWEST_ROWS, Counted, counted, own_counters, trainings
from mlflow_doctor.collect.logs.console.ending import ending
from mlflow_doctor.collect.logs.console.lines import SPLITS, TOTAL, UNNAMED
from mlflow_doctor.collect.logs.console.scanning import Scan, texts_of
from mlflow_doctor.collect.logs.console.streams import Stream, streams_of
from mlflow_doctor.collect.logs.limits import check_runs
from mlflow_doctor.core.errors import NoTraining
from mlflow_doctor.core.evidence.measurement import points_left_out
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

# Values improve if their rank correlation with time is beyond chance or, for the few that cannot show that, plain.
_STANDARD_ERRORS = 3
_PLAIN_TREND = 0.9


class LoggedTraining(NamedTuple):
    """One training in a log: the rows of its main curve, and their steps."""

    main: Counted
    steps: Ints
    source: Stream
    """The whole stream that `main` is a part of."""


@np.errstate(all="ignore")
def read_console(path: Path) -> Log:
    """Read a file of console output. Raises InputError if it holds no training."""
    with path.open("rb") as file:
        scan = Scan(file)
    streams, dropped = streams_of(scan.rows)
    found = _trainings(streams, path)
    if not found:
        raise NoTraining(_why_no_training(path, scan))
    logs = [_log(training, others) for training, others in zip(found, _shared_out(found, streams), strict=True)]
    if scan.was_cut:
        logs[-1] = replace(logs[-1], notes=[*logs[-1].notes, "The last line was cut off, and was left out."])
    crashes = _crashes(path, scan, found, streams)
    left_out = list(_left_out(scan, dropped))
    logs = [_with_evidence(log, crash, left_out) for log, crash in zip(logs, crashes, strict=True)]
    if len(logs) == 1:
        return logs[0]
    return Log([], runs=[replace(log, name=f"training {number}") for number, log in enumerate(logs, 1)])


def _why_no_training(path: Path, scan: Scan) -> str:
    message = f"{path} holds no training: no lines repeat with names and numbers, as `step 10 loss 2.31` would."
    crash = _ending(scan.tail, first_line=0, streams=())
    if crash and crash.exception:
        message += f" It ends in {crash.exception}."
    return message


def _left_out(scan: Scan, dropped: int) -> Iterator[str]:
    """Yield a reason for each kind of line that may hold a metric and was not read."""
    passed_over = scan.passed_over + dropped
    if passed_over:
        yield f"very many lines differ in more than their numbers, so {passed_over:,} were passed over"
    if scan.too_long >= _FEWEST_UNCOUNTED:  # Settings are printed in a few long lines, and may name a loss.
        yield f"{scan.too_long:,} lines with a loss were too long to read"


def _with_evidence(log: Log, crash: Ending | None, left_out: Sequence[str]) -> Log:
    """Return a training's log with the crash that ended it, and with the lines of the file that were not read."""
    evidence = [*log.evidence, *map(points_left_out, left_out)]
    if crash:
        evidence.insert(0, crash)
    notes = [f"{reason.capitalize()}." for reason in left_out]
    return replace(log, notes=[*log.notes, *notes], evidence=evidence)


def _crashes(path: Path, scan: Scan, found: Sequence[LoggedTraining], streams: Sequence[Stream]) -> list[Ending | None]:
    """Return the crash of each training, from the text between its last step and the next training or the end.

    That text includes the line of the last step, since a traceback may begin on the line of a progress bar.
    """
    spans = [(int(one.main.stream.lines.max()), int(other.main.stream.lines[0])) for one, other in pairwise(found)]
    with path.open("rb") as file:
        texts = zip(texts_of(file, spans), spans, strict=True)
        crashes = [_ending(text, first_line, streams, last_line) for text, (first_line, last_line) in texts]
    last_lines = scan.tail.split(b"\n")[-(scan.lines + 2 - int(found[-1].source.lines[-1])) :]
    first_line = scan.lines + 2 - len(last_lines)
    return [*crashes, _ending(b"\n".join(last_lines), first_line, streams)]


def _ending(text: bytes, first_line: int, streams: Sequence[Stream], next_training: float = math.inf) -> Ending | None:
    """Return the crash in a text that begins at this line of the file."""
    lines = [line.split("\r") for line in text.decode(errors="replace").split("\n")]
    last_metric = max(
        (each.lines[each.lines < next_training].max(initial=0) for each in streams if each.has_roles), default=0
    )
    pieces_until_then = sum(map(len, lines[: max(0, int(last_metric) - first_line)]))
    return ending([piece for line in lines for piece in line], pieces_until_then - 1)


def _trainings(streams: Sequence[Stream], path: Path) -> list[LoggedTraining]:
    """Return the trainings in the order of the file.

    The longest stream with a loss is taken first, and others may fill the gaps.
    """
    found: list[LoggedTraining] = []
    for role, stream in _candidates(streams):
        if any(stream is each.source for each in found):
            continue
        main = counted(stream, streams)
        curve = stream.fields_with_role(role)[0]
        if not _is_training(main, curve):
            continue
        if found and not _is_another_training(main, role):
            continue
        taken = [(each.main.stream.order[0], each.main.stream.order[-1]) for each in found]
        for part, steps in trainings(main, curve):
            first, last = part.stream.order[[0, -1]]
            overlaps = any(first <= end and begin <= last for begin, end in taken)
            if not overlaps:
                found.append(LoggedTraining(main=part, steps=steps, source=stream))
                check_runs(path, len(found))
    return sorted(found, key=lambda each: each.main.stream.order[0])


def _candidates(streams: Sequence[Stream]) -> Iterator[tuple[str | None, Stream]]:
    """Yield each role that a main curve may have, best first, with each stream that has such a field."""
    for role in (*_CURVES, None):
        for stream in streams:
            if role in stream.roles.values() and len(stream) >= FEWEST_ROWS:
                yield role, stream


def _is_another_training(main: Counted, role: str | None) -> bool:
    """Return whether a further stream is a training. A closing test also prints a loss or a score for each batch."""
    if role == "loss" and main.epoch is not None:
        return True
    is_counted = own_counters(main.stream).step is not None and "batch" not in main.step_name.lower()
    is_pass = TOTAL in main.stream.columns or main.stream.layout.label
    return role is not None and is_counted and not is_pass and len(main) >= _FEWEST_UNCOUNTED


def _is_training(main: Counted, curve: str) -> bool:
    """Return whether a field is the curve of a training.

    Source code, settings and the logs of servers also repeat words such as `loss`, `error` and `return`.
    """
    values = main.stream.columns[curve]
    values = values[values != ABSENT]
    guess = recognise(curve, {})
    if len(values) < FEWEST_ROWS:
        return False
    if guess.role is None and main.stream.has_roles:
        return False

    has_own_counter = own_counters(main.stream).epoch_or_step is not None
    is_finite = np.isfinite(values).all()
    if _is_in_doubt(main, curve, has_own_counter) and is_finite and not _improves(values, curve):
        return False

    words = words_of(curve)
    is_total_loss = "loss" in words and not guess.part
    if is_finite and (values == np.floor(values)).all():
        return has_own_counter and (is_total_loss or kind_of(words) is REWARD)

    is_varied = len(np.unique(values)) >= FEWEST_ROWS
    if _is_in_order(main, len(values)) and (has_own_counter or is_varied):
        return True
    return is_varied and len(values) >= _FEWEST_UNCOUNTED and (guess.role is None or is_total_loss)


def _is_in_order(main: Counted, points: int) -> bool:
    """Return whether the rows have steps, or an epoch that rises with each row or, in a long curve, at all."""
    if main.step is not None:
        return True
    rises = 0
    if main.epoch is not None:
        rises = int((np.diff(main.epoch) > 0).sum())
    is_long = points >= 2 * _FEWEST_UNCOUNTED
    return rises == len(main) - 1 or (rises > 0 and is_long)


def _is_in_doubt(main: Counted, curve: str, has_own_counter: bool) -> bool:
    """Return whether a field could be something other than a training's curve, in spite of its name.

    Bills have a `cost` and benchmarks an `error`, and a lone evaluation or a sweep prints validation losses.
    """
    roles = main.stream.roles
    if roles[curve] is None or main.epoch is not None or "episode" in main.step_name.lower():
        return False
    is_labelled_pass = bool(main.stream.layout.label) and TOTAL in main.stream.columns
    if roles[curve] != "loss" and (not has_own_counter or is_labelled_pass):
        return True
    words = words_of(curve)
    has_split = not SPLITS.isdisjoint(words)
    is_everyday_word = not _EVERYDAY_WORDS.isdisjoint(words)
    has_optimiser = "lr" in roles.values() or "grad_norm" in roles.values()
    return is_everyday_word and not has_split and not has_optimiser


def _improves(values: Floats, curve: str) -> bool:
    ranks = np.unique(values, return_inverse=True)[1]
    direction = score_direction(words_of(curve)) or -1
    trend = direction * np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]
    beyond_chance = _STANDARD_ERRORS / math.sqrt(len(ranks))
    return bool(trend >= min(_PLAIN_TREND, beyond_chance))


def _shared_out(found: Sequence[LoggedTraining], streams: Sequence[Stream]) -> Iterator[list[Counted]]:
    """Yield for each training the rows of the other streams, such as evaluations, that belong to it."""
    unknown = [each for each in streams if not each.has_roles and _is_curve(each)][:_MOST_UNKNOWN_STREAMS]
    # If the first training has no roles, the streams with a role have proved to be no training.
    trusts_roles = found[0].source.has_roles
    others = [own_counters(each) for each in streams if (trusts_roles and each.has_roles) or each in unknown]
    begins = [0] * len(others)
    for training, following in zip(found, [*found[1:], None], strict=True):
        parts = []
        for number, other in enumerate(others):
            end = _end_of_share(other, training, following)
            if other.stream is not training.source and end > begins[number]:
                parts.append(other[begins[number] : end])
            begins[number] = end
        yield parts


def _end_of_share(other: Counted, training: LoggedTraining, following: LoggedTraining | None) -> int:
    """Return the first row of another stream that belongs to the following training."""
    order = other.stream.order
    if following is None:
        return len(order)
    end = int(order.searchsorted(following.main.stream.order[0]))
    progress = other.epoch_or_step
    if progress is None or end <= 1 or other.stream.layout.redraw:
        return end
    # An evaluation before the first step has a counter that has already begun again.
    is_between_trainings = order[end - 1] > training.main.stream.order[-1]
    if is_between_trainings and progress[end - 1] < progress[end - 2]:
        return end - 1
    return end


def _is_curve(stream: Stream) -> bool:
    """Return whether some field has fractions, and mostly values that differ."""
    columns = (stream.columns[name] for name in stream.roles)
    return any(2 * len(np.unique(values)) > len(values) and (values != np.floor(values)).any() for values in columns)


def _log(training: LoggedTraining, others: Sequence[Counted]) -> Log:
    main = training.main
    series: dict[str, Series] = {}
    names = _add(series, main.stream, training.steps, score_prefix="")
    if main.epoch is not None:
        series.setdefault("epoch", Series("epoch", training.steps, main.epoch))
    notes = [f"{_read_as(main.stream, names)} Steps come from {_source_of_steps(training)}."]

    for other in others:
        stream, steps = _on_steps(other, training)
        # Settings are printed once, or once by each rank.
        fewest_steps = 2 if stream.has_roles else _FEWEST_UNCOUNTED
        if len(np.unique(steps)) < fewest_steps:
            continue
        names = _add(series, stream, steps, score_prefix=_score_prefix(stream, main.stream))
        if names:
            notes.append(_read_as(other.stream, names))

    if main.stream.odd_rank is not None:
        notes.append(f"The lines of rank {main.stream.odd_rank} were judged, since it did far worse than the first.")
    stride = max(each.stream.stride for each in (main, *others))
    if stride > 1:
        notes.append(f"The log is long, so one line in {stride} was kept, along with those that stand out.")
    log = Log(list(series.values()), notes=notes)
    if any(each.stream.has_lost_outliers for each in (main, *others) if each is main or each.stream.has_roles):
        reason = "the log is too long to keep whole, and too many of its lines stand out to keep all of those"
        log = replace(log, evidence=[points_left_out(reason)])
    return log


def _source_of_steps(training: LoggedTraining) -> str:
    main = training.main
    if main.step is not None:
        return main.step_name
    if main.epoch is not None and np.array_equal(main.epoch, training.steps):
        return "the epoch"
    return "counting those lines"


def _score_prefix(stream: Stream, main: Stream) -> str:
    """Return `val/` for a stream that prints only scores, apart from the training loss."""
    has_only_scores = set(stream.roles.values()) - {None, "step_time"} == {"train_score"}
    if has_only_scores and "loss" in main.roles.values():
        return "val/"
    return ""


def _on_steps(other: Counted, training: LoggedTraining) -> tuple[Stream, Ints]:
    """Return one row for each place between the training's steps, and the step that each belongs to."""
    stream = other.stream
    following = training.main.stream.order.searchsorted(stream.order)
    before = np.append(0, training.steps)[following]
    after = np.append(training.steps, np.inf)[following]
    if other.step is not None:
        fits_between = ((before <= other.step) & (other.step <= after)).all()
        if fits_between and len(np.unique(following)) > len(stream) / 2:
            return stream, other.step.astype(np.int64)

    batch = other.step
    if batch is None and TOTAL in stream.columns:
        batch = stream.columns.get(f"{UNNAMED}0")
    redraw = stream.layout.redraw
    lasts = np.flatnonzero(np.append(np.diff(following) != 0, True))
    if batch is not None and redraw == "mean":  # A second pass is of other weights or other data.
        ends = np.union1d(lasts, np.flatnonzero(np.diff(batch) < 0))
        first_passes = np.unique(following[ends], return_index=True)[1]
        lasts = ends[first_passes]

    kept = stream[lasts]
    is_of_batches = not redraw or (redraw == "step" and stream.layout.label)
    if batch is not None and is_of_batches:
        means = stream.columns.reduced(len(lasts), lambda values: _means(values, lasts))
        kept = replace(kept, columns=means)
    return kept, before[lasts]


def _means(values: Floats, lasts: Ints) -> Floats:
    """Return the mean of each stretch of rows, given the last row of each."""
    firsts = np.append(0, lasts[:-1] + 1)
    present = values != ABSENT
    counts = np.add.reduceat(present, firsts, dtype=np.int64)
    sums = np.add.reduceat(np.where(present, values, 0), firsts)
    return np.where(counts, sums / counts, ABSENT)


def _add(series: dict[str, Series], stream: Stream, steps: Ints, score_prefix: str) -> list[str]:
    """Add a series for each field, and return their names."""
    added = []
    for field, role in stream.roles.items():
        values = stream.columns[field]
        keep = values != ABSENT
        if _is_held(stream, field):
            keep[1:] &= values[1:] != values[:-1]
        name = field
        words = words_of(field)
        is_plain_score = role == "train_score" and "train" not in words and kind_of(words) is not REWARD
        if is_plain_score:
            name = score_prefix + field
        if name in series:
            name = f"{name} (line {stream.lines[0]:.0f})"
        if keep.any() and name not in series:
            series[name] = Series(name, steps[keep], values[keep])
            added.append(name)
    return sorted(added, key=lambda name: recognise(name, {}).role is None)


def _is_held(stream: Stream, field: str) -> bool:
    """Return whether the result of the last evaluation or epoch is shown again until there is a new one."""
    is_bar = stream.layout.redraw == "step"
    if is_bar and (is_of_validation(field) or "epoch" in words_of(field)):
        return True
    role = stream.roles[field]
    may_be_held = role == "eval_loss" or (is_bar and role == "loss")
    if not may_be_held:
        return False
    values = stream.columns[field]
    changes = np.flatnonzero(values[1:] != values[:-1])
    lengths = np.diff(changes)
    return bool(len(lengths) and np.median(lengths) >= _SHORTEST_HOLD)


def _read_as(stream: Stream, names: Sequence[str]) -> str:
    first, last = stream.lines[[0, -1]]
    if first == last:
        where = f"line {first:.0f}"
    else:
        where = f"lines {first:.0f} to {last:.0f}"
    return f"Read {listed(names, _MOST_NAMES)} from {where}."
