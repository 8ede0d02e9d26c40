"""Weights in and out: files, transformers, MAE, PEFT, the CdCL authors', and a run's base."""

import argparse
import json
import os
import shutil

import numpy as np
import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import fundusfast as ff
from fundusfast.data.images import read_image
from fundusfast.data.synthetic import draw_both_eyes, draw_diseases
from fundusfast.errors import InputError
from fundusfast.models import create_backbone, load_peft, save_peft
from tests.commands import CDCL, OUCOVIT, read, run

IMAGES, EYES = torch.linspace(-2, 2, 2 * 3 * 32 * 32).view(2, 3, 32, 32).sin(), torch.tensor([0, 1])
SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 70}
TRAIN = [option for option in OUCOVIT if option != "--no-pretrained"]


def shaken(model, part=""):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if part in name:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def hugging_face_vit(folder, kind=transformers.ViTModel, **options):
    model = shaken(kind(kind.config_class(**SIZES, image_size=32, patch_size=8, **options)))
    model.save_pretrained(folder)
    return model


def timm_vit(path=None, **options):
    model = shaken(timm.create_model("test_vit", img_size=32, **options))
    if path:
        save_file(model.state_dict(), path)
    return model


def features(model):
    return model.eval().forward_features(IMAGES, EYES)


@pytest.fixture(scope="module")
def eyes(tmp_path_factory):
    return draw_both_eyes(tmp_path_factory.mktemp("eyes"), 15)


@pytest.mark.parametrize("kind", [transformers.ViTModel, transformers.ViTForImageClassification])
@pytest.mark.parametrize("options", [{}, {"qkv_bias": False, "layer_norm_eps": 1e-2}])
def test_transformers_weights_give_their_features(tmp_path, kind, options):
    theirs = hugging_face_vit(tmp_path, kind, **options).base_model
    ours = ff.OUCoViT(str(tmp_path))
    torch.testing.assert_close(features(ours), theirs(IMAGES).last_hidden_state)
    assert ours.backbone.pretrained_cfg["mean"] == (0.5, 0.5, 0.5)


def test_transformers_states_its_own_normalisation_and_other_models_are_refused(tmp_path):
    hugging_face_vit(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0.1, 0.2, 0.3], "image_std": [1, 2, 3]}')
    assert create_backbone(str(tmp_path)).pretrained_cfg["std"] == (1, 2, 3)
    config = read(tmp_path / "config.json")
    for change, message in [({"model_type": "deit"}, "'deit'"), ({"hidden_act": "relu"}, "relu")]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(InputError, match=message):
            create_backbone(str(tmp_path))


@pytest.mark.parametrize("size", [(32, 32), (64, 48), (16, 64)])
def test_a_files_position_embedding_is_resized_as_timm_does(tmp_path, size):
    timm_vit(tmp_path / "w.safetensors")
    ours = create_backbone("test_vit", weights=tmp_path / "w.safetensors", img_size=size)
    stored = load_file(tmp_path / "w.safetensors")["pos_embed"]
    grid = F.interpolate(stored[:, 1:].mT.unflatten(2, (2, 2)), [s // 16 for s in size], mode="bicubic", antialias=True)
    torch.testing.assert_close(ours.pos_embed, torch.cat([stored[:, :1], grid.flatten(2).mT], 1))


@pytest.mark.parametrize("fine_tuned", [False, True])
def test_an_mae_checkpoint(tmp_path, fine_tuned):
    theirs = timm_vit(global_pool="avg" if fine_tuned else "token")
    decoder = {} if fine_tuned else {"mask_token": torch.ones(1, 1, 8), "decoder_embed.weight": torch.ones(8, 64)}
    checkpoint = {"model": theirs.state_dict() | decoder, "epoch": 799, "args": argparse.Namespace(lr=1e-3)}
    torch.save(checkpoint, tmp_path / "mae.pth")
    ours = create_backbone("test_vit", weights=tmp_path / "mae.pth", img_size=32).eval()
    torch.testing.assert_close(ours(IMAGES), theirs.forward_head(theirs.forward_features(IMAGES), pre_logits=True))
    assert ours.pretrained_cfg["mean"] == timm.data.IMAGENET_DEFAULT_MEAN


def test_a_file_that_does_not_fit_lists_its_keys(tmp_path):
    state = timm_vit().state_dict() | {"extra": torch.ones(1), "norm.bias": torch.ones(3)}
    del state["blocks.1.mlp.fc1.weight"]
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"(?s)missing.*blocks.1.mlp.fc1.weight.*extra.*norm.bias is \(3,\)"):
        ff.OUCoViT("test_vit", weights=tmp_path / "w.pt")
    with pytest.raises(InputError, match="missing"):
        ff.CdCL("test_efficientnet", weights=tmp_path / "w.pt")


def test_no_code_in_a_file_is_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": timm_vit().state_dict(), "args": Payload()}, tmp_path / "w.pth")
    with pytest.raises(InputError, match="could run code"):
        create_backbone("test_vit", weights=tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True}, {"rank_pattern": {"proj": 2}, "alpha_pattern": {"qkv": 3}}]
)
def test_a_peft_adapter_on_timm(tmp_path, options):
    config = peft.LoraConfig(
        r=4, lora_alpha=12, target_modules=r".*attn\.(qkv|proj)", modules_to_save=["head"], **options
    )
    theirs = shaken(peft.get_peft_model(timm_vit(tmp_path / "w.safetensors"), config), "lora_")
    theirs.save_pretrained(tmp_path / "adapter")
    base = {"weights": tmp_path / "w.safetensors", "image_size": 32}
    load_peft(ours := ff.OUCoViT("test_vit", 6, "qkvo", alpha=3, **base), tmp_path / "adapter")
    torch.testing.assert_close(features(ours), theirs.forward_features(IMAGES), atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="needs rank 4 and targets k,o,q,v"):
        load_peft(ff.OUCoViT("test_vit", **base), tmp_path / "adapter")


