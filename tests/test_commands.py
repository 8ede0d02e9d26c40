"""The commands, as a user runs them."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import fundusfast as ff
from fundusfast.data.loader import has_dali
from fundusfast.data.synthetic import draw_both_eyes, draw_diseases
from fundusfast.errors import InputError
from fundusfast.training.run import train
from tests.commands import CDCL, OUCOVIT, assert_same_metrics, read, run


@pytest.fixture(scope="module")
def eyes(tmp_path_factory):
    """Some patients have one eye, and some labels are missing."""
    path = draw_both_eyes(tmp_path_factory.mktemp("eyes"), 90)
    table = read(path).drop(index=[0, 13, 50])
    table.loc[[5, 20], "AL"] = None
    table.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def fields(tmp_path_factory):
    return [draw_diseases(tmp_path_factory.mktemp("field"), 25, wide) for wide in (True, False)]


@pytest.fixture(scope="module")
def trained(eyes, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert run("train", "oucovit", eyes, *OUCOVIT, "--out", out) == 0
    return out


def test_oucovit_run_folder(trained):
    config, metrics = read(trained / "config.json"), read(trained / "metrics.json")
    splits, predictions = read(trained / "splits.csv"), read(trained / "predictions.csv")
    assert [epoch["stage"] for epoch in metrics["history"]] == ["warm-up", "copula"]
    assert (np.shape(config["sigma"]), np.shape(config["gamma"])) == ((2,), (4, 4))
    assert list(predictions) == ["image", "patient", "eye", "AL", "HM"]
    assert predictions["image"].tolist() == splits["image"][splits["split"] == "test"].tolist()
    assert predictions["AL"].between(20, 30).all()
    assert splits.groupby("patient")["split"].nunique().max() == 1
    assert str(trained.parent) not in json.dumps([config, metrics])


def test_metrics_are_those_of_the_predictions(trained, eyes):
    test = read(trained / "metrics.json")["test"]
    both = read(trained / "predictions.csv").merge(read(eyes), on="image", suffixes=("", "_true"))
    assert test["AL"]["mae"] == pytest.approx((both["AL"] - both["AL_true"]).abs().mean(), rel=1e-4)
    sick, well = (both["HM"][both["HM_true"] == label].to_numpy() for label in (1, 0))
    assert test["HM"]["auc"] == pytest.approx((sick[:, None] > well).mean(), abs=0.01)
    assert test["HM"]["ce"] == pytest.approx(-np.log([*sick, *(1 - well)]).mean(), rel=1e-4)


def test_evaluate_leaves_out_the_patients_that_the_run_saw(trained, eyes, capsys):
    assert run("evaluate", trained, eyes, "--json") == 0
    assert_same_metrics(json.loads(capsys.readouterr().out), read(trained / "metrics.json")["test"], rtol=1e-4)
    assert run("evaluate", trained, eyes, "--split", "all") == 0
    assert "177" in capsys.readouterr().out


def test_predict_from_a_manifest_or_files(trained, eyes, tmp_path):
    assert run("predict", trained, eyes, "--out", tmp_path / "all.csv") == 0
    everything, test = (read(path).set_index("image") for path in (tmp_path / "all.csv", trained / "predictions.csv"))
    pd.testing.assert_frame_equal(everything.loc[test.index, test.columns], test, rtol=1e-4)
    image = "images/0003_right.jpg"
    assert "needs each image's eye" in run("predict", trained, eyes.parent / image, "--out", tmp_path / "one.csv")
    assert run("predict", trained, eyes.parent / image, "--eye", "OD", "--out", tmp_path / "one.csv") == 0
    assert read(tmp_path / "one.csv")["AL"].item() == pytest.approx(everything["AL"][image], rel=1e-5)
    assert "already exists" in run("predict", trained, eyes, "--out", tmp_path / "one.csv")


def test_predict_adds_intervals_and_the_chances_for_both_eyes(trained, eyes, tmp_path):
    assert run("predict", trained, eyes, "--out", tmp_path / "p.csv") == 0
    table, joint = read(tmp_path / "p.csv"), read(trained / "config.json")["joint"]
    assert np.shape(joint["gamma_se"]) == (4, 4)
    sigma = np.where(table["eye"] == "left", *joint["sigma"])
    assert np.allclose(table["AL_upper"] - table["AL"], 1.6449 * sigma, rtol=1e-3)
    patients = table.groupby("patient")["HM"]
    paired = patients.transform("size") == 2
    assert table["HM_either"].notna().equals(paired)
    assert np.allclose((table["HM_either"] + table["HM_both"])[paired], patients.transform("sum")[paired], atol=1e-5)

    test = read(trained / "predictions.csv")[["image"]].merge(table).merge(read(eyes).dropna(), on="image")
    inside = test["AL_y"].between(test["AL_lower"], test["AL_upper"])
    assert read(trained / "metrics.json")["test"]["AL"]["coverage"] == pytest.approx(inside.mean())


def test_predict_conditions_only_on_what_it_is_told_to(trained, eyes, tmp_path):
    table = read(eyes).sample(frac=1, random_state=0, ignore_index=True)
    table["image"] = [eyes.parent / image for image in table["image"]]
    table.loc[table["eye"] == "right", "AL"] = None
    table.to_csv(tmp_path / "left.csv", index=False)
    for name, options in {"plain": (), "given": ("--given", "al")}.items():
        assert run("predict", trained, tmp_path / "left.csv", *options, "--out", tmp_path / f"{name}.csv") == 0
    plain, given, joint = read(tmp_path / "plain.csv"), read(tmp_path / "given.csv"), ff.load(trained).config.joint
    surprise = (table["AL"] - plain["AL"]).groupby(table["patient"]).transform("sum")
    slope = joint["gamma"][0][1] * joint["sigma"][1] / joint["sigma"][0]
    assert np.allclose(given["AL"], table["AL"].fillna(plain["AL"] + slope * surprise), atol=1e-4)
    assert "names 'age'" in run("predict", trained, eyes, "--given", "age", "--out", tmp_path / "no.csv")


def test_images_without_a_patient_are_not_paired(trained, eyes, tmp_path):
    read(eyes).drop(columns="patient").to_csv(eyes.with_name("anonymous.csv"), index=False)
    assert run("predict", trained, eyes.with_name("anonymous.csv"), "--out", tmp_path / "p.csv") == 0
    assert read(tmp_path / "p.csv")[["AL_lower", "HM_both"]].count().tolist() == [177, 0]


def test_a_seed_decides_the_run(trained, eyes, tmp_path):
    assert run("train", "oucovit", eyes, *OUCOVIT, "--out", tmp_path) == 0
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), load_file(trained / "model.safetensors"))


def test_memory_modes_train_alike(eyes, tmp_path):
    """In float32, where a low-memory block keeps its input as it is."""
    for mode in ("normal", "low"):
        options = "--precision", "fp32", "--memory", mode, "--out", tmp_path / mode
        assert run("train", "oucovit", eyes, *OUCOVIT, *options) == 0
    torch.testing.assert_close(*(load_file(tmp_path / mode / "model.safetensors") for mode in ("normal", "low")))


@pytest.mark.parametrize(
    "options",
    [
        ("--copula", "none", "--adapter", "none", "--backend", "reference"),
        ("--copula", "paper", "--adapter", "before_fc", "--precision", "fp16", "--targets", "k"),
        ("--binary", "", "--adapter", "after_embedding", "--loader", "dali" if has_dali() else "torch"),
    ],
)
def test_oucovit_ablations(eyes, tmp_path, options):
    labels = OUCOVIT[:2] + OUCOVIT[4:] if "--binary" in options else OUCOVIT
    assert run("train", "oucovit", eyes, *labels, *options, "--out", tmp_path) == 0
    model = ff.load(tmp_path)
    assert not model.training
    assert (model.config.gamma is None) == (options[1] == "none")
    assert all(block.adapter is None for block in model.blocks)


@pytest.mark.parametrize(
    "options",
    [
        ("--loader", "dali" if has_dali() else "torch"),
        ("--no-scale-bias-correction", "--rotation", 20, "--no-flip", "--crop", 0.3, "--jitter", 0),
        ("--no-global-branch", "--average-flips", "--ema", 0.9),
        None,
    ],
)
def test_cdcl_and_its_ablations(fields, tmp_path, options):
    options = () if options is None else ("--source", fields[1], *options)
    assert run("train", "cdcl", fields[0], *CDCL, *options, "--out", tmp_path / "run") == 0
    assert set(read(tmp_path / "run" / "metrics.json")["test"]) == {"DR", "AMD"}
    assert run("predict", tmp_path / "run", fields[1].parent, "--out", tmp_path / "p.csv") == 0
    assert read(tmp_path / "p.csv")["DR"].between(0, 1).sum() == 50


def test_held_out_patients_never_enter_through_the_source(fields, tmp_path, capsys):
    assert run("train", "cdcl", fields[0], *CDCL, "--source", fields[0], "--out", tmp_path) == 0
    assert "Left out 20 source images" in capsys.readouterr().err


def test_an_existing_run_is_never_touched(trained, eyes):
    before = {path.name: path.read_bytes() for path in trained.iterdir()}
    assert "already exists" in run("train", "oucovit", eyes, *OUCOVIT, "--out", trained)
    assert {path.name: path.read_bytes() for path in trained.iterdir()} == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--binary", "glaucoma"), "no column 'glaucoma'"),
        (("--image-size", "big"), "--image-size must be"),
        (("--image-size", "32x40"), "leave out the last 8 of 40; give an `--image-size` that 16 divides, such as 48"),
        (("--epochs", 0), "epochs must be at least 1"),
        (("--crop", 1), "crop must be from 0 to 0.9"),
        (("--lr", "nan"), "lr must be above 0"),
        (("--backbone", "vit_nonesuch"), "cannot load the backbone"),
        (("--backbone", "resnet18"), "backbone 'resnet18'"),
        (("--device", "cuda:99"), "no device cuda:99"),
        (("--lr", 1e30), "not finite"),
    ],
)
def test_a_failed_run_says_why_and_leaves_its_folder_free(eyes, tmp_path, options, message):
    assert message in run("train", "oucovit", eyes, *OUCOVIT, *options, "--out", tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_stored_run_whose_size_is_no_multiple_of_the_patch_still_opens(eyes, tmp_path, monkeypatch):
    command = "train", "oucovit", eyes, *OUCOVIT, "--backbone", "vit_tiny_patch16_224", "--image-size", 20
    command += "--out", tmp_path
    with monkeypatch.context() as patch:
        patch.setattr("fundusfast.training.oucovit._require_whole_patches", lambda _: None)
        assert run(*command) == 0
    assert run(*command, "--resume") == run("evaluate", tmp_path, eyes) == 0


def test_too_few_patients_for_the_copula_are_refused_before_training(tmp_path):
    command = "train", "oucovit", draw_both_eyes(tmp_path, 15), *OUCOVIT, "--out", tmp_path / "run"
    assert "--copula none" in run(*command)
    assert not (tmp_path / "run").exists()
    assert run(*command, "--copula", "none") == 0
    assert ff.load(tmp_path / "run").config.joint is None


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "config.json",
            lambda text: text.replace(b'"format_version": 2', b'"format_version": 99'),
            "format version 99",
        ),
        ("config.json", lambda text: text[:50], "is damaged"),
        ("config.json", lambda text: text.replace(b'"rank": 8', b'"rank": 4'), "size mismatch"),
        ("model.safetensors", lambda data: data[:1000], "cannot load"),
    ],
)
def test_a_damaged_run_folder_is_refused(trained, tmp_path, name, change, message):
    shutil.copytree(trained, tmp_path / "run")
    (tmp_path / "run" / name).write_bytes(change((trained / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        ff.load(tmp_path / "run")


def stored_run(fixture, folder):
    """A run folder from a fixture's config and key list. The weights are a formula, to keep the fixture small."""
    (folder / "config.json").write_text(json.dumps(fixture["config"]))
    weights = {}
    for i, (name, shape) in enumerate(fixture["shapes"].items()):
        wave = 0.1 * torch.sin(i + torch.arange(int(np.prod(shape))).double() ** 1.5).float().view(shape)
        weights[name] = wave + (len(shape) == 1 and name.endswith(("weight", "running_var", "std")))
    save_file(weights, folder / "model.safetensors")
    model, images = ff.load(folder), torch.linspace(-2, 2, 3 * 32 * 48).view(1, 3, 32, 48)
    return model(images) if fixture["config"]["method"] == "cdcl" else torch.cat(model(images, -images), 1)


