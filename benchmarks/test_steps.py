"""Whole training steps under pytest-benchmark, with what the GPU's path would do as extra information."""

import pytest
import torch

import fundusfast as ff
from fundusfast.diagnostics import counts, machine, steps


@pytest.mark.parametrize("name", steps.usual_variants(compiled=False) + [steps.OURS_GRAPH] * torch.cuda.is_available())
@pytest.mark.parametrize("workload", ["oucovit", "fuse", "cdcl", "fuse-cnn"])
def test_step(benchmark, workload, name):
    device = machine.choose_device()
    dtype = machine.choose_dtype("auto", device)
    work = steps.WORKLOADS[workload](steps.SIZES["paper" if device.type == "cuda" else "small"])
    variant = steps.variant(work, name, steps.model_for(work, name).to(device), work.images().to(device), dtype)

    benchmark.group = work.title
    if "graph" not in name:
        benchmark.extra_info["counted"] = counts.count(work, name, dtype)
    with ff.use_backend(variant.backend):
        assert benchmark.pedantic(lambda: variant.step().item(), rounds=10, warmup_rounds=4) > 0
