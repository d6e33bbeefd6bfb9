"""Marks for tests that an older torch cannot run. `make test-versions` runs the oldest that we claim."""

import pytest
import torch


def needs_torch(version, why):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}: {why}")


DILL_COPIES_OPTIMIZERS = needs_torch("2.5", "dill cannot copy an optimizer of torch 2.4, with us or without")
