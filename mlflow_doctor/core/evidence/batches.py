"""Measurements of what the model and the loss are given. They hold counts and row numbers, never a sample's content."""

from __future__ import annotations

from dataclasses import dataclass

from mlflow_doctor.core.evidence.measurement import Measurement


@dataclass
class BadRow(Measurement):
    """A row that holds NaN or infinity, in a batch whose loss was not finite."""

    kind = "bad-rows"

    step: int
    field: str
    position: int
    """In its batch."""
    index: int | None
    """In the dataset, if the batch came from a DataLoader with a sampler."""
    location: str
