import copy
import os

import pytest
import torch
from torch import distributed

import fundusfast as ff
from fundusfast.diagnostics.timing import Variant, compare, saved_bytes
from fundusfast.errors import InputError
from tests import interpreter
from tests.helpers import op_calls, outputs_and_gradients, perturbed, small_cnn, small_vit

pytestmark = pytest.mark.usefixtures("any_size_is_fused")

POSITIONS = ["ffn", "before_ffn", "after_embedding", "before_fc", None]


@pytest.mark.parametrize("adapter", POSITIONS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"init_values": 0.5, "reg_tokens": 2, "qk_norm": True},
        {"global_pool": "avg", "qkv_bias": False, "drop_path_rate": 0.1},
    ],
    ids=["plain", "layer-scale", "mean-pool"],
)
def test_a_fresh_model_gives_the_backbones_features(options, adapter):
    vit, images = small_vit(**options).eval(), torch.randn(4, 3, 32, 32)
    tokens, pooled = vit.forward_features(images), vit(images)
    model, eye = ff.OUCoViT(vit, adapter=adapter).eval(), torch.tensor([1, 0, 0, 1])
    torch.testing.assert_close(model.forward_features(images, eye), tokens)
    torch.testing.assert_close(torch.cat(model.forward_eyes(images, eye), 1), model.head(pooled))
    torch.testing.assert_close(vit(images), pooled)  # the module that was passed in is still whole


@pytest.mark.parametrize("adapter", POSITIONS)
@pytest.mark.parametrize("seed", range(3))
def test_every_trainable_parameter_of_both_eyes_gets_a_gradient(adapter, seed):
    torch.manual_seed(seed)
    model = ff.OUCoViT(small_vit(depth=3), targets=("q", "k", "v", "o"), adapter=adapter)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-3)
    for _ in range(2):
        _, gradients = outputs_and_gradients(model, *torch.randn(2, 2, 3, 32, 32))
        optimizer.step()
    assert all(any(part in name for part in ("lora", "adapter", "head")) for name in gradients)
    # The first axis is the eye of an adapter, and the target of LoRA on qkv.
    assert [name for name, gradient in gradients.items() if not all(part.any() for part in gradient)] == []


def test_columns_are_the_left_eyes_labels_then_the_rights():
    model = perturbed(ff.OUCoViT(small_vit(), num_continuous=2, num_binary=3))
    model.set_label_scale([26.0, 60.0], [2.0, 10.0])
    left, right = torch.randn(2, 3, 3, 32, 32)
    alone = [model.forward_eyes(images, torch.full((3,), eye)) for eye, images in enumerate((left, right))]
    mean, logit = model(left, right)
    torch.testing.assert_close((mean, logit), tuple(torch.cat(eyes, 1) for eyes in zip(*alone, strict=True)))
    assert (mean - torch.tensor([26, 60, 26, 60])).abs().max() < 25
    assert not torch.allclose(*model(left, left)[1].chunk(2, 1))


@pytest.mark.parametrize("position", ["ffn", "before_ffn"])
@pytest.mark.parametrize("targets", [("q", "v", "o"), ("k",), ("o",)])
@pytest.mark.parametrize("layer_scale", [None, 0.5])
def test_block_equals_timms_with_lora_merged(position, targets, layer_scale):
    plain = small_vit(init_values=layer_scale).blocks[0]
    block = perturbed(
        ff.nn.DualAdaptBlock(copy.deepcopy(plain), 3, targets, alpha=6, adapter=position, adapter_width=2)
    )
    with torch.no_grad():
        for i, name in enumerate(block.qkv_targets):
            plain.attn.qkv.weight.view(3, 24, 24)["qkv".index(name)] += 2 * block.lora_qkv.b[i] @ block.lora_qkv.a[i]
        if "o" in targets:
            plain.attn.proj.weight += 2 * block.lora_proj.b @ block.lora_proj.a
    x, eye = torch.randn(3, 5, 24), torch.tensor([1, 0, 1])
    hidden = x + plain.ls1(plain.attn(plain.norm1(x)))
    down, down_bias, up, up_bias = block.adapter.tensors()
    terms = [(h @ down[e].T + down_bias[e]).relu() @ up[e].T + up_bias[e] for h, e in zip(hidden, eye, strict=True)]
    adapted = hidden + 0.1 * torch.stack(terms)
    expected = adapted + plain.ls2(plain.mlp(plain.norm2(hidden if position == "ffn" else adapted)))
    torch.testing.assert_close(block(x, eye), expected)


