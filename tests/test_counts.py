"""Counts on fake tensors: that they are right, and that the paper's step stays within its budgets."""

import pytest
import torch

from fundusfast.diagnostics import counts, steps

pytest.importorskip("triton")


def gradient_bytes_of_a_mean(tensor):
    """Older torch writes out every element, and newer broadcasts one."""
    return torch.autograd.grad(tensor.mean(), tensor)[0].untyped_storage().nbytes()


def test_counts_of_one_linear_layer():
    work = steps.Workload(
        "",
        None,
        lambda _: torch.nn.Linear(30, 20, bias=False),
        lambda: torch.ones(10, 30),
        lambda p: torch.optim.SGD(p),
    )
    found = counts.count(work, "eager", torch.float32)
    x, weight, y = 4 * 300, 4 * 600, 4 * 200
    assert found["gflop"] * 1e9 == pytest.approx(2 * 2 * 10 * 20 * 30)
    # The product, softplus and mean, the gradient's seed, the three in reverse, and the update.
    d_y = gradient_bytes_of_a_mean(torch.ones(10, 20, requires_grad=True))
    moved = [x + weight + y, 2 * y, y + 4, 4, 4 + d_y, d_y + 2 * y, x + weight + y, 3 * weight]
    assert (found["launches"], found["moved_gib"] * 2**30) == (len(moved), sum(moved))
    assert found["saved_mib"] * 2**20 == y


@pytest.mark.parametrize("name", [steps.OURS, steps.OURS_LOW, "eager"])
def test_counted_memory_is_that_of_a_real_step(name):
    work = steps.oucovit(steps.SIZES["tiny"])
    real = steps.measure(work, [name], torch.device("cpu"), torch.bfloat16, 0)[name]
    counted = counts.count(work, name, torch.bfloat16)
    assert counted["saved_mib"] == real["saved_mib"]
    assert counted["peak_mib"] == pytest.approx(real["peak_mib"], rel=0.25)


def test_the_papers_step_keeps_its_budgets():
    work = steps.oucovit(steps.SIZES["paper"])
    ours, low, peer = (counts.count(work, name, torch.bfloat16) for name in (steps.OURS, steps.OURS_LOW, "eager"))
    assert ours["saved_mib"] <= 26 * 64
    assert low["saved_mib"] <= 4 * 64
    assert low["peak_mib"] <= 1.5 * 1024
    assert ours["moved_gib"] <= peer["moved_gib"] / 2
    assert ours["launches"] <= peer["launches"] / 2


def test_cdcls_step_keeps_its_budgets():
    work = steps.cdcl(steps.SIZES["paper"])
    ours, low, peer = (counts.count(work, name, torch.bfloat16) for name in (steps.OURS, steps.OURS_LOW, "eager"))
    assert ours["saved_mib"] <= 88 * 8
    assert low["saved_mib"] <= 26 * 8
    assert low["peak_mib"] <= 1.5 * 1024
    assert ours["moved_gib"] <= peer["moved_gib"] / 2
    assert ours["launches"] <= peer["launches"] / 2
