"""The names and numbers in one line of console output."""

from __future__ import annotations

import re
from bisect import bisect_left
from typing import Literal, NamedTuple

from mlflow_doctor.collect.logs import names
from mlflow_doctor.core.roles import recognise, words_of

EPOCH, RANK, STEP, UNNAMED, TOTAL = "#epoch", "#rank", "#step ", "#unnamed ", "#total"
"""The names of counters begin with these. No field of the user's can, since `#` ends a name."""
LONGEST_LINE = 16_384
_MOST_FIELDS = 200
_MOST_WORDS, _LONGEST_NAME = 6, 80

_NUMBER = re.compile(
    r"(?:(?<![\w.])[-+])?(?:(?:(?<![\w.@])|(?<=poch)|(?<=step)|(?<=iter))"
    r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+|(?<![/.])(?=\.\d))(?:\.\d+)?(?:e[-+]?\d+)?(?!\.?\d|_|\.[a-z])"
    r"|(?<![\w.])(?:nan|inf(?:inity)?)(?!\w|\.\w))",
    re.ASCII | re.IGNORECASE,
)
# Dates, times of day, durations, places in the code and the levels of loggers hold no metric.
_NOISE = re.compile(
    r"(?<![\d.])(?:\d{4}[-/]\d\d[-/]\d\d(?:T(?=\d))?|\d\d/\d\d(?:/\d{2,4})?(?= \d\d:)"
    r"|\d{1,4}:\d\d(?::\d\d(?:[.,]\d+)?)?(?![\d./]))"
    r"|\b(?:INFO|DEBUG|WARNING)\b|\.py:\d+|\b[IW]\d{4}(?= \d\d:)",
    re.ASCII,
)
_DURATION_CELL = re.compile(r"(?<=\s\s)\d{1,3}:\d\d(?::\d\d)?(?=[ |]{0,20}$)", re.ASCII)
_RANK = re.compile(r"\[(?:rank|default|gpu|worker|process)[ :_-]{0,2}(\d+)(?:/\d+)?\]", re.ASCII | re.IGNORECASE)
_BAR = re.compile(r":? {0,3}\d{1,3}% ?(?:\|[^|]*\||[━─╸╺]+)", re.ASCII)
_KERAS_BAR = re.compile(r"\s*\d+/(?:\d+|Unknown) (?:[━─]|\[[=>.]|- )", re.ASCII)
_WRAPPER = re.compile(r"\b(?:tensor|Tensor|array|Array|np\.float\d+)\($|\[$")
_UNIT = re.compile(r" ?\([^()]{0,20}\)$")
_BEFORE_NAME = re.compile(r"[^\w@./' -]|  | -+ |(?<!\w)'|\. |(?<=[\u3040-\u9fff])(?=[A-Za-z])")
_SPLIT = re.compile(
    rf"(?<![\w./-])({'|'.join(names.TRAIN_SPLITS | names.EVAL_SPLITS)}|evaluating|validating)(?![\w./-])", re.I
)
_ABBREVIATED = re.compile(r"\b(val|valid|eval|avg)\. ", re.IGNORECASE)
_CELL_GAP = re.compile(r"\s*[|│┃\t]\s*|\s{2,}")
_FILLERS = frozenset({"is", "was", "of", "at", "the", "with", "and", "on", "for", "after"})
_NOT_A_VALUE = frozenset({"from", "to", "by", "in", "than", "eta"})
"""A number after one of these words is part of a sentence, or is the time that remains."""
_NOT_COUNTING = frozenset({"best", "max", "last", "per", "warmup", "total", "every", "start", "from", "until"})
_COUNTED = frozenset({"step", "iter", "iteration", "batch", "update", "episode"})


class Layout(NamedTuple):
    """What lines have in common that are read alike."""

    kind: Literal["fields", "row", "header"]
    names: tuple[str, ...]
    """Of the fields. Those of a row are the positions of its cells, and those of a header are its cells."""
    redraw: Literal["", "step", "mean"] = ""
    """A progress bar shows either the latest step's values or their mean so far."""
    label: str = ""
    """The split that a line of fields names, or the number of cells and the first word of a row."""


