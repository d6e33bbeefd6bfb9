"""The distance between two fingerprints estimates that between their tensors."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlflow_doctor.dry_run.trace.fingerprint import distance
from mlflow_doctor.dry_run.trace.records import Closing
from mlflow_doctor.dry_run.trace.stream import TraceWriter, read_records
from mlflow_doctor.dry_run.trace.tensors import fingerprint, pooled_fingerprint

SHAPES = st.sampled_from([(64,), (7, 33), (4, 5, 600), (3, 70_000)])


def drawn(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(SHAPES, st.integers(0, 1000), st.sampled_from([1e-4, 1e-2]))
def test_the_estimate_is_within_a_small_factor(shape, seed, share):
    tensor = drawn(shape, seed)
    estimate = distance(fingerprint(tensor), fingerprint(tensor + share * drawn(shape, seed + 1)))
    assert share / 6 < estimate < share * 6


@given(SHAPES, st.integers(0, 1000))
def test_the_order_of_the_values_counts_and_their_layout_in_memory_does_not(shape, seed):
    tensor = drawn(shape, seed)
    assert distance(fingerprint(tensor), fingerprint(tensor.flip(0))) > 0.1
    assert fingerprint(tensor) == fingerprint(tensor.transpose(0, -1).contiguous().transpose(0, -1))


def test_pooled_fingerprints_add_up_over_the_parts_of_a_batch():
    batch = drawn((12, 5, 3), 0)
    parts = pooled_fingerprint(batch[7:]) + pooled_fingerprint(batch[:7])
    assert distance(pooled_fingerprint(batch), parts) < 1e-6


def test_a_mask_does_not_drown_the_other_values_and_nan_is_seen():
    masked = [torch.tensor([value, 2.0, float("-inf")]) for value in (1.0, 1.5, float("nan"))]
    assert 0.05 < distance(fingerprint(masked[0]), fingerprint(masked[1])) < 1
    assert distance(fingerprint(masked[0]), fingerprint(masked[2])) == float("inf")


def test_taking_a_fingerprint_draws_no_random_number():
    before = torch.get_rng_state()
    fingerprint(torch.ones(20_000))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("rest", [b"\x80\x04\x95", pickle.dumps(print)], ids=["cut short", "not a record"])
def test_a_trace_is_read_up_to_whatever_is_no_whole_record(rest, tmp_path):
    TraceWriter(tmp_path).write(Closing(3, True))
    with next(tmp_path.iterdir()).open("ab") as file:
        file.write(rest)
    assert read_records(tmp_path) == [[Closing(3, True)]]
