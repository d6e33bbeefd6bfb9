"""The names and numbers in one line of console output."""

from __future__ import annotations

import re
from bisect import bisect_left
from typing import Literal, NamedTuple

from mlflow_doctor.collect.logs import names
from mlflow_doctor.core.roles import recognise, words_of
from mlflow_doctor.core.secrets.finding import secret_spans

# The names of counters begin with these. No field of the user's can, since `#` ends a name.
EPOCH = "#epoch"
RANK = "#rank"
STEP = "#step "
UNNAMED = "#unnamed "
TOTAL = "#total"

LONGEST_LINE = 16_384
_MOST_FIELDS = 200
_MOST_WORDS = 6
_LONGEST_NAME = 80
_LOOKED_AT_AFTER_BAR = 200
_LOOKED_AT_AFTER_NUMBER = 3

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
_PARTS_OF_PREFIX = (
    rf"\[{_MOMENT}(?: \d{{4}})?\]|{_MOMENT}(?: [\w.-]+ [\w.-]+\[\d+\]:)?",  # A system log adds who printed it.
    r"\d+\.\ds\s+\d+(?=\s)",  # The seconds since the start, and the number of the line.
    r"\([^()]{0,60}pid=\d+[^()]{0,40}\)",  # The process that printed it.
    r"(?!(?i:epoch|step|iter))[\w.-]{1,60}[-_]\d+ +\|",  # The container that printed it.
    r"\[?(?:INFO|DEBUG|WARNING)\b(?:\]|:[\w.]+:)?|[\w.]+:[\w<>]+:\d+ -",  # The logger's level and place.
)
_PREFIX = re.compile("(?:(?:" + "|".join(_PARTS_OF_PREFIX) + r")(?: *[|-](?= ))?[ \t]?)*", re.ASCII)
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
_TITLE = re.compile(
    r"\W*(?:(?:start|starting|running) )?(train(?:ing)?|val|valid|eval|(?:evalu|valid)at(?:e|ing|ion)|test(?:ing)?)"
    r"(?: (?:phase|results|set))?\W*",
    re.IGNORECASE,
)
"""A line that only names the split of the lines under it."""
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

Redraw = Literal["", "step", "mean"]


class Layout(NamedTuple):
    """What lines have in common that are read alike."""

    kind: Literal["fields", "row", "header", "title"]
    names: tuple[str, ...]
    """The names of the fields. Those of a row are the positions of its cells, and those of a header are its cells."""
    redraw: Redraw = ""
    """A progress bar shows either the latest step's values or their mean so far."""
    label: str = ""
    """The split that a line of fields or a title names, or the number of cells and the first word of a row."""


class Place(NamedTuple):
    """A number, by the first and last run of digits in its line that it covers."""

    first: int
    last: int
    lead: int
    """The characters before its first digit, such as a sign."""
    has_commas: bool


class Template(NamedTuple):
    """How to read a line: which fields it has, and where their numbers are."""

    layout: Layout
    places: tuple[Place | str, ...]
    """One for each name. NaN and infinity have no digits, so they are given as text."""


def is_counter(name: str) -> bool:
    """Return whether a field is a counter, such as the step, and not a metric."""
    return name.startswith("#")


def parse(line: str) -> Template | None:
    """Return how to read this line, and any other that differs from it only in its digits."""
    if len(line) > LONGEST_LINE:
        return None
    runs = [digits.start() for digits in re.finditer(r"[0-9]+", line)]
    text = _without_noise(line)
    title = _TITLE.fullmatch(text)
    if title:
        split = "train" if title[1].lower().startswith("train") else "val"
        return Template(Layout("title", (), label=split), ())
    bar = _BAR.search(text)
    if bar:
        printed = _printed_after_bar(text, bar)
        if printed is not None:
            text = printed
            bar = None

    before_bar = text
    if bar:
        before_bar = text[: bar.start()]
    table = _table(_blanked(_TASK, before_bar), runs, has_bar=bool(bar))
    if table:
        return table

    fields = _Fields(_blanked(_BAR, text), runs)
    rank = _RANK.search(line)
    if rank:
        fields.places[RANK] = _place(rank[1], rank.start(1), runs)
    fields.read()
    if fields.is_empty():
        return None
    layout = Layout(
        kind="fields",
        names=tuple(fields.places),
        redraw=_redraw(text, has_bar=bool(bar), has_means=fields.has_means),
        label=fields.first_split,
    )
    return Template(layout, tuple(fields.places.values()))


