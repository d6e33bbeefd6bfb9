"""The names and numbers in one line of console output."""

from __future__ import annotations

import re
from bisect import bisect_left
from typing import Literal, NamedTuple

from mlflow_doctor.collect.logs import names
from mlflow_doctor.core.roles import recognise, words_of
from mlflow_doctor.core.secrets.finding import secret_spans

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
    r"|\b(?:INFO|DEBUG|WARNING)\b|\.py:(?:\d+|:\S+)|\b[IW]\d{4}(?= \d\d:)",
    re.ASCII,
)
_DATE = r"\d{4}[-/]\d\d[-/]\d\d[T ]|\d\d/\d\d(?:/\d{2,4})? |(?:[A-Z][a-z]{2} ){1,2} ?\d\d? "
_MOMENT = rf"(?:{_DATE})?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?(?: [AP]M)?(?: [A-Z]{{3,4}}(?= 20\d\d ))?"
_PREFIX = re.compile(
    "(?:(?:"
    + "|".join((
        rf"\[{_MOMENT}(?: \d{{4}})?\]|{_MOMENT}(?: [\w.-]+ [\w.-]+\[\d+\]:)?",  # A system log adds who printed it.
        r"\d+\.\ds\s+\d+(?=\s)",  # The seconds since the start, and the number of the line.
        r"\([^()]{0,60}pid=\d+[^()]{0,40}\)",  # The process that printed it.
        r"(?!(?i:epoch|step|iter))[\w.-]{1,60}[-_]\d+ +\|",  # The container that printed it.
        r"\[?(?:INFO|DEBUG|WARNING)\b(?:\]|:[\w.]+:)?|[\w.]+:[\w<>]+:\d+ -",  # The logger's level and place.
    ))
    + r")(?: *[|-](?= ))?[ \t]?)*",
    re.ASCII,
)  # fmt: skip
"""What launchers, loggers and collectors of logs put before a line."""
_DURATION_CELL = re.compile(r"(?<=\s\s)\d{1,3}:\d\d(?::\d\d)?(?=[ |]{0,20}$)", re.ASCII)
_RANK = re.compile(
    r"\[(?:(?:rank|default|gpu|worker|process)[ :_-]{0,2}|\d+,(?=\d+\]<std))(\d+)(?:/\d+)?\](?:<std\w+>)?:?",
    re.ASCII | re.IGNORECASE,
)
_TASK = re.compile(r"^ *\d+: ", re.ASCII)
"""Before a row of a table this is a rank. Before named fields it may also be the step."""
_BAR = re.compile(r":? {0,3}\d{1,3}% ?(?:\|[^|]*\||[━─╸╺]+)", re.ASCII)
_MEAN_BAR = re.compile(r"\s*(?:\d+: +)?\d+/(?:Unknown |\d+ (?:[━─]|\[[=>.]|- ))", re.ASCII)
_MEASURED = re.compile(r"(?:tensor\()?[-+]?\d{1,5}(?:\.\d+)?%?(?:[,;|/].*)?", re.ASCII)
"""After a name such as `secret_acc`, this is a metric and no secret."""
_WRAPPER = re.compile(r"\b(?:tensor|(?:tf\.)?Tensor|array|Array|np\.float\d+)\($|\[$")
_UNIT = re.compile(r" ?\([^()]{0,20}\)$")
_BEFORE_NAME = re.compile(r"[^\w@./' -]|  | -+ |(?<!\w)'|\. |(?<=[\u3040-\u9fff])(?=[A-Za-z])")
SPLITS = names.TRAIN_SPLITS | names.EVAL_SPLITS
_SPLIT = re.compile(rf"(?<![\w./-])({'|'.join(SPLITS)}|(?:evalu|valid)at(?:e|ing))(?![\w./-])", re.IGNORECASE)
_ASIDE = re.compile(r" \([A-Za-z ]{1,30}\)(?= (?:at|after) )")
_AFTER_COUNTER = re.compile(r"[\]:|]|it \[|/(?![\d.]+[kMG]\b)")
"""A bar that counts in thousands shows whole numbers only at first."""
_PAIR = re.compile(r"(.* |)(\w+)/(\w+)( .*|)")
_OWNER_OF_SPLIT = re.compile(rf"'s (?=(?:{'|'.join(SPLITS)}) )")
_ABBREVIATED = re.compile(r"\b(val|valid|eval|avg)\. ", re.IGNORECASE)
_CELL_GAP = re.compile(r"\s*[|│┃\t]\s*|\s{2,}")
_FILLERS = frozenset({"is", "was", "of", "at", "the", "with", "and", "on", "for", "after"})
_NOT_A_VALUE = frozenset({"from", "to", "by", "in", "than", "eta", "unknown"})
"""A number after one of these words is part of a sentence, or is a bar's time."""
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
    text = _DURATION_CELL.sub(lambda cell: "-".ljust(len(cell[0])), _with_secrets_blanked(line))
    text = _blanked(_NOISE, _blanked(_RANK, without_prefix(text).rjust(len(line))))
    bar = _BAR.search(text)
    if bar and (end := text.find("]", bar.end())) > 0 and re.search("[{:=].*[0-9]", text[end : end + 200]):
        text, bar = " " * (end + 1) + text[end + 1 :], None  # Something was printed after the bar, on its line.
    if table := _table(_blanked(_TASK, text[: bar.start()] if bar else text), runs, bool(bar)):
        return table
    redraw: Literal["", "step", "mean"] = "step" if bar else "mean" if _MEAN_BAR.match(text) else ""
    split, is_mean = _fields(_blanked(_BAR, text), runs, found)
    if not found.keys() - {RANK}:
        return None
    return Template(Layout("fields", tuple(found), "mean" if is_mean else redraw, split), tuple(found.values()))


