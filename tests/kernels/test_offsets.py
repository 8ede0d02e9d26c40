"""64-bit offsets: the last image of tensors with more than 2³¹ elements.

On the CPU the tensors are address space that is never touched, and only the last image's programs run.
"""

import pytest
import torch

from fundusfast.diagnostics import samples
from tests.helpers import DEVICE

pytest.importorskip("triton")
from fundusfast.kernels import adapter, lap, lora, tiles

pytestmark = pytest.mark.skipif(
    DEVICE.type == "cuda" and torch.cuda.get_device_properties(0).total_memory < 60 * 2**30, reason="needs 60 GiB"
)
TOKENS, DIM = 256, 64
IMAGES = 2**31 // (TOKENS * DIM) + 1


def huge(image):
    tensor = image.new_empty(IMAGES, *image.shape[1:])
    tensor[-1:] = image
    return tensor


def last_image(monkeypatch):
    if DEVICE.type == "cuda":
        return
    from triton.runtime.interpreter import interpreter_builder as builder

    def launch(kernel, programs, *arguments, **constants):
        own = programs // IMAGES
        with monkeypatch.context() as patch:
            patch.setattr(
                builder, "set_grid_idx", lambda x, y, z: setattr(builder, "grid_idx", (programs - own + x, y, z))
            )
            kernel[(own,)](*arguments, **constants)

    monkeypatch.setattr(tiles, "launch", launch)


def inputs(sample):
    return {name: t.detach() for name, t in sample.to(DEVICE, torch.float16).inputs.items()}


def check_lap(grow):
    features = grow(inputs(samples.lap((1, DIM, 16, 16), channels_last=False))["features"])
    tokens, mean = features.new_empty(len(features), 49, DIM), features.new_empty(len(features), DIM)
    lap.lap_forward(features, tokens, mean, 4)
    lap.lap_backward(features, tokens, mean, 4)
    return tokens[-1].clone(), mean[-1].clone(), features[-1].clone()


def check_lora(grow):
    t = inputs(samples.qkv((1, TOKENS, DIM), 1, "q"))
    x, out = grow(t["x"]), grow(t["x"])
    thin = lora.add_low_rank(out.view(1, -1, DIM), x.view(1, -1, DIM), t["lora_a"], t["lora_b"], 1.0)
    return out[-1].clone(), lora.thin_product(thin.view(-1, TOKENS, 1), x)[-1]


def check_adapter(grow):
    t = inputs(samples.projection((1, TOKENS, DIM), 1, 1))
    x, eye = grow(t["x"]), grow(t["eye"])
    weights = [t[name] for name in ("down_weight", "down_bias", "up_weight", "up_bias")]
    pair = t["lora_a"][None], t["lora_b"][None]
    hidden, adapted, _, active = adapter.finish_projection(x, x, x, eye, *pair, None, weights, 1.0, 1.0)
    d_residual, _, d_down = adapter.adapter_backward(hidden, adapted, active, eye, weights[0], weights[2], 1.0)
    return [tensor[-1].clone() for tensor in (hidden, adapted, d_residual, d_down)]


@pytest.mark.parametrize("check", [check_lap, check_lora, check_adapter])
def test_last_image_of_a_huge_batch(check, monkeypatch):
    alone = check(torch.clone)
    last_image(monkeypatch)
    torch.testing.assert_close(check(huge), alone, rtol=0, atol=0)
    torch.cuda.empty_cache()
