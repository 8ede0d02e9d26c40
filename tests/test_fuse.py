import copy
import pickle
from collections import Counter
from functools import partial

import peft
import pytest
import timm
import torch
from safetensors.torch import load_file

import fundusfast as ff
from fundusfast.errors import BackendError
from tests.helpers import op_calls, outputs_and_gradients, perturbed, small_vit

pytestmark = pytest.mark.usefixtures("any_size_is_fused")

ATTENTION, EVERY_LAYER = r".*\.(qkv|attn\.proj)", r".*\.(qkv|attn\.proj|fc1|fc2)"
VITS = {
    "plain": {},
    "dinov2": {"init_values": 0.5, "reg_tokens": 4, "no_embed_class": True},
    "retfound": {"global_pool": "avg", "drop_path_rate": 0.5, "depth": 3},
    "any-size": {"dynamic_img_size": True, "img_size": 48, "qkv_bias": False, "pre_norm": True},
    "attention-pool": {"global_pool": "map", "class_token": False, "init_values": 0.5, "drop_path_rate": 0.5},
}
IMAGES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def with_lora(vit=None, targets=EVERY_LAYER, **options):
    vit = perturbed(small_vit(num_classes=3, **vit or {}))
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, modules_to_save=["head"], **options)
    return perturbed(peft.get_peft_model(vit, config))


def fused_calls(model):
    with torch.no_grad():
        return op_calls(partial(model, IMAGES))


@pytest.mark.parametrize("memory", ["normal", "low"])
@pytest.mark.parametrize("targets", [r"blocks\.1.*qkv", ATTENTION, EVERY_LAYER])
@pytest.mark.parametrize("vit", VITS)
def test_peft_model_keeps_its_parameters_and_results(vit, targets, memory, caplog):
    model = with_lora(VITS[vit], targets).double()
    parameters, keys = list(model.parameters()), list(model.state_dict())
    expected = outputs_and_gradients(model, IMAGES.double())
    assert ff.fuse(model, memory) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    torch.testing.assert_close(outputs_and_gradients(model, IMAGES.double()), expected)
    assert fused_calls(model.float())["vit_block"] == len(model.blocks)
    assert not caplog.text


def test_an_earlier_optimiser_trains_it_and_peft_saves_it(tmp_path):
    stock = with_lora()
    for name, model in {"fused": copy.deepcopy(stock), "stock": stock}.items():
        optimizer = torch.optim.SGD(model.parameters(), 1e-2, momentum=0.9)
        for step in range(4):
            if step == 1 and name == "fused":
                ff.fuse(model)
            outputs_and_gradients(model, IMAGES)
            optimizer.step()
        model.save_pretrained(tmp_path / name)
    torch.testing.assert_close(*(load_file(tmp_path / n / "adapter_model.safetensors") for n in ("fused", "stock")))


def add_second_adapter(model):
    torch.manual_seed(0)
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["qkv"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])