@pytest.mark.parametrize("path", sorted((Path(__file__).parent / "fixtures").glob("*.json")), ids=lambda p: p.stem)
def test_released_formats_still_open(path, tmp_path):
    torch.testing.assert_close(stored_run(read(path), tmp_path), torch.tensor(read(path)["outputs"]))


def test_a_run_of_format_1_keeps_its_preprocessing_and_what_it_saw(tmp_path, capsys):
    stored_run(read(Path(__file__).parent / "fixtures" / "format1-cdcl.json"), tmp_path)
    preprocessing = ff.load(tmp_path).config.preprocessing
    assert not preprocessing.crop_margins
    assert not preprocessing.prescale
    manifest = draw_diseases(tmp_path / "set", 3, wide=True)
    digest = hashlib.sha256((tmp_path / "set/images/0000_left.jpg").read_bytes()).hexdigest()[:32]
    (tmp_path / "splits.csv").write_text(f"image,patient,split,digest\nx.jpg,9,train,{digest}\n")
    assert run("evaluate", tmp_path, manifest) == 0
    assert "Left out 2 images" in capsys.readouterr().err


def test_doctor_names_each_backend_and_why(capsys):
    assert run("doctor", "--device", "cpu") == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert all(
        " ok " in lines[op]
        for op in ("lap_flatten", "lora_qkv", "lora_proj_adapter", "vit_block", "mbconv", "log_ndtr2", "copula_nll")
    )
    assert "PyTorch" in lines["lap_flatten"]
    assert "Triton" in lines["lap_flatten"]
    assert "C++" in lines["copula_nll"]


