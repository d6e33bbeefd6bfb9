"""How many rows a DataLoader has to give, as far as that can be told without calling the user's `__len__`."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.records.batches import LoaderPass


def rows_in_sampler(source: LoaderPass) -> int | None:
    """Return the rows that the sampler of a pass lists, or None if it lists none or has handed them all out."""
    iterator = source.iterator()
    if iterator is None:
        return None
    return compat.rows_in_pass(iterator)


def rows_in_dataset(source: LoaderPass) -> int | None:
    """Return the length of the dataset of a pass, if it is of one of torch's or Python's own classes."""
    iterator = source.iterator()
    if iterator is None:
        return None
    rows: Any = compat.dataset_of(iterator)
    if type(rows) is TensorDataset:
        rows = rows.tensors[0]
    elif type(rows) is Subset:
        rows = rows.indices
    if type(rows) is list or type(rows) is range or type(rows) is Tensor:
        return len(rows)
    return None
