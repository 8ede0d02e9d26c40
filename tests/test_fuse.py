import copy

import peft
import pytest
import timm
import torch

import fundusfast as ff
from tests.helpers import outputs_and_gradients, perturbed, small_vit


def with_lora(**options):
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=r".*\.(qkv|attn\.proj|fc1)", **options)
    return perturbed(peft.get_peft_model(small_vit(num_classes=3), config))


def fused_calls(model, images):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, torch.no_grad():
        model(images)
    return sum(event.name == "fundusfast::lora_linear" for event in profile.events())


@pytest.mark.parametrize("memory", ["normal", "low"])
def test_peft_model_keeps_its_parameters_and_results(memory):
    model, images = with_lora(), torch.randn(2, 3, 32, 32)
    parameters, keys, expected = (
        list(model.parameters()),
        list(model.state_dict()),
        outputs_and_gradients(model, images),
    )
    assert ff.fuse(model, memory) is model
    assert fused_calls(model, images) == 6
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    torch.testing.assert_close(outputs_and_gradients(model, images), expected)


def test_disabling_merging_and_copying_work_afterwards():
    stock, images = with_lora(lora_dropout=0.5).eval(), torch.randn(2, 3, 32, 32)
    model = ff.fuse(copy.deepcopy(stock), "low")
    with stock.disable_adapter(), model.disable_adapter():
        torch.testing.assert_close(model(images), stock(images))
    other = perturbed(copy.deepcopy(model))
    assert not torch.allclose(other(images), model(images))
    torch.testing.assert_close(model.merge_and_unload()(images), stock(images))


def test_compiles_to_one_graph():
    torch.compiler.reset()
    model, images = ff.fuse(with_lora()), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(images), model(images))


def test_what_cannot_be_fused_is_left_and_named(caplog):
    images = torch.randn(2, 3, 32, 32)
    assert fused_calls(ff.fuse(with_lora(use_dora=True)), images) == 0
    assert "blocks.0.attn.qkv" in caplog.text
    assert "DoRA" in caplog.text
    model = with_lora()
    model.blocks[1].attn.qkv.base_layer.register_forward_hook(lambda *_: None)
    assert fused_calls(ff.fuse(model), images) == 5
    assert "hooks" in caplog.text
    ff.fuse(small_vit())
    assert "changed nothing" in caplog.text


@pytest.mark.parametrize("name", ["test_efficientnet", "test_resnet"])
def test_cnn_keeps_its_results_and_counts_each_batch_once(name):
    stock, images = timm.create_model(name, drop_path_rate=0.2).double(), torch.randn(4, 3, 64, 64).double()
    model = ff.fuse(copy.deepcopy(stock), "low")
    torch.testing.assert_close(outputs_and_gradients(model, images), outputs_and_gradients(stock, images))
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    assert model.forward_features(images).is_contiguous(memory_format=torch.channels_last)
    assert all(parameter.is_contiguous() for parameter in model.parameters())
    assert sum("forward" in vars(module) for module in ff.fuse(model).modules()) == 1  # only the stem now
