"""The tests in this folder run on the GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

from fundusfast.kernels import extension


@pytest.fixture(autouse=True)
def _fused(any_size_is_fused):
    """Or "auto" would test the reference against itself."""


@pytest.fixture
def nan_buffers():
    """In deterministic mode torch.empty gives NaN, so an element that a kernel does not write shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=[1, 4, 8], ids=["scalar", "avx2", "avx512"])
def lanes(request, monkeypatch):
    """Each build of the CPU loop that this processor can run. The scalar one is also the GPU's source."""
    if request.param > extension.cpu_lanes():
        pytest.skip("this processor lacks those instructions")
    monkeypatch.setattr(extension, "cpu_lanes", lambda: request.param)
