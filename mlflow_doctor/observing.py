"""All that an observer of a PyTorch loop may use, beside `events`. The built-in observers use nothing else.

This module imports torch, so a plugin imports it only from inside its `doctor_loop_observers`.
"""

from mlflow_doctor.collect.loop.facts import MOST_NAMES
from mlflow_doctor.collect.loop.values import (
    WeakTensor,
    attributes,
    has_base,
    is_a,
    items,
    leaves,
    newest,
    rounded,
    spread,
)
from mlflow_doctor.collect.rows.copies import count_copies
from mlflow_doctor.collect.rows.predictors import find_predictors
from mlflow_doctor.collect.rows.sample import Sample as RowSample
from mlflow_doctor.collect.rows.slices import Slice, SlicedPass
from mlflow_doctor.collect.torch import operations, tokens
from mlflow_doctor.collect.torch.compat import (
    base_of,
    creation_order,
    descendants,
    is_in_function_forward,
    is_in_training,
    own_parameters,
)
from mlflow_doctor.collect.torch.graph import NO_NODE, Entry, Graph, Node, times_in_storage
from mlflow_doctor.collect.torch.lengths import rows_in_dataset, rows_in_sampler
from mlflow_doctor.collect.torch.losses import LOSSES
from mlflow_doctor.collect.torch.observer import LoopObserver, listen
from mlflow_doctor.collect.torch.recording.instances import instances_of
from mlflow_doctor.collect.torch.records.batches import FIRST_ROWS, Batch, LoaderPass
from mlflow_doctor.collect.torch.records.gradients import gradient_norms
from mlflow_doctor.collect.torch.records.training import (
    Layer,
    ModelRecord,
    OptimizerRecord,
    ParameterRecord,
    weights_checksum,
)
from mlflow_doctor.collect.torch.tensors import (
    BATCH_ELEMENTS,
    GradientMark,
    as_array,
    checksum,
    dtype_name,
    norms,
    random_state,
    readable,
    sample,
)

__all__ = [
    "BATCH_ELEMENTS",
    "FIRST_ROWS",
    "LOSSES",
    "MOST_NAMES",
    "NO_NODE",
    "Batch",
    "Entry",
    "GradientMark",
    "Graph",
    "Layer",
    "LoaderPass",
    "LoopObserver",
    "ModelRecord",
    "Node",
    "OptimizerRecord",
    "ParameterRecord",
    "RowSample",
    "Slice",
    "SlicedPass",
    "WeakTensor",
    "as_array",
    "attributes",
    "base_of",
    "checksum",
    "count_copies",
    "creation_order",
    "descendants",
    "dtype_name",
    "find_predictors",
    "gradient_norms",
    "has_base",
    "instances_of",
    "is_a",
    "is_in_function_forward",
    "is_in_training",
    "items",
    "leaves",
    "listen",
    "newest",
    "norms",
    "operations",
    "own_parameters",
    "random_state",
    "readable",
    "rounded",
    "rows_in_dataset",
    "rows_in_sampler",
    "sample",
    "spread",
    "times_in_storage",
    "tokens",
    "weights_checksum",
]
