"""What is particular to the ViT block; `test_accuracy.py` and `test_rules.py` also cover it."""

import pytest
import torch

from fundusfast.diagnostics import samples
from fundusfast.diagnostics.accuracy import errors
from fundusfast.diagnostics.timing import saved_bytes
from fundusfast.ops.backend import leaves
from tests.helpers import DEVICE


@pytest.mark.parametrize("kernel", [True, False])
def test_one_byte_holds_gelus_slope_for_every_bfloat16(kernel):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    x = x[x.abs() < 1e4].to(DEVICE)
    exact, grad, leaf = (
        torch.func.vmap(torch.func.grad(torch.nn.functional.gelu))(x.double()),
        torch.ones_like(x),
        leaves("gelu", kernel),
    )
    slope = leaf.gelu_(x.clone(), True)
    leaf.gelu_backward_(grad, slope)
    assert slope.element_size() == 1
    assert (grad - exact).abs().max() < 1 / 400 + 2**-8  # half a step, and the result's own rounding
    assert (grad[x < -4] == 0).all()
    assert (grad[x > 4] == 1).all()


@pytest.mark.parametrize("backend", ["kernels", "auto"])
@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("stream", ["large mean", "massive channel"])
def test_streams_like_a_trained_models(stream, low_memory, backend):
    sample = samples.block((3, 19, 160), width=0, low_memory=low_memory).to(DEVICE, torch.bfloat16, autocast=True)
    sample.inputs["stream"].data[..., slice(None) if stream == "large mean" else 70] += 3000
    assert {name: pair for name, pair in errors(sample, backend).items() if not pair[0] <= 2 * pair[1]} == {}


@pytest.mark.parametrize("backend", ["kernels", "auto"])
def test_an_update_far_below_the_weights_precision_still_counts(backend):
    """Merged into bfloat16 weights of size 1, a change of 1e-4 would vanish. Here those weights see zeros."""
    sample = samples.block((2, 5, 32), 4, 0, ("v",))
    t = {name: tensor.data for name, tensor in sample.inputs.items()}
    t["norm1_weight"].zero_(), t["norm1_bias"].copy_(torch.tensor([1.0, -1.0]).repeat(16))
    t["qkv_weight"].fill_(1), t["qkv_lora_b"].mul_(1e-4), t["stream"].zero_()
    for name in ("qkv_bias", "proj_bias", "fc2_weight", "fc2_bias"):
        t[name].zero_()
    assert errors(sample.to(DEVICE, torch.bfloat16, autocast=True), backend)["output 0"][0] < 0.02


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.999])
def test_masks_are_alike_on_both_backends_and_look_independent(rate):
    seeds, shape = torch.tensor([[7], [8]], dtype=torch.int32, device=DEVICE), (3, 1001, 129)
    keep, other = (leaves("dropout", False).draw_masks(seed, shape, rate) for seed in seeds)
    assert torch.equal(leaves("dropout", True).draw_masks(seeds[0], (5, 1001), rate).flatten(), keep.flatten()[:5005])
    flat, noise = keep.flatten().double(), keep.numel() ** -0.5
    assert flat.mean().item() == pytest.approx(1 - rate, abs=4 * noise * (rate * (1 - rate)) ** 0.5)
    neighbours = [flat, other.flatten().double(), *(flat.roll(lag) for lag in (1, 2, 129, 1001 * 129))]
    assert torch.stack(neighbours).corrcoef()[0, 1:].abs().max() < 4 * noise


def test_a_weight_that_trains_gets_its_gradient():
    sample = samples.block().to(DEVICE, torch.float32)
    sample.inputs["fc1_weight"].requires_grad_()
    assert sample.results("auto")["d fc1_weight"].any()


def test_dropout_saves_no_mask():
    sizes = []
    for dropout in (0.0, 0.3):
        sample = samples.block(dropout=dropout).to(DEVICE, torch.float32)
        with saved_bytes([]) as saved:
            sample.forward()
        sizes.append(sum(saved))
    assert sizes[1] - sizes[0] == 2 * 4  # the seeds of qkv and proj