def without_prefix(line: str) -> str:
    """Return a line without what launchers, loggers and collectors of logs put before it."""
    line = _PREFIX.sub("", line, count=1)
    rank = _RANK.match(line)
    if rank is None:
        return line
    after_rank = line[rank.end() :].removeprefix(" ")
    return _PREFIX.sub("", after_rank, count=1)


def _without_noise(line: str) -> str:
    """Return a line of the same length, with its secrets, prefix, rank, dates and times blanked."""
    text = _with_secrets_blanked(line)
    text = _DURATION_CELL.sub(lambda cell: "-".ljust(len(cell[0])), text)
    text = without_prefix(text).rjust(len(line))
    text = _blanked(_RANK, text)
    return _blanked(_NOISE, text)


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    """Blank each match. The text keeps its length, so that a position in it is also one in the line."""
    return pattern.sub(lambda found: "|".ljust(len(found[0])), text)


def _with_secrets_blanked(line: str) -> str:
    """Blank each secret, which would become part of the next field's name, without the name that gave it away."""
    for start, end in secret_spans(line):
        if not _MEASURED.fullmatch(line, start, end):
            line = line[:start] + "|".ljust(end - start) + line[end:]
    return line


def _printed_after_bar(text: str, bar: re.Match[str]) -> str | None:
    """Return the text with its progress bar blanked, if fields were printed after the bar on its line."""
    end = text.find("]", bar.end())
    if end > 0 and re.search("[{:=].*[0-9]", text[end : end + _LOOKED_AT_AFTER_BAR]):
        return " " * (end + 1) + text[end + 1 :]
    return None


def _redraw(text: str, has_bar: bool, has_means: bool) -> Redraw:
    if has_means:
        return "mean"
    if has_bar:
        return "step"
    if _MEAN_BAR.match(text):
        return "mean"
    return ""


def _place(number: str, start: int, runs: list[int]) -> Place | str:
    """Return the place of a number among the runs of digits that start at `runs`, or its text if it has no digits."""
    first = bisect_left(runs, start)
    end = bisect_left(runs, start + len(number))
    if end <= first:
        return number
    return Place(first=first, last=end - 1, lead=runs[first] - start, has_commas="," in number)


def _table(text: str, runs: list[int], has_bar: bool) -> Template | None:
    """Read a line as a row of bare numbers, or as a header that such rows may follow."""
    cells = list(re.finditer(r"[^\s|│┃]+", text))
    if not 2 <= len(cells) <= _MOST_FIELDS:
        return None
    words = [cell[0] for cell in cells]
    numbers: dict[str, re.Match[str]] = {}
    for position, cell in enumerate(cells):
        number = _NUMBER.match(text, cell.start())
        if number:
            numbers[str(position)] = number
    if not numbers:
        return _header(text, words)

    label = "" if "0" in numbers else words[0]
    if len(numbers) < 2 or _begins_a_field(label):
        return None
    other_words = (word for position, word in enumerate(words[1:], 1) if str(position) not in numbers)
    if any(word not in ("-", "--") for word in other_words):
        return None
    layout = Layout(kind="row", names=tuple(numbers), redraw="mean" if has_bar else "", label=f"{len(cells)} {label}")
    places = tuple(_place(found[0], found.start(), runs) for found in numbers.values())
    return Template(layout, places)


def _begins_a_field(word: str) -> bool:
    return names.is_known(word) or ":" in word or "=" in word or word.startswith("[")


def _header(text: str, words: list[str]) -> Template | None:
    cells = [cell for cell in _CELL_GAP.split(text.strip()) if cell]
    if len(cells) <= 1:
        if not any(map(names.is_axis, words)):
            return None
        cells = words
    if not any(map(names.is_known, cells)) or re.search(r"[:=,{]|\d\.\d", text):
        return None
    return Template(Layout("header", tuple(cells)), ())


class _Number(NamedTuple):
    """A number in a line, with the text around it."""

    place: Place | str
    is_whole: bool
    gap: str
    """The text since the number before, without that number's unit."""
    after: str
    """The next few characters."""
    follows_percentage: bool