def test_outputs_and_what_trains_stay_in_float32():
    images = torch.randn(2, 1, 3, 32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        assert {t.dtype for t in ff.OUCoViT(small_vit())(*images)} == {torch.float32}
    out, gradients = outputs_and_gradients(ff.OUCoViT(small_vit().bfloat16()), *images.bfloat16())
    assert {t.dtype for t in (out, *gradients.values())} == {torch.float32}


def test_saved_activations_shrink():
    images, variants = torch.randn(2, 8, 3, 32, 32), {}
    for name, memory, backend in [
        ("stock", "normal", "reference"),
        ("fused", "normal", "auto"),
        ("low", "low", "auto"),
    ]:
        model = ff.OUCoViT(small_vit(depth=4), memory=memory)
        step = torch.autocast("cpu", torch.bfloat16)(lambda model=model: model(*images))
        variants[name] = Variant(step, backend, list(model.parameters()))
    saved = {name: found["saved_mib"] for name, found in compare(variants, torch.device("cpu"), 0).items()}
    assert 3 * saved["low"] < saved["fused"] < saved["stock"]


@pytest.mark.parametrize("memory", ["normal", "low"])
@pytest.mark.parametrize("adapter", POSITIONS)
@pytest.mark.parametrize("options", [{}, {"init_values": 0.5, "drop_path_rate": 0.5}, {"global_pool": "avg"}])
def test_fused_blocks_match_their_layers(options, adapter, memory):
    vit, images = perturbed(small_vit(depth=3, **options)), torch.randn(2, 3, 3, 32, 32).double()
    model = perturbed(ff.OUCoViT(vit, 3, memory=memory, adapter=adapter, adapter_width=2)).double()
    by_layers = copy.deepcopy(model)
    for block in by_layers.blocks:
        block.mlp.register_forward_hook(lambda *_: None)
    assert op_calls(lambda: by_layers(*images))["vit_block"] == 0
    torch.testing.assert_close(outputs_and_gradients(model, *images), outputs_and_gradients(by_layers, *images))
    assert op_calls(lambda: model(*images))["vit_block"] == (0 if adapter == "before_ffn" else 3)


@pytest.mark.parametrize("name", ["blocks.1", "blocks.1.norm1", "blocks.1.mlp", "backbone.norm"])
def test_a_hook_sees_every_token(name):
    model, images, seen = perturbed(ff.OUCoViT(small_vit())), torch.randn(2, 1, 3, 32, 32), []
    expected = model(*images)
    model.get_submodule(name).register_forward_hook(lambda _, __, out: seen.append(out.shape))
    torch.testing.assert_close(model(*images), expected)
    assert seen == [(2, 17, 24)]


def test_merged_copy_predicts_the_same_with_no_lora_and_saves_nothing():
    vit, images = small_vit(), torch.randn(2, 3, 3, 32, 32)
    model = perturbed(ff.OUCoViT(vit, 4, ("k", "v", "o"), alpha=6, lora_dropout=0.5))
    before = copy.deepcopy((vit.state_dict(), model.state_dict()))
    merged = model.merged()
    torch.testing.assert_close((vit.state_dict(), model.state_dict()), before, rtol=0, atol=0)
    assert model.training
    assert not [name for name in merged.state_dict() if "lora" in name]
    with saved_bytes([]) as saved:
        out = merged(*images)
    assert saved == []
    torch.testing.assert_close(out, model.eval()(*images))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_compiles_once_for_any_batch(backend):
    torch.compiler.reset()
    model = perturbed(ff.OUCoViT(small_vit(), memory="low", lora_dropout=0.1))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    for patients, stance in ((5, "default"), (7, "fail_on_recompile")):
        images = [torch.randn(patients, 3, 32, 32) for _ in range(2)]
        with ff.use_backend(backend), torch.compiler.set_stance(stance):
            found, expected = (outputs_and_gradients(m, *images) for m in (compiled, model))
        torch.testing.assert_close([found[0], *found[1].values()], [expected[0], *expected[1].values()])


def test_one_eye_alone_gets_its_own_columns():
    model, (left, right) = perturbed(ff.OUCoViT(small_vit(), num_binary=2)), torch.randn(2, 3, 3, 32, 32)
    for both, only_left, only_right in zip(model(left, right), model(left, None), model(None, right), strict=True):
        nothing = torch.full_like(both.chunk(2, 1)[0], torch.nan)
        torch.testing.assert_close(only_left, torch.cat([both.chunk(2, 1)[0], nothing], 1), equal_nan=True)
        torch.testing.assert_close(only_right, torch.cat([nothing, both.chunk(2, 1)[1]], 1), equal_nan=True)
    with pytest.raises(InputError, match="at least one eye"):
        model(None, None)


def _distributed_step(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    interpreter.speed_up()
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    models = perturbed(ff.OUCoViT(small_vit(), memory="low")), ff.CdCL(small_cnn(), 2).eval()
    copula = ff.nn.CopulaLoss([1, 1], 0.3 + 0.7 * torch.eye(4))
    images, labels = torch.randn(4, 3, 32, 32), torch.eye(2).repeat(2, 1)
    losses = (
        lambda model, part: copula(*model(images[part], -images[part]), labels[part], labels[part]),
        lambda model, part: model(images[part]).square().mean(),
    )
    for model, loss in zip(models, losses, strict=True):
        trained = [p for p in model.parameters() if p.requires_grad]
        with ff.use_backend("reference"):
            whole = torch.autograd.grad(loss(model, slice(None)), trained)
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # the second step fails if a parameter went unused in the first
            model.zero_grad()
            with ff.use_backend("kernels" if os.environ.get("TRITON_INTERPRET") else "auto"):
                loss(wrapped, slice(rank, None, 2)).backward()
        torch.testing.assert_close([p.grad for p in trained], list(whole))
    distributed.destroy_process_group()


def test_two_ddp_processes_give_the_whole_batchs_gradients(tmp_path):
    torch.multiprocessing.spawn(_distributed_step, (tmp_path / "store",), nprocs=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backbone": small_cnn()}, "must be a timm VisionTransformer"),
        ({"targets": ("q", "mlp")}, "targets must be"),
        ({"rank": 0}, "rank must be"),
        ({"adapter": "everywhere"}, "adapter must be"),
        ({"num_continuous": 0, "num_binary": 0}, "needs a label"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        ff.OUCoViT(**{"backbone": small_vit()} | arguments)