def test_a_peft_adapter_on_transformers(tmp_path):
    theirs = hugging_face_vit(tmp_path, transformers.ViTForImageClassification)
    theirs = shaken(peft.get_peft_model(theirs, peft.LoraConfig(target_modules=["q_proj", "v_proj"])), "lora_")
    theirs.save_pretrained(tmp_path / "adapter")
    load_peft(ours := ff.OUCoViT(str(tmp_path)), tmp_path / "adapter")
    torch.testing.assert_close(features(ours), theirs.vit(IMAGES).last_hidden_state, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "key"), [({"target_modules": ["qkv", "fc1"]}, "fc1"), ({"use_dora": True}, "magnitude")]
)
def test_more_than_lora_on_attention_is_refused(tmp_path, options, key):
    config = peft.LoraConfig(**{"target_modules": ["qkv"]} | options)
    shaken(peft.get_peft_model(timm_vit(), config), "lora_").save_pretrained(tmp_path)
    with pytest.raises(InputError, match=key):
        load_peft(ff.OUCoViT("test_vit", 8, "qkv", pretrained=False), tmp_path)


@pytest.mark.parametrize("on_transformers", [False, True])
def test_peft_loads_our_lora_and_so_do_we(tmp_path, on_transformers):
    base = hugging_face_vit(tmp_path) if on_transformers else timm_vit(tmp_path / "w.safetensors")
    source = {"backbone": "test_vit", "weights": tmp_path / "w.safetensors", "image_size": 32}
    source = {"backbone": str(tmp_path)} if on_transformers else source
    ours, again = shaken(ff.OUCoViT(**source, rank=4, alpha=6), "lora_"), ff.OUCoViT(**source, rank=4)
    save_peft(ours, tmp_path / "adapter", transformers=on_transformers)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    expected = theirs(IMAGES).last_hidden_state if on_transformers else theirs.forward_features(IMAGES)
    load_peft(again, tmp_path / "adapter")
    for model in (ours, again):
        torch.testing.assert_close(features(model), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("on_transformers", [False, True])
def test_a_run_stores_what_it_trained_and_refuses_another_base(eyes, tmp_path, on_transformers):
    base, other = (tmp_path / f"{name}{'' if on_transformers else '.safetensors'}" for name in ("base", "other"))
    for path in (base, other):
        (hugging_face_vit if on_transformers else timm_vit)(path)
    out, options = tmp_path / "run", ("--backbone" if on_transformers else "--weights", base, "--copula", "none")
    assert run("train", "oucovit", eyes, *TRAIN, *options, "--out", out) == 0
    assert not [key for key in load_file(out / "model.safetensors") if ".mlp." in key or ".attn." in key]
    assert not [path.name for path in out.glob("*.json") if str(tmp_path) in path.read_text()]
    expected = read(out / "predictions.csv").set_index("image")

    def agrees(model, **options):
        found = ff.Predictor(model, **options)(eyes).set_index("image").loc[expected.index, ["AL", "HM"]]
        return np.allclose(found, expected[["AL", "HM"]], rtol=1e-5)

    assert agrees(out)
    assert run("export", out, "--format", "self-contained", "--out", tmp_path / "whole") == 0
    assert run("export", out, "--format", "peft", "--out", tmp_path / "lora") == 0
    assert run("train", "oucovit", eyes, *TRAIN, *options, "--peft", tmp_path / "lora", "--out", tmp_path / "on") == 0
    assert not read(tmp_path / "on" / "predictions.csv").set_index("image").equals(expected)
    moved = shutil.move(base, base.with_stem("moved"))
    assert "`--base`" in run("predict", out, eyes, "--out", tmp_path / "p.csv")
    assert "has other weights" in run("predict", out, eyes, "--base", other, "--out", tmp_path / "p.csv")
    assert agrees(out, base=moved)
    assert agrees(tmp_path / "whole")
    assert {path.name for path in (tmp_path / "whole").iterdir()} == {"config.json", "model.safetensors"}


def test_a_run_names_timms_weights_with_their_tag(eyes, tmp_path, monkeypatch):
    published = timm.create_model("test_vit").state_dict()
    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", lambda *_, **__: dict(published))
    assert run("train", "oucovit", eyes, *TRAIN, "--copula", "none", "--out", tmp_path) == 0
    assert ff.load(tmp_path).config.base["name"] == "test_vit.r160_in1k"
    published["norm.bias"] = published["norm.bias"] + 1e-6
    with pytest.raises(InputError, match="has other weights"):
        ff.load(tmp_path)


def test_the_cdcl_authors_checkpoint_comes_with_its_preprocessing(tmp_path):
    model = shaken(ff.CdCL("test_efficientnet", 2, pretrained=False))
    names = {"head.heads.0": "classifier_gap", "head.heads.1": "classifier_lap", "head": "channel_att_fusion"}
    for i in (0, 1):
        layers = {"norm1": "mhsa.norm", "qkv": "mhsa.qkv", "proj": "mhsa.proj", "norm2": "mlp.norm", "fc": "mlp.fc"}
        names |= {f"correction.blocks.{i}.{ours}": f"mhsa.blocks.{i}.{theirs}" for ours, theirs in layers.items()}
    state = {"backbone.classifier.bias": torch.ones(1000), "channel_att_fusion.fc2.bias": torch.ones(1)}
    for key, tensor in model.state_dict().items():
        state[next((key.replace(old, new, 1) for old, new in names.items() if key.startswith(old)), key)] = tensor
    torch.save(state, checkpoint := tmp_path / "cdcl.pkl")
    options = "--backbone", "test_efficientnet", "--image-size", "32x48", "--out", tmp_path / "run"
    assert "size mismatch" in run("import-cdcl", checkpoint, *options)
    assert run("import-cdcl", checkpoint, "--labels", "DR,AMD", *options) == 0

    pixels = np.random.default_rng(0).integers(0, 256, (150, 130, 3), np.uint8)
    pixels[:40] = 0
    Image.fromarray(pixels).save(tmp_path / "x.png")
    stretched = F.interpolate(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255, (32, 48), mode="bilinear")
    canvas = read_image(str(tmp_path / "x.png"), ff.load(tmp_path / "run").config.preprocessing)
    assert np.abs(canvas - 255 * stretched[0].permute(1, 2, 0).numpy()).max() <= 1.001
    found = ff.Predictor(tmp_path / "run")(tmp_path / "x.png")[["DR", "AMD"]]
    with torch.no_grad():  # as in a predictor, the norms then fold into the convolutions
        np.testing.assert_allclose(found, model(torch.from_numpy(canvas).permute(2, 0, 1)[None] / 255).sigmoid(), 1e-5)

    manifest = draw_diseases(tmp_path / "set", 15, wide=True)
    assert run("train", "cdcl", manifest, *CDCL, "--weights", checkpoint, "--lr", 1e-9, "--out", tmp_path / "on") == 0
    tuned = ff.load(tmp_path / "on")
    assert tuned.config.preprocessing == ff.load(tmp_path / "run").config.preprocessing
    torch.testing.assert_close(tuned.head.fc1.weight, model.head.fc1.weight)