class _Fields:
    """Reads the named numbers of one line, from left to right."""

    def __init__(self, text: str, runs: list[int]) -> None:
        self.places: dict[str, Place | str] = {}
        self.first_split = ""
        """The split of the line's first metric."""
        self.has_means = False
        """Whether the values are means so far."""
        self._text = text
        self._runs = runs
        self._end = 0
        """Where the last number ended."""
        self._previous = ""
        """The name of the last number."""
        self._subject = ""
        """The metric that the last name spoke of, such as `Loss` in `Loss at step`."""
        self._split = ""
        self._unnamed_counters = 0

    def is_empty(self) -> bool:
        """Return whether nothing but a rank was found."""
        return not self.places.keys() - {RANK}

    def read(self) -> None:
        """Fill `places` with the fields of the line."""
        for found in _NUMBER.finditer(self._text):
            number = self._in_context(found)
            if found[0][-1].isalpha() and _is_a_word(number.gap, number.after):
                continue
            self._end = found.end()
            self._follow_split(number.gap)
            name = self._name_of(number)
            head = name.rpartition(" ")[0]
            self._subject = head if names.is_known(head) else ""
            self._previous = self._add(name, number)

    def _in_context(self, found: re.Match[str]) -> _Number:
        gap = self._text[self._end : found.start()]
        follows_percentage = gap.startswith("%")
        if self._end:  # A unit belongs to the number before it.
            gap = re.sub(r"^(?:[A-Za-zµ%]+(?:/\w+)?)", "", gap)
        return _Number(
            place=_place(found[0], found.start(), self._runs),
            is_whole=found[0].replace(",", "").isdigit(),
            gap=_ABBREVIATED.sub(r"\1 ", gap),
            after=self._text[found.end() : found.end() + _LOOKED_AT_AFTER_NUMBER],
            follows_percentage=follows_percentage,
        )

    def _follow_split(self, gap: str) -> None:
        """Note the last split that this text names, which holds for the numbers after it."""
        said = _SPLIT.findall(gap)
        if not said:
            return
        word = said[-1].lower()
        if word in names.TRAIN_SPLITS:
            self._split = ""
        elif "test" in word:
            self._split = "test"
        else:
            self._split = "val"
        if all(map(is_counter, self.places)):
            self.first_split = self._split

    def _name_of(self, number: _Number) -> str:
        before = number.gap
        is_boxed = not self.places and before.lstrip().startswith("|") and self._text[self._end :].strip() == "|"
        if is_boxed:  # As in `| loss | 0.3 |`.
            before = before.rstrip("| ")
        name = _name(before[-4 * _LONGEST_NAME :])
        if not name and is_counter(self._previous) and number.gap.strip() in (":", "=", "is"):
            return self._subject  # As in `Loss at step 100: 0.31`.
        if name.lower() in SPLITS and not number.is_whole:
            metric = _metric_of_split(number.gap, self._previous)
            if metric:
                return f"{name} {metric}"
        return name

    def _add(self, name: str, number: _Number) -> str:
        """Add a number if it is a field, and return the name that the next number may refer to."""
        previous = self._previous
        separator = number.gap.strip()
        if separator == "(":
            if number.follows_percentage and number.after.startswith("/"):
                return previous  # As in `Acc: 95% (950/1000)`, which counts no steps.
            follows_metric = bool(previous) and not is_counter(previous)
            if follows_metric and (self._split or previous not in self.places):
                self._replace_previous(number)
                return ""
        if number.is_whole and separator in ("/", "of"):
            if self._unnamed_counters and not previous:
                self.places[TOTAL] = number.place
            return previous
        if separator == "/" and previous in self.places:
            pair = _PAIR.fullmatch(previous)
            if pair:  # As in `train/val loss: 0.31/0.42`.
                self.places[pair.expand(r"\1\2\4")] = self.places.pop(previous)
                self.places[pair.expand(r"\1\3\4")] = number.place
                return ""
        if number.is_whole and (not name or _SPLIT.fullmatch(name)):
            self._add_unnamed(name, number)
            return ""
        if name and len(self.places) < _MOST_FIELDS:
            return self._add_named(name, number)
        return name

    def _replace_previous(self, number: _Number) -> None:
        """Take the second number of `Loss 0.31 (0.42)` or `Accuracy: 950/1000 (95%)`.

        That one covers the whole evaluation.
        """
        if self._previous in self.places:
            self.has_means = True
        self.places[self._previous] = number.place

    def _add_unnamed(self, split: str, number: _Number) -> None:
        """Add a whole number with no name as a counter, if it stands where counters do."""
        opens_line = self.is_empty() and number.gap.strip(" \t|[#") in ("", f"{split}:")
        is_first = opens_line and number.after.startswith((" ", "\t", ","))
        is_listed = number.after.startswith(",") and number.gap.rstrip().endswith("[")
        if is_first or is_listed or _AFTER_COUNTER.match(self._text, self._end):
            self.places[f"{UNNAMED}{self._unnamed_counters}"] = number.place
            self._unnamed_counters += 1

    def _add_named(self, name: str, number: _Number) -> str:
        """Add a counter or a metric, and return its full name."""
        may_count = number.is_whole and not number.after.startswith("ms")
        name = counter_name(name, may_count) or _in_split(name, self._split)
        is_numerator = number.is_whole and number.after.startswith("/")
        is_packet_loss = number.after.startswith("%") and "loss" in words_of(name)
        if is_counter(name) or not (is_numerator or is_packet_loss):
            self.places.setdefault(name, number.place)
        return name