CHANGES = {
    "merge": lambda model: model.merge_adapter(),
    "unload": lambda model: model.merge_and_unload(),
    "disable": lambda model: model.disable_adapter_layers(),
    "merge, then disable": lambda model: (model.merge_adapter(), model.disable_adapter_layers()),
    "two adapters": add_second_adapter,
    "write through .data": lambda model: model.blocks[0].mlp.fc1.weight.data.mul_(2),
    "unfreeze": lambda model: model.blocks[1].norm1.requires_grad_(True),
    "hook in a block": lambda model: model.blocks[0].mlp.act.register_forward_hook(lambda _, __, out: 2 * out),
    "hook on a block": lambda model: model.blocks[1].register_forward_hook(lambda _, __, out: out.flip(1)),
    "hook on the blocks": lambda model: model.blocks.register_forward_hook(lambda _, __, out: out.flip(1)),
    "hook on the norm": lambda model: model.norm.register_forward_hook(lambda _, __, out: out.flip(1)),
    "own forward": lambda model: setattr(model.blocks[0].attn, "forward", lambda x, **_: x),
    "other activation": lambda model: setattr(model.blocks[0].mlp, "act", torch.nn.GELU("tanh")),
    "mean pooling": lambda model: setattr(model.base_model.model, "global_pool", "avg"),
    "timm's checkpointing": lambda model: model.set_grad_checkpointing(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_after_fusing_take_effect(change):
    stock, found = with_lora().double(), []
    for model in (ff.fuse(copy.deepcopy(stock)), stock):
        images = IMAGES.double().requires_grad_()
        model(images)
        CHANGES[change](model)
        out = model(images)
        trained = [p for p in model.parameters() if p.requires_grad]
        found.append([out, *torch.autograd.grad(out.square().sum(), [images, *trained], materialize_grads=True)])
    torch.testing.assert_close(*found)


def test_timms_other_entry_points_keep_their_results():
    stock = with_lora(VITS["dinov2"]).eval()
    mask = torch.rand(21, 21) > 0.3
    for call in (
        lambda m: m.forward_features(IMAGES),
        lambda m: m.forward_intermediates(IMAGES),
        lambda m: m(IMAGES, attn_mask=mask),
    ):
        torch.testing.assert_close(call(ff.fuse(copy.deepcopy(stock), "low")), call(stock))


def test_copies_are_fused_and_have_their_own_weights():
    model = ff.fuse(with_lora(lora_dropout=0.5).eval(), "low")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(other(IMAGES), model(IMAGES))
        assert fused_calls(other) == Counter(vit_block=2)
        assert not torch.allclose(perturbed(other)(IMAGES), model(IMAGES))


def test_lora_dropout_stays_fused_and_follows_the_generator():
    model = ff.fuse(with_lora(lora_dropout=0.5))
    assert fused_calls(model) == Counter(vit_block=2)
    assert not torch.equal(model(IMAGES), model(IMAGES))
    torch.testing.assert_close(outputs_and_gradients(model, IMAGES), outputs_and_gradients(model, IMAGES))


@pytest.mark.parametrize("memory", ["normal", "low"])
def test_compiles_to_one_graph(memory):
    torch.compiler.reset()
    model = ff.fuse(with_lora(VITS["dinov2"] | {"drop_path_rate": 0.5}), memory)
    expected, compiled = outputs_and_gradients(model, IMAGES), torch.compile(model, fullgraph=True, backend="aot_eager")
    out, gradients = outputs_and_gradients(compiled, IMAGES)
    torch.testing.assert_close([out, *gradients.values()], [expected[0], *expected[1].values()])
    assert op_calls(partial(compiled, IMAGES)) == Counter(vit_block=2)


def test_a_merged_model_exports_as_plain_pytorch():
    model = ff.fuse(with_lora()).merge_and_unload().eval()
    exported = torch.export.export(model, (IMAGES,))
    assert "fundusfast" not in exported.graph_module.code
    torch.testing.assert_close(exported.module()(IMAGES), model(IMAGES))


def hooked():
    model = with_lora()
    model.blocks[1].attn.qkv.base_layer.register_forward_hook(lambda *_: None)
    return model


def rotary():
    return timm.models.Eva(32, 8, embed_dim=32, depth=2, num_heads=2, use_rot_pos_emb=True)


@pytest.mark.parametrize(
    ("make", "calls", "message"),
    [
        (partial(with_lora, use_dora=True), {}, "blocks.1 unfused: of its qkv, it is a LoRA variant, such as DoRA"),
        (hooked, {"vit_block": 1, "lora_linear": 3}, "blocks.1.attn.qkv unfused: hooks"),
        (partial(with_lora, bias="all"), {"lora_linear": 8}, "its weights are not frozen"),
        (partial(with_lora, {"qk_norm": True}), {"lora_linear": 8}, "its q_norm is LayerNorm"),
        (partial(with_lora, {"attn_drop_rate": 0.1}), {"lora_linear": 8}, "its attn_drop is on while training"),
        (small_vit, {}, "blocks.0, blocks.1 unfused: its weights are not frozen"),
        (rotary, {}, "blocks.0, blocks.1 unfused: it has rotary attention"),
        (torch.nn.Flatten, {}, "changed nothing"),
    ],
)
def test_what_cannot_be_fused_is_left_and_named(make, calls, message, caplog):
    stock = make()
    model = ff.fuse(copy.deepcopy(stock))
    assert message in caplog.text
    assert fused_calls(model) == Counter(calls)
    torch.testing.assert_close(model.eval()(IMAGES), stock.eval()(IMAGES))


def test_resnet_keeps_its_results_and_counts_each_batch_once():
    stock, images = timm.create_model("test_resnet", drop_path_rate=0.2).double(), torch.randn(4, 3, 64, 64).double()
    model = ff.fuse(copy.deepcopy(stock), "low")
    torch.testing.assert_close(outputs_and_gradients(model, images), outputs_and_gradients(stock, images))
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    assert model.forward_features(images).is_contiguous(memory_format=torch.channels_last)
    assert all(parameter.is_contiguous() for parameter in model.parameters())
    assert sum("forward" in vars(module) for module in ff.fuse(model).modules()) == 1  # only the stem now


def test_second_derivatives_are_refused_or_right():
    stock, images = with_lora().double(), IMAGES.double().requires_grad_()

    def second(model):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            (first,) = torch.autograd.grad(model(images).sum(), images, create_graph=True)
        return torch.autograd.grad(first.square().sum(), images)

    model = ff.fuse(copy.deepcopy(stock))
    with pytest.raises(BackendError, match="reference"):
        second(model)
    with ff.use_backend("reference"):
        torch.testing.assert_close(second(model), second(stock))
