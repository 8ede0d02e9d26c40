"""The tests in this folder run on the GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch


@pytest.fixture
def nan_buffers():
    """In deterministic mode torch.empty gives NaN, so an element that a kernel does not write shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