def _metric_of_split(gap: str, previous: str) -> str:
    """Return the metric of a number that only a split names, as both are in `loss: train 0.31, val 0.42`."""
    before_split = gap.rstrip(":= ").rpartition(" ")[0]
    title = _name(before_split[-_LONGEST_NAME:])
    if recognise(title, {}).role:
        return title
    words = words_of(previous)
    rest = [word for word in words if word not in SPLITS]
    if len(rest) < len(words) and recognise(previous, {}).role:
        return " ".join(rest)
    return ""


def _is_a_word(gap: str, after: str) -> bool:
    """Return whether `nan` or `inf` is part of a phrase, as in `number of nan iterations`."""
    is_followed_by_word = after.startswith(" ") and after[1:2].isalpha()
    if not is_followed_by_word or gap.rstrip().endswith((":", "=")):
        return False
    return not names.is_known(_name(gap[-_LONGEST_NAME:]))


def _name(gap: str) -> str:
    """Return the words that end the text before a number."""
    text = _without_ending(gap)
    text = _ASIDE.sub("", text)
    text = _OWNER_OF_SPLIT.sub(":", text).replace("'s ", "-")
    last_phrase = _BEFORE_NAME.split(text)[-1].strip(" -.'/")
    words = last_phrase.split()[-_MOST_WORDS:]
    if not words or words[-1].lower() in _NOT_A_VALUE:
        return ""
    name = " ".join(word for word in words if word.lower() not in _FILLERS)
    if len(name) > _LONGEST_NAME or not any(map(str.isalpha, name)):
        return ""
    return name


def _without_ending(gap: str) -> str:
    """Drop what stands between a name and its number: a unit, a colon or an arrow, and a wrapper such as `tensor([`."""
    text = _WRAPPER.sub("", gap.rstrip())
    text = _WRAPPER.sub("", text).rstrip(" \t'\"#")
    text = re.sub("[-=]{1,3}>$", "", text)
    text = text.rstrip(":=： \t'\"")  # noqa: RUF001
    return _UNIT.sub("", text)


def counter_name(name: str, is_whole: bool) -> str | None:
    """Return the name of the counter that a field is, or None if it is no counter."""
    plain = names.plain(name)
    words = name.lower().split()
    last_word = words[-1] if _NOT_COUNTING.isdisjoint(words) else ""
    is_epoch = plain in names.EPOCHS or (last_word == "epoch" and is_whole)
    if is_epoch and plain != "epochs":
        return EPOCH
    if not is_whole:
        return None
    if plain in ("rank", "local rank", "global rank"):
        return RANK
    if plain in names.STEPS or last_word in _COUNTED:
        return STEP + name
    return None


def _in_split(name: str, split: str) -> str:
    """Return a metric's name with the split before it, unless it names one itself or belongs to none."""
    has_own_split = not SPLITS.isdisjoint(words_of(name))
    if has_own_split or not split or recognise(name, {}).role in ("lr", "grad_norm"):
        return name
    return f"{split}/{name}"
