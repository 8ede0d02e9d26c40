"""Small models, trained on the kernels and on plain PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F

import fundusfast as ff
from fundusfast.training.method import Stage
from fundusfast.training.step import Step, Through
from fundusfast.training.team import Team
from tests.helpers import DEVICE, outputs_and_gradients, perturbed, small_efficientnet, small_vit


def curve(model, loss, backend, optimizer, steps=12):
    model, losses = copy.deepcopy(model).to(DEVICE), []
    optimizer = optimizer([p for p in model.parameters() if p.requires_grad])
    torch.manual_seed(1)
    with ff.use_backend(backend):
        for _ in range(steps):
            losses.append(loss(model))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("backend", ["kernels", "auto"])
def test_oucovit_has_the_same_loss_curve(backend):
    model = ff.OUCoViT(small_vit(), rank=4, lora_dropout=0.1, adapter_width=3)
    left, right = torch.randn(2, 3, 3, 32, 32, device=DEVICE)
    labels = torch.randn(3, 2, device=DEVICE), torch.tensor([[0, 1], [1, torch.nan], [0, 0]], device=DEVICE)
    copula = ff.nn.CopulaLoss([1.0, 0.8], 0.4 + 0.6 * torch.eye(4)).to(DEVICE)
    fused, plain = (
        curve(model, lambda m: copula(*m(left, right), *labels), name, lambda p: torch.optim.Adam(p, 1e-2))
        for name in (backend, "reference")
    )
    assert plain[-1] < 0.7 * plain[0]
    torch.testing.assert_close(fused, plain, rtol=1e-4, atol=0)


@pytest.mark.parametrize("backend", ["kernels", "auto"])
def test_cdcl_has_the_same_loss_curve(backend):
    model = ff.CdCL(small_efficientnet(["ds_r1_k3_s1_c8_se0.25", "ir_r1_k3_s2_e3_c16_se0.25"]), 2, ratio=2)
    images, labels = torch.randn(2, 3, 8, 16, device=DEVICE), torch.eye(2, device=DEVICE)
    fused, plain = (
        curve(
            model,
            lambda m: F.binary_cross_entropy_with_logits(m(images), labels),
            name,
            lambda p: torch.optim.SGD(p, 0.05, 0.9),
        )
        for name in (backend, "reference")
    )
    assert plain[-1] < 0.7 * plain[0]
    torch.testing.assert_close(fused, plain, rtol=1e-3, atol=0)


@pytest.mark.parametrize("memory", ["normal", "low"])
def test_oucovit_compiles_to_one_graph_with_inductor(memory):
    torch.compiler.reset()
    model = perturbed(ff.OUCoViT(small_vit(depth=1), rank=4, lora_dropout=0.1, memory=memory)).to(DEVICE)
    images = torch.randn(2, 3, 3, 32, 32, device=DEVICE)
    with ff.use_backend("kernels"):
        expected = outputs_and_gradients(model, *images)
        model.compile(fullgraph=True, options={"fallback_random": True})  # for eager mode's dropout masks
        torch.testing.assert_close(outputs_and_gradients(model, *images), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_graphed_step_has_the_same_loss_curve(backend):
    start, batches = perturbed(ff.OUCoViT(small_vit(embed_dim=32))), [4] * 6 + [3, 4, 4]
    copula, curves = ff.nn.CopulaLoss([1.0, 0.8], 0.4 + 0.6 * torch.eye(4)).to(DEVICE), []
    for graphed in (False, True):
        model = copy.deepcopy(start).to(DEVICE)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], fused=True)

        def loss(images, labels, _, model=model):
            return copula(*model(*images), *labels)

        step = Step(Stage("", 1, optimizer, None, None, loss), Through(model), Team(DEVICE), torch.float32, graphed)
        torch.manual_seed(1)
        draws = [(torch.randn(2, n, 3, 32, 32).to(DEVICE), torch.rand(2, n, 2).round().to(DEVICE)) for n in batches]
        with ff.use_backend(backend):
            curves.append([step(list(x), list(y), y.new_ones(1), 0.02 / n) for n, (x, y) in enumerate(draws, 1)])
    assert step.graphed.recording is not None
    torch.testing.assert_close(*curves, rtol=1e-4, atol=0)


def test_momentum_starts_from_zero_when_float16_overflows_in_the_first_step(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, 777))
    model = torch.nn.Linear(1, 1, bias=False, device=DEVICE)
    optimizer, start = torch.optim.SGD(model.parameters(), momentum=0.95, fused=True), model.weight.item()
    stage = Stage("", 1, optimizer, None, None, lambda images, *_: model(images[0]).float().sum())
    step, one = Step(stage, Through(model), Team(DEVICE), torch.float16, False), torch.ones(1, device=DEVICE)
    for _ in range(2):  # the first scale is past float16's range, and its half is within
        step([one], [], one, 0.25)
    assert model.weight.item() == pytest.approx(start - 0.25)


def test_eyes_stay_apart_under_checkpointing():
    """Two forward passes before one backward: a block that remembered the eye would recompute the wrong one."""
    found = []
    for memory in ("normal", "low"):
        torch.manual_seed(0)
        model = perturbed(ff.OUCoViT(small_vit(), rank=2, lora_dropout=0.1, memory=memory)).to(DEVICE)
        images = torch.randn(2, 3, 32, 32, device=DEVICE)
        with ff.use_backend("kernels"):
            means = [model.forward_eyes(images, torch.full((2,), eye, device=DEVICE))[0] for eye in (0, 1)]
        (means[0] - 2 * means[1]).sum().backward()  # outside the block, which the recomputation must not notice
        found.append([p.grad for p in model.parameters() if p.requires_grad])
    torch.testing.assert_close(*found, rtol=1e-6, atol=1e-7)