def without_prefix(line: str) -> str:
    line = _PREFIX.sub("", line, count=1)
    rank = _RANK.match(line)
    return _PREFIX.sub("", line[rank.end() :].removeprefix(" "), count=1) if rank else line


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    """The text keeps its length, so that a position in it is also one in the line."""
    return pattern.sub(lambda found: "|".ljust(len(found[0])), text)


def _with_secrets_blanked(line: str) -> str:
    """Blank each secret, which would become part of the next field's name, without the name that gave it away."""
    for start, end in secret_spans(line):
        if not _MEASURED.fullmatch(line, start, end):
            line = line[:start] + "|".ljust(end - start) + line[end:]
    return line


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
    split = first_split = name = subject = ""
    end = unnamed = 0
    is_mean = False
    for number in _NUMBER.finditer(text):
        gap, after = text[end : number.start()], text[number.end() : number.end() + 3]
        is_share = gap[:1] == "%"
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
        if not name and previous[:1] == "#" and gap.strip() in (":", "=", "is"):
            name = subject  # As in `Loss at step 100: 0.31`.
        elif name.lower() in SPLITS and not is_whole and (metric := _metric_of_split(gap, previous)):
            name = f"{name} {metric}"
        subject = head if names.is_known(head := name.rpartition(" ")[0]) else ""
        if is_share and gap.strip() == "(" and after[:1] == "/":
            name = previous  # As in `Acc: 95% (950/1000)`, which counts no steps.
        elif previous and gap.strip() == "(" and previous[0] != "#" and (split or previous not in found):
            # As in `Loss 0.31 (0.42)` and `Accuracy: 950/1000 (95%)`, where the second covers the whole evaluation.
            found[previous], is_mean, name = place, is_mean or previous in found, ""
        elif is_whole and gap.strip() in ("/", "of"):
            name = previous
            if unnamed and not previous:
                found[TOTAL] = place
        elif gap.strip() == "/" and previous in found and (pair := _PAIR.fullmatch(previous)):
            # As in `train/val loss: 0.31/0.42`.
            found[pair.expand(r"\1\2\4")], found[pair.expand(r"\1\3\4")], name = found.pop(previous), place, ""
        elif is_whole and (not name or _SPLIT.fullmatch(name)):
            is_first = (
                not found.keys() - {RANK} and after[:1] in (" ", "\t", ",") and gap.strip(" \t|[#") in ("", f"{name}:")
            )
            is_listed = after[:1] == "," and gap.rstrip().endswith("[")
            if is_first or is_listed or _AFTER_COUNTER.match(text, end):
                found[f"{UNNAMED}{unnamed}"], unnamed = place, unnamed + 1
            name = ""
        elif name and len(found) < _MOST_FIELDS:
            name = counter_name(name, is_whole and not after.startswith("ms")) or _in_split(name, split)
            is_packet_loss = after[:1] == "%" and "loss" in words_of(name)
            if name[0] == "#" or not ((is_whole and after[:1] == "/") or is_packet_loss):
                found.setdefault(name, place)
    return first_split, is_mean


def _metric_of_split(gap: str, previous: str) -> str:
    """What a number is that only a split names, as both are in `loss: train 0.31, val 0.42`."""
    title = _name(gap.rstrip(":= ").rpartition(" ")[0][-_LONGEST_NAME:])
    if recognise(title, {}).role:
        return title
    words = words_of(previous)
    rest = [word for word in words if word not in SPLITS]
    return " ".join(rest) if len(rest) < len(words) and recognise(previous, {}).role else ""


def _is_a_word(gap: str, after: str) -> bool:
    """Whether `nan` or `inf` is part of a phrase, as in `number of nan iterations`."""
    is_followed = after[:1] == " " and after[1:2].isalpha()
    return is_followed and gap.rstrip()[-1:] not in (":", "=") and not names.is_known(_name(gap[-_LONGEST_NAME:]))


def _name(gap: str) -> str:
    """The words that end the text before a number."""
    text = _WRAPPER.sub("", _WRAPPER.sub("", gap.rstrip())).rstrip(" \t'\"#")
    text = _UNIT.sub("", re.sub("[-=]{1,3}>$", "", text).rstrip(":=： \t'\""))  # noqa: RUF001
    text = _OWNER_OF_SPLIT.sub(":", _ASIDE.sub("", text)).replace("'s ", "-")
    words = _BEFORE_NAME.split(text)[-1].strip(" -.'/").split()[-_MOST_WORDS:]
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
    has_own = not SPLITS.isdisjoint(words_of(name))
    return name if has_own or not split or recognise(name, {}).role in ("lr", "grad_norm") else f"{split}/{name}"
