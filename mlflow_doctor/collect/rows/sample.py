"""A bounded sample of a table's rows. It stays in memory, and only counts that are made from it are stored."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np

_ROWS_FOR_STATISTICS = 2000
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_LEAST_CORRELATION_OF_DRIFT = 0.5


@dataclass(frozen=True, eq=False)
class Sample:
    """Some rows of a table, as numbers. A text is its hash, and a missing cell is NaN."""

    rows: int
    """Those of the whole table."""
    width: int
    positions: np.ndarray
    cells: np.ndarray
    names: list[str]
    """Of the columns in `cells`, as they are shown."""
    header: tuple[object, ...] = ()
    """The labels of all of a frame's columns."""
    texts: frozenset[int] = frozenset()
    """The columns whose numbers have no order."""
    times: dict[str, np.ndarray] = field(default_factory=dict)
    """The dates of the rows, by the name of their column or index."""
    labels: np.ndarray | None = None
    log_chances: np.ndarray | None = None
    """How likely each row is, for sparse rows and prose, where the frequencies of the cells do not tell."""

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def coverage(self) -> float:
        return len(self) / self.rows

    @cached_property
    def hashes(self) -> np.ndarray:
        salts = np.arange(1, 2 * self.cells.shape[1], 2, dtype=np.uint64)
        return mixed(hashed(self.cells) * salts).sum(axis=1, dtype=np.uint64)

    @cached_property
    def thinned(self) -> np.ndarray:
        """Fewer of the rows, which are enough to tell how each column is spread."""
        return self.cells[positions_among(len(self), _ROWS_FOR_STATISTICS)]

    @cached_property
    def sorted_columns(self) -> np.ndarray:
        """Each column of the thinned rows in order, with its missing cells last."""
        return np.sort(self.thinned.T, axis=1)

    @cached_property
    def distinct(self) -> np.ndarray:
        """The number of values of each column in the thinned rows."""
        return (np.diff(self.sorted_columns, axis=1) > 0).sum(axis=1) + 1

    @property
    def numeric(self) -> list[int]:
        return [column for column in range(self.cells.shape[1]) if column not in self.texts]

    def has_same_rows(self, other: Sample) -> bool:
        return self.rows == other.rows and np.array_equal(self.hashes, other.hashes)

    def part(self, chosen: slice) -> Sample:
        """Return some of the sampled rows, as a sample of that part of the table."""
        positions = self.positions[chosen]
        return replace(
            self,
            rows=round(len(positions) / self.coverage),
            positions=positions,
            cells=self.cells[chosen],
            times={name: times[chosen] for name, times in self.times.items()},
            labels=_part(self.labels, chosen),
            log_chances=_part(self.log_chances, chosen),
        )


def _part(values: np.ndarray | None, chosen: slice) -> np.ndarray | None:
    if values is None:
        return None
    return values[chosen]


@lru_cache(maxsize=16)
def positions_among(rows: int, most: int) -> np.ndarray:
    """Return at most so many positions, one from each equal stretch. Tables of one length get the same ones."""
    if rows <= most:
        return np.arange(rows)
    edges = np.arange(most + 1) * rows // most
    # A fixed stride would fall in step with a table that repeats itself.
    return np.random.default_rng(rows).integers(edges[:-1], edges[1:])


def hashed(cells: np.ndarray) -> np.ndarray:
    """Return a hash of each number. Both zeros have one hash, and so has each kind of NaN."""
    plain = np.where(np.isnan(cells), np.nan, cells + 0.0)
    return mixed(plain.view(np.uint64) + _MIXER)


def mixed(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> _HALF)) * _MIXER
    return bits ^ (bits >> _HALF)


def find(keys: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return where each key is in an array that is not empty, or -1."""
    order = np.argsort(among)
    found = order[np.minimum(np.searchsorted(among[order], keys), len(among) - 1)]
    return np.where(among[found] == keys, found, -1)


def drifts(values: np.ndarray) -> bool:
    """Return whether each value is close to the one before it, as in a trend, a season or a random walk."""
    return correlation(values[:-1], values[1:]) > _LEAST_CORRELATION_OF_DRIFT


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the correlation where both are finite, or 0 if there is none to measure."""
    known = np.isfinite(first) & np.isfinite(second)
    if not known.any():
        return 0.0
    first = first[known] - first[known].mean()
    second = second[known] - second[known].mean()
    scale = np.sqrt((first**2).sum() * (second**2).sum())
    if not 0 < scale < np.inf:
        return 0.0
    return float((first * second).sum() / scale)


def rounded(value: float) -> float:
    """Return four significant digits, which is enough for any summary."""
    return float(f"{value:.4g}")