class Place(NamedTuple):
    """A number, by the first and last run of digits in its line that it covers."""

    first: int
    last: int
    lead: int
    """The characters before its first digit, such as a sign."""
    has_commas: bool


class Template(NamedTuple):
    layout: Layout
    places: tuple[Place | str, ...]
    """One for each name. NaN and infinity have no digits, so they are given as text."""


def parse(line: str) -> Template | None:
    """How to read this line, and any other that differs from it only in its digits."""
    if len(line) > LONGEST_LINE:
        return None
    runs = [found.start() for found in re.finditer(r"[0-9]+", line)]
    found: dict[str, Place | str] = {}
    if rank := _RANK.search(line):
        found[RANK] = _place(rank[1], rank.start(1), runs)
    text = _blanked(_NOISE, _blanked(_RANK, _DURATION_CELL.sub(lambda cell: "-".ljust(len(cell[0])), line)))
    bar = _BAR.search(text)
    if bar and (end := text.find("]", bar.end())) > 0 and re.search("[{:=].*[0-9]", text[end : end + 200]):
        text, bar = " " * (end + 1) + text[end + 1 :], None  # Something was printed after the bar, on its line.
    if table := _table(text[: bar.start()] if bar else text, runs, bool(bar)):
        return table
    redraw: Literal["", "step", "mean"] = "step" if bar else "mean" if _KERAS_BAR.match(text) else ""
    split, is_mean = _fields(_blanked(_BAR, text), runs, found)
    if not found.keys() - {RANK}:
        return None
    return Template(Layout("fields", tuple(found), "mean" if is_mean else redraw, split), tuple(found.values()))


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    """The text keeps its length, so that a position in it is also one in the line."""
    return pattern.sub(lambda found: "|".ljust(len(found[0])), text)


def _place(number: str, start: int, runs: list[int]) -> Place | str:
    first, end = bisect_left(runs, start), bisect_left(runs, start + len(number))
    return Place(first, end - 1, runs[first] - start, "," in number) if end > first else number


def _table(text: str, runs: list[int], has_bar: bool) -> Template | None:
    """A row of bare numbers, or a header that such rows may follow."""
    cells = list(re.finditer(r"[^\s|│┃]+", text))
    if not 2 <= len(cells) <= _MOST_FIELDS:
        return None
    numbers = {
        str(position): found for position, cell in enumerate(cells) if (found := _NUMBER.match(text, cell.start()))
    }
    if not numbers:
        spaced = [cell for cell in _CELL_GAP.split(text.strip()) if cell]
        words = [cell[0] for cell in cells]
        header = spaced if len(spaced) > 1 else words if any(map(names.is_axis, words)) else []
        is_header = any(map(names.is_known, header)) and not re.search(r"[:=,{]|\d\.\d", text)
        return Template(Layout("header", tuple(header)), ()) if is_header else None
    label = "" if "0" in numbers else cells[0][0]
    if len(numbers) < 2 or names.is_known(label) or re.search("[:=]", label) or label.startswith("["):
        return None
    if any(cell[0] not in ("-", "--") for position, cell in enumerate(cells[1:], 1) if str(position) not in numbers):
        return None
    layout = Layout("row", tuple(numbers), "mean" if has_bar else "", f"{len(cells)} {label}")
    return Template(layout, tuple(_place(found[0], found.start(), runs) for found in numbers.values()))


