"""64-bit offsets: the last image of tensors with more than 2³¹ elements.

On the CPU the tensors are address space that is never touched, and only the last image's programs run.
"""

from unittest import mock

import pytest
import torch

from fundusfast.diagnostics import samples
from fundusfast.reference.conv_layers import Grad, Map, Window
from fundusfast.reference.layers import Adapter, Lora, Norm
from fundusfast.reference.stream import Joint
from fundusfast.reference.thin import Product
from tests.helpers import DEVICE

pytest.importorskip("triton")
from fundusfast.kernels import batch_norm, depthwise, gelu, lap, lora, maps, pointwise, stream, thin, tiles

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
    lora.add_low_rank(out.view(1, -1, DIM), x.view(1, -1, DIM), t["lora_a"], t["lora_b"], 1.0)
    return out[-1].clone()


def check_stream(grow):
    t = inputs(samples.projection((1, TOKENS, DIM), 1, 1))
    x, eye = grow(t["x"]), grow(t["eye"])
    pair, norm = Lora(t["lora_a"][None], t["lora_b"][None], None, 1.0), Norm(t["bias"], t["bias"], 1e-6)
    joint = Joint(x.dtype, pair, None, Adapter(*(t[name] for name in Adapter._fields[:4]), eye, 1.0), norm, pair)
    adapted, normed, trace = stream.add_norm(x, x, x, joint, True)
    kept = [adapted[-1].clone(), normed[-1].clone()]
    del adapted
    d_stream, d_branch, _ = stream.add_norm_backward(x, normed, joint, trace, True)
    return *kept, d_stream[-1].clone(), d_branch[-1].clone()


def check_gelu(grow):
    x = grow(inputs(samples.qkv((1, TOKENS, DIM)))["x"])
    gelu.gelu_backward_(x, gelu.gelu_(x, True))
    return x[-1].clone()


def check_thin(grow):
    x = grow(inputs(samples.qkv((1, TOKENS, DIM)))["x"]).view(-1, DIM)
    partials = x.new_empty(len(x) // TOKENS, DIM, dtype=torch.float32)
    with mock.patch.object(thin, "ROWS_PER_PARTIAL", TOKENS):
        thin._launch(Product(x[None, :, :1], x), partials)
    return partials[-1].clone()


def check_mbconv(grow):
    t = inputs(samples.mbconv((1, DIM, 16, 16), DIM))
    x = grow(t["features"].permute(0, 2, 3, 1))
    normed = Map(x, None, x.new_ones(5, DIM, dtype=torch.float32))
    found = []
    with mock.patch.object(maps, "PROGRAMS", 1):  # so that an image has the same programs in any batch
        for run in (
            lambda: pointwise.forward(normed, t["expand_weight"], None, True).raw,
            lambda: pointwise.gated_gradient(
                Grad(x, normed, normed.stats),
                normed._replace(gate=x[:, 0, 0].float()),
                t["expand_weight"],
                x[:, 1, 1].float(),
                normed.stats,
            ),
            lambda: depthwise.forward(normed, t["depthwise_weight"], Window(3, 1, False), None).raw,
            lambda: depthwise.backward(Grad(x), normed, t["depthwise_weight"], Window(3, 1, False), x)[0].values,
            lambda: batch_norm.finish(normed, None, x),
        ):
            found.append(run()[-1].clone())
    return found


@pytest.mark.parametrize("check", [check_lap, check_lora, check_stream, check_gelu, check_thin, check_mbconv])
def test_last_image_of_a_huge_batch(check, monkeypatch):
    alone = check(torch.clone)
    last_image(monkeypatch)
    torch.testing.assert_close(check(huge), alone, rtol=0, atol=0)
    torch.cuda.empty_cache()
