"""Each op under pytest-benchmark, to compare commits: `pytest benchmarks --benchmark-autosave`."""

import pytest
import torch

import fundusfast as ff
from fundusfast.diagnostics import machine
from fundusfast.diagnostics.benchmark import variant, workloads

WORKLOADS = workloads("paper" if torch.cuda.is_available() else "small")


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_forward_and_backward(benchmark, name, backend):
    device = machine.choose_device()
    step = variant(WORKLOADS[name]().to(device, machine.choose_dtype("auto", device), autocast=True), backend).step

    def finished_step():
        grads = step()
        torch.get_device_module(device).synchronize()
        return grads

    benchmark.group = name
    with ff.use_backend(backend):
        assert all(grad.isfinite().all() for grad in benchmark(finished_step))