def test_bench_times_and_counts_a_step(capsys):
    assert run("bench", "--size", "tiny", "--parts", "step,counts", "--no-compile", "--seconds", 0) == 0
    timed, *counted = capsys.readouterr().out.split("Counted, not measured")
    assert all("fundusfast, low memory" in table and "peak MiB" in table for table in (timed, *counted))
    assert ("timm + PEFT" in timed, "CdCL" in timed, len(counted)) == (True, True, 2)
    assert "--models must be" in run("bench", "--models", "resnet")
    assert "--parts must be" in run("bench", "--parts", "everything")


def test_refit_changes_the_weights_but_not_what_val_measured(trained, eyes, tmp_path):
    assert run("train", "oucovit", eyes, *OUCOVIT, "--refit", "--out", tmp_path) == 0
    plain, refitted = (read(folder / "metrics.json") for folder in (trained, tmp_path))
    assert [epoch["stage"] for epoch in refitted["history"][2:]] == ["refit warm-up", "refit copula"]
    assert refitted["val"] == plain["val"]
    assert refitted["test"] != plain["test"]
    assert read(tmp_path / "config.json")["joint"] == read(trained / "config.json")["joint"]
    assert read(tmp_path / "splits.csv").equals(read(trained / "splits.csv"))


def test_cuda_graph_keeps_the_results(trained, eyes, tmp_path):
    assert run("train", "oucovit", eyes, *OUCOVIT, "--cuda-graph", "--out", tmp_path) == 0
    found, expected = (read(folder / "predictions.csv")["AL"] for folder in (tmp_path, trained))
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_demo_fails_if_its_models_learn_nothing(capsys, monkeypatch):
    def idle(settings):
        once = {name: 1 for name in ("epochs", "warmup_epochs") if hasattr(settings, name)}
        return train(replace(settings, lr=1e-9, **once))

    monkeypatch.setattr("fundusfast.training.demo.train", idle)
    monkeypatch.setattr("fundusfast.cli.demo.bench", lambda **_: None)
    assert run("demo") == 1
    assert "did not clearly beat" in capsys.readouterr().out


@pytest.mark.slow
def test_demo_beats_the_constant_predictor(capsys):
    assert run("demo") == 0
    assert "speed-up" in capsys.readouterr().out