def _fields(text: str, runs: list[int], found: dict[str, Place | str]) -> tuple[str, bool]:
    """Adds the fields to `found`. Returns the line's split, and whether its values are means so far."""
    split = first_split = name = ""
    end = unnamed = 0
    is_mean = False
    for number in _NUMBER.finditer(text):
        gap, after = text[end : number.start()], text[number.end() : number.end() + 3]
        if end:  # A unit belongs to the number before it.
            gap = re.sub(r"^(?:[A-Za-zµ%]+(?:/\w+)?)", "", gap)
        gap = _ABBREVIATED.sub(r"\1 ", gap)
        if number[0][-1].isalpha() and _is_a_word(gap, after):
            continue
        end, previous = number.end(), name
        if said := _SPLIT.findall(gap):
            split = "" if said[-1].lower() in names.TRAIN_SPLITS else "test" if "test" in said[-1].lower() else "val"
            first_split = first_split if any(key[0] != "#" for key in found) else split
        place, is_whole = _place(number[0], number.start(), runs), number[0].replace(",", "").isdigit()
        is_boxed = not found and gap.lstrip().startswith("|") and text[end:].strip() == "|"  # as in `| loss | 0.3 |`
        name = _name((gap.rstrip("| ") if is_boxed else gap)[-4 * _LONGEST_NAME :])
        if previous and gap.strip() == "(" and previous[0] != "#" and (split or previous not in found):
            # As in `Loss 0.31 (0.42)` and `Accuracy: 950/1000 (95%)`, where the second covers the whole evaluation.
            found[previous], is_mean, name = place, is_mean or previous in found, ""
        elif is_whole and gap.strip() in ("/", "of"):
            name = previous
            if unnamed and not previous:
                found[TOTAL] = place
        elif is_whole and (not name or _SPLIT.fullmatch(name)):
            is_first = (
                not found.keys() - {RANK} and after[:1] in (" ", "\t", ",") and gap.strip(" \t|[") in ("", f"{name}:")
            )
            if is_first or after[:1] in ("/", "]", ":") or (after[:1] == "," and gap.rstrip().endswith("[")):
                found[f"{UNNAMED}{unnamed}"], unnamed = place, unnamed + 1
            name = ""
        elif name and len(found) < _MOST_FIELDS:
            name = counter_name(name, is_whole) or _in_split(name, split)
            if name[0] == "#" or not (is_whole and after[:1] == "/"):
                found.setdefault(name, place)
    return first_split, is_mean


def _is_a_word(gap: str, after: str) -> bool:
    """Whether `nan` or `inf` is part of a phrase, as in `number of nan iterations`."""
    is_followed = after[:1] == " " and after[1:2].isalpha()
    return is_followed and gap.rstrip()[-1:] not in (":", "=") and not names.is_known(_name(gap[-_LONGEST_NAME:]))


def _name(gap: str) -> str:
    """The words that end the text before a number."""
    text = _WRAPPER.sub("", _WRAPPER.sub("", gap.rstrip())).rstrip(" \t'\"#")
    text = _UNIT.sub("", text.removesuffix("->").rstrip(":=： \t'\""))  # noqa: RUF001
    words = _BEFORE_NAME.split(text.replace("'s ", "-"))[-1].strip(" -.'/").split()[-_MOST_WORDS:]
    if not words or words[-1].lower() in _NOT_A_VALUE:
        return ""
    name = " ".join(word for word in words if word.lower() not in _FILLERS)
    return name if len(name) <= _LONGEST_NAME and any(map(str.isalpha, name)) else ""


def counter_name(name: str, is_whole: bool) -> str | None:
    plain, words = names.plain(name), name.lower().split()
    last = words[-1] if _NOT_COUNTING.isdisjoint(words) else ""
    if plain != "epochs" and (plain in names.EPOCHS or (last == "epoch" and is_whole)):
        return EPOCH
    if is_whole and plain in ("rank", "local rank", "global rank"):
        return RANK
    return STEP + name if is_whole and (plain in names.STEPS or last in _COUNTED) else None


def _in_split(name: str, split: str) -> str:
    has_own = not (names.TRAIN_SPLITS | names.EVAL_SPLITS).isdisjoint(words_of(name))
    return name if has_own or not split or recognise(name, {}).role in ("lr", "grad_norm") else f"{split}/{name}"
