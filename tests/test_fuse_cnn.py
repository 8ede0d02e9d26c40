"""`fuse()` on timm's EfficientNets."""

import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import timm
import torch
from timm.layers import convert_sync_batchnorm, freeze_batch_norm_2d
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor

import fundusfast as ff
from fundusfast.diagnostics.timing import saved_bytes
from fundusfast.errors import BackendError, InputError
from fundusfast.ops import mbconv_passes
from tests.helpers import op_calls, outputs_and_gradients, perturbed, small_efficientnet

IMAGES = torch.randn(4, 3, 30, 37, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def pair(memory="normal", **options):
    stock = perturbed(small_efficientnet(**options)).double()
    return ff.fuse(copy.deepcopy(stock), memory), stock


def assert_same_step(model, stock, images=IMAGES):
    torch.testing.assert_close(outputs_and_gradients(model, images), outputs_and_gradients(stock, images))
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


def fused_blocks(model):
    return op_calls(partial(copy.deepcopy(model), IMAGES.to(next(model.parameters()))))["mbconv"]


@pytest.mark.parametrize(
    ("name", "blocks"), [("efficientnet_b0", 16), ("efficientnet_b3_pruned", 26), ("tf_efficientnetv2_b0", 16)]
)
def test_timms_models_keep_their_parameters_and_results(name, blocks):
    stock = perturbed(timm.create_model(name, num_classes=3, drop_path_rate=0.2)).double().train()
    model = copy.deepcopy(stock)
    parameters = list(model.parameters())
    assert ff.fuse(model) is model
    assert all(a is b and a.is_contiguous() for a, b in zip(model.parameters(), parameters, strict=True))
    assert_same_step(model, stock, IMAGES[:2])
    assert fused_blocks(model.float()) == blocks


def freeze_some_norms(model):
    model.blocks[1][0].bn2.eval().requires_grad_(False)
    model.bn1.eval()


STATES = {
    "train": lambda model: None,
    "eval": lambda model: model.eval(),
    "some norms frozen": freeze_some_norms,
    "timm's frozen norms": freeze_batch_norm_2d,
    "first stage frozen": lambda model: [
        m.requires_grad_(False) for m in (model.conv_stem, model.bn1, model.blocks[0])
    ],
    "channels-last weights": lambda model: model.to(memory_format=torch.channels_last),
    "other momentum": lambda model: setattr(model.blocks[1][1].bn3, "momentum", 0.7),
}


@pytest.mark.parametrize("memory", ["normal", "low"])
@pytest.mark.parametrize("padding", ["same", ""])
@pytest.mark.parametrize("state", STATES)
def test_every_state_stays_fused_and_keeps_its_results(state, padding, memory, caplog):
    model, stock = pair(memory, pad_type=padding)
    for each in (model, stock):
        STATES[state](each)
    assert_same_step(model, stock)
    with torch.no_grad():
        torch.testing.assert_close(
            *((torch.manual_seed(0) and each(IMAGES), each.state_dict()) for each in (model, stock))
        )
    assert fused_blocks(model) == 3
    assert not caplog.text


def double(_, __, out):
    return 2 * out


CHANGES = {
    "hook on the stem": lambda model: model.conv_stem.register_forward_hook(double),
    "hook on the stem's norm": lambda model: model.bn1.act.register_forward_hook(double),
    "hook on a stage": lambda model: model.blocks[0].register_forward_hook(double),
    "hook on the first block": lambda model: model.blocks[0][0].register_forward_hook(double),
    "hook in a block": lambda model: model.blocks[1][1].se.gate.register_forward_hook(double),
    "other activation": lambda model: setattr(model.blocks[1][0].bn2, "act", nn.Tanh()),
    "dilation": lambda model: vars(model.blocks[1][1].conv_dw).update(dilation=(2, 2), padding=(4, 4)),
    "a stage left out": lambda model: model.blocks.insert(0, nn.Identity()),
    "cumulative statistics": lambda model: torch.optim.swa_utils.update_bn([IMAGES, 2 * IMAGES], model),
    "timm's checkpointing": lambda model: model.set_grad_checkpointing(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_after_fusing_take_effect(change):
    model, stock = pair()
    for each in (model, stock):
        torch.manual_seed(0)
        each(IMAGES)
        CHANGES[change](each)
    assert_same_step(model, stock)


@pytest.mark.parametrize(
    ("make", "blocks", "message"),
    [
        (lambda: convert_sync_batchnorm(small_efficientnet()), 0, "its bn1 is SyncBatchNormAct"),
        (partial(small_efficientnet, act_layer=nn.ReLU), 0, "blocks.1.1 unfused: in its bn1, its act is ReLU"),
        (partial(small_efficientnet, ["ir_r1_k3_s1_e3_c16"]), 0, "blocks.0.0 unfused: its se is Identity"),
        (partial(small_efficientnet, ["ir_r1_k7_s1_e3_c16_se0.25"]), 0, "its conv_dw has a size"),
        (partial(timm.create_model, "test_efficientnet"), 2, "blocks.2.0 unfused: it is EdgeResidual"),
    ],
)
def test_what_cannot_be_fused_is_left_named_and_still_recomputed(make, blocks, message, caplog):
    stock = make().double().eval()
    model = ff.fuse(copy.deepcopy(stock), "low")
    assert message in caplog.text
    assert fused_blocks(model) == blocks
    assert_same_step(model, stock)
    assert saved(model) < saved(stock) / 2


def saved(model):
    with saved_bytes([IMAGES, *model.parameters()]) as sizes:
        model(IMAGES)
    return sum(sizes)


def test_fusing_again_changes_the_memory():
    model, stock = pair("low")
    low = saved(model)
    assert low < saved(ff.fuse(model)) < saved(stock) / 2
    assert saved(ff.fuse(model, "low")) == low


def test_two_passes_before_one_backward_and_the_images_gradient():
    found = []
    for model in pair("low", drop_path_rate=0):
        images = IMAGES.clone().requires_grad_()
        found.append(torch.autograd.grad((model(images) * model(images.flip(2))).sum(), [images, *model.parameters()]))
    torch.testing.assert_close(*found)


def test_inference_folds_the_norms_as_they_are_now():
    model, stock = (each.eval() for each in pair())
    with torch.inference_mode(), mock.patch.object(mbconv_passes, "infer", wraps=mbconv_passes.infer) as infer:
        model(IMAGES)
        for each in (model, stock):
            each.blocks[1][0].bn1.running_var.data.mul_(3)
        torch.testing.assert_close(model(IMAGES), stock(IMAGES))
    assert infer.call_count == 2 * 3


def test_copies_are_fused_and_have_their_own_weights():
    model = pair()[0].eval()
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert fused_blocks(other) == 3
        assert not torch.allclose(perturbed(other)(IMAGES), model(IMAGES))


def test_tracers_and_timms_other_entry_points_keep_their_results():
    model, stock = (each.eval() for each in pair("low", pad_type=""))
    for call in (
        lambda m: m.forward_intermediates(IMAGES),
        lambda m: create_feature_extractor(m, ["blocks.1.0.conv_dw"])(IMAGES),
        lambda m: torch.func.grad(lambda images: m(images).sum())(IMAGES),
        *([lambda m: torch.jit.trace(m, IMAGES)(IMAGES)] if hasattr(torch.jit, "trace") else []),  # older torch
    ):
        torch.testing.assert_close(call(model), call(stock))
    exported = torch.export.export(model, (IMAGES,))
    assert "fundusfast" not in exported.graph_module.code
    torch.testing.assert_close(exported.module()(IMAGES), stock(IMAGES))


@pytest.mark.parametrize("memory", ["normal", "low"])
def test_compiles_to_one_graph_for_any_size(memory):
    torch.compiler.reset()
    model, stock = pair(memory)
    model.compile(fullgraph=True, backend="aot_eager")
    for images in (IMAGES, IMAGES[:3, :, 1:, 1:]):
        assert_same_step(model, stock, images)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(IMAGES), stock.eval()(IMAGES))


def test_a_float32_skip_under_autocast_stays_float32():
    model, stock = (each.float().eval().blocks[1][1] for each in pair())
    x = 1000 + torch.randn(2, 16, 5, 5)
    model.bn3.weight.data.zero_(), stock.bn3.weight.data.zero_()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(x), stock(x))


def test_bad_input_is_named():
    model = pair()[0]
    with pytest.raises(InputError, match=r"x must have shape \(B, 16, H, W\)"):
        model.blocks[1][1](IMAGES)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        model(IMAGES[:1, :, :4, :4])
    with pytest.raises(BackendError, match="reference"):
        torch.autograd.grad(model(IMAGES).sum(), model.conv_stem.weight, create_graph=True)
