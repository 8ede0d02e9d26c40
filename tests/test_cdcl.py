import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fundusfast as ff
from fundusfast.errors import InputError
from fundusfast.reference.lap import windows
from tests.helpers import outputs_and_gradients, small_cnn


class GivenFeatures(nn.Module):
    num_features = 16

    def forward_features(self, features):
        return features


@pytest.mark.parametrize(
    ("size", "ratio", "expected"),
    [(16, 3, (5, 3, 1, 5)), (16, 4, (4, 2, 0, 7)), (21, 3, (7, 4, 1, 5)), (21, 4, (5, 3, 1, 7)), (10, 4, (3, 2, 1, 5))],
)
def test_pooling_windows(size, ratio, expected):
    assert windows(size, ratio) == expected


def test_tokens_are_row_major_and_count_the_padding():
    features = torch.randn(1, 2, 16, 21)
    tokens = ff.nn.LocalAveragePool(4)(features)
    torch.testing.assert_close(tokens[:, 0], features[..., :4, :4].sum((2, 3)) / 20)
    torch.testing.assert_close(tokens[:, 7 + 2], features[..., 2:6, 5:10].mean((2, 3)))


def test_authors_weights_give_the_methods_logits():
    """The head written out once more, over a state dict with the authors' names."""
    shapes = {"channel_att_fusion.norm": (16,), "channel_att_fusion.fc1": (2, 16), "channel_att_fusion.fc2": (1, 2)}
    for head in ("classifier_gap", "classifier_lap"):
        shapes |= {f"{head}.fc1": (128, 16), f"{head}.fc2": (3, 128)}
    block = {
        "mhsa.norm": (16,),
        "mhsa.qkv": (48, 16),
        "mhsa.proj": (16, 16),
        "mlp.norm": (16,),
        "mlp.fc1": (64, 16),
        "mlp.fc2": (16, 64),
    }
    shapes |= {f"mhsa.blocks.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    state = {f"{name}.weight": 0.3 * torch.randn(shape) for name, shape in shapes.items()}
    state |= {f"{name}.bias": torch.randn(shape[0]) for name, shape in shapes.items() if "qkv" not in name}

    def layer(name, x):
        weight, bias = state[f"{name}.weight"], state.get(f"{name}.bias")
        return F.layer_norm(x, (16,), weight, bias) if name.endswith("norm") else F.linear(x, weight, bias)

    features = torch.randn(2, 16, 16, 21)
    x = F.avg_pool2d(features, (4, 5), (2, 3), (0, 1)).flatten(2).mT
    for b in ("mhsa.blocks.0", "mhsa.blocks.1"):
        q, k, v = layer(f"{b}.mhsa.qkv", layer(f"{b}.mhsa.norm", x)).view(2, 49, 3, 8, 2).unbind(2)
        attention = (torch.einsum("bihd,bjhd->bhij", q, k) / 2**0.5).softmax(-1)
        x = x + layer(f"{b}.mhsa.proj", torch.einsum("bhij,bjhd->bihd", attention, v).flatten(2))
        x = x + layer(f"{b}.mlp.fc2", F.gelu(layer(f"{b}.mlp.fc1", layer(f"{b}.mlp.norm", x))))
    branches = {"classifier_gap": features.mean((2, 3)), "classifier_lap": x.mean(1)}
    logits = torch.stack([layer(f"{name}.fc2", F.gelu(layer(f"{name}.fc1", f))) for name, f in branches.items()])
    hidden = layer("channel_att_fusion.fc1", layer("channel_att_fusion.norm", torch.stack(list(branches.values()))))
    expected = (layer("channel_att_fusion.fc2", hidden.tanh()).softmax(0) * logits).sum(0)

    model = ff.CdCL(GivenFeatures(), 3).eval()
    model.load_state_dict(ff.models.from_cdcl_authors({f"module.{name}": t for name, t in state.items()}))
    torch.testing.assert_close(model(features), expected)


@pytest.mark.parametrize("ablation", [{}, {"scale_bias_correction": False}, {"global_branch": False}])
@pytest.mark.parametrize("backbone", ["test_efficientnet", "test_convnext"])
def test_every_parameter_trains(backbone, ablation):
    model = ff.CdCL(backbone, 3, pretrained=False, drop_path_rate=0, **ablation)
    logits, gradients = outputs_and_gradients(model, torch.randn(3, 3, 96, 128))
    assert logits.shape == (3, 3)
    assert [name for name, gradient in gradients.items() if not gradient.any()] == []


def test_averaged_flips_make_predictions_symmetric():
    model, images = ff.CdCL(small_cnn(), 2, average_flips=True).eval(), torch.randn(2, 3, 64, 96)
    averaged = model(images)
    torch.testing.assert_close(model(images.flip(3)), averaged)
    model.average_flips = False
    torch.testing.assert_close(sum(model(images.flip(axes)) for axes in ([], [2], [3], [2, 3])) / 4, averaged)


def test_low_memory_gives_the_same_step_and_statistics():
    found = []
    for memory in ("normal", "low"):
        torch.manual_seed(0)
        model = ff.CdCL(small_cnn(), 2, memory=memory)
        found.append((outputs_and_gradients(model, torch.randn(4, 3, 64, 64)), model.state_dict()))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("memory", ["normal", "low"])
def test_compiles_to_one_graph(memory):
    torch.compiler.reset()
    images, found = torch.randn(2, 3, 64, 64), []
    for compiled in (False, True):
        torch.manual_seed(0)
        model = ff.CdCL("test_efficientnet", 2, pretrained=False, memory=memory, drop_rate=0, drop_path_rate=0)
        if compiled:
            model.compile(fullgraph=True, backend="aot_eager")
        found.append((outputs_and_gradients(model, images), model.state_dict()))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_default_architecture_has_the_papers_sizes():
    with torch.device("meta"):
        model = ff.CdCL(pretrained=False)
        assert model.backbone.forward_features(torch.empty(2, 3, 512, 650)).shape == (2, 1536, 16, 21)
        assert model(torch.empty(2, 3, 512, 650)).shape == (2, 3)
    assert round(sum(p.numel() for p in model.correction.parameters()) / 1e6) == 57


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backbone": "no_such_net"}, "cannot load the backbone 'no_such_net'"),
        ({"backbone": nn.Linear(2, 2)}, "forward_features"),
        ({"backbone": GivenFeatures(), "memory": "low"}, "needs a timm"),
        ({"memory": "tiny"}, "memory must be"),
        ({"scale_bias_correction": False, "global_branch": False}, "or the global branch"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        ff.CdCL(**arguments)


def test_a_pruned_backbone_starts_in_training_mode():
    with torch.device("meta"):
        assert all(module.training for module in ff.CdCL(pretrained=False).modules())


@pytest.mark.parametrize("hooked", ["", "blocks", "blocks.1", "blocks.1.fc2", "blocks.0.qkv"])
def test_the_correction_keeps_its_results_and_calls_hooks(hooked):
    correction, tokens = ff.nn.ScaleBiasCorrection(16).double(), torch.randn(3, 5, 16).double()
    correction.get_submodule(hooked).register_forward_hook(lambda _, __, out: out.tanh())
    with ff.use_backend("reference"):
        expected = outputs_and_gradients(correction, tokens)
    torch.testing.assert_close(outputs_and_gradients(correction, tokens), expected)
