"""Exports, and prediction from them and from run folders."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fundusfast as ff
from fundusfast.data.images import read_image
from fundusfast.data.manifest import manifest_of_images
from fundusfast.data.patients import pair_eyes
from fundusfast.data.synthetic import draw_both_eyes, draw_diseases
from fundusfast.deploy import fidelity, graph, predictor
from fundusfast.deploy.export import _choose
from fundusfast.deploy.inputs import Inputs
from fundusfast.errors import InputError
from fundusfast.training.config import read_config
from tests.commands import CDCL, OUCOVIT, assert_same_metrics, read, run
from tests.helpers import perturbed, small_efficientnet, small_vit


@pytest.fixture(scope="module")
def eyes(tmp_path_factory):
    return draw_both_eyes(tmp_path_factory.mktemp("eyes"), 60)


@pytest.fixture(scope="module")
def trained(eyes, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert run("train", "oucovit", eyes, *OUCOVIT, "--lr", 1e-2, "--out", out) == 0
    return out


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("export") / "model.onnx"
    assert run("export", trained, "--out", out) == 0
    assert list(out.parent.iterdir()) == [out]
    return out


@pytest.fixture
def traced_already(exported, monkeypatch):
    """Tracing takes most of an export's time."""
    monkeypatch.setattr(graph, "to_onnx", lambda *_: onnx.load(exported))


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found, expected, rtol=1e-5, atol=1e-5)


def test_an_export_predicts_and_scores_as_its_run_does(trained, exported, eyes, capsys):
    for options in ({}, {"given": ["HM"], "level": 0.5}):
        assert_same(ff.Predictor(exported, batch_size=7)(eyes, **options), ff.Predictor(trained)(eyes, **options))
    assert "`--split all` scores every row, even those that it trained on" in run("evaluate", exported, eyes)
    assert "no split column. With no `--split`" in run("evaluate", trained, eyes, "--split", "test")
    scores = []
    for model in (trained, exported):
        capsys.readouterr()
        assert run("evaluate", model, eyes, "--split", "all", "--json") == 0
        scores.append(json.loads(capsys.readouterr().out))
    assert_same_metrics(*scores, rtol=1e-4)


def test_the_file_serves_onnx_runtime_alone(trained, exported, eyes):
    onnx.checker.check_model(exported, full_check=True)
    session, config = onnxruntime.InferenceSession(exported), read_config(trained)
    stored = json.loads(session.get_modelmeta().custom_metadata_map["fundusfast.config"])
    assert (stored["binary"], stored["gamma"], stored["thresholds"]) == (["HM"], config.gamma, config.thresholds)
    image = eyes.parent / "images/0001_left.jpg"
    canvases = np.stack([read_image(str(image), config.preprocessing)] * 2)
    (found,) = session.run(["prediction"], {"image": canvases, "eye": np.array([0, 1])})
    expected = [ff.Predictor(trained)(image, eye=eye)[["AL", "HM"]].iloc[0] for eye in ("left", "right")]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert abs(found[0, 0] - found[1, 0]) > 1e-3
    assert not [
        path for path in (trained.parent, sys.prefix, ff.__path__[0]) if str(path).encode() in exported.read_bytes()
    ]


def test_prediction_from_an_export_needs_no_torch(exported, eyes, tmp_path):
    absent = ("torch", "timm", "onnx", "safetensors", "sklearn", "matplotlib")
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from fundusfast.cli.main import main; main()"
    command = [sys.executable, "-c", script, "predict", exported, eyes, "--max-memory", "1GiB"]
    subprocess.run([*command, "--out", tmp_path / "p.csv"], check=True, cwd=Path(__file__).parent.parent)
    assert read(tmp_path / "p.csv")[["AL_lower", "HM_both"]].count().tolist() == [120, 120]
    scored = subprocess.run(
        [*command[:3], "evaluate", exported, eyes, "--split", "all"], capture_output=True, text=True
    )
    assert scored.stderr.startswith("Error: this command needs a package")
    assert "sklearn" in scored.stderr


def test_one_eye_or_both(exported, eyes, tmp_path):
    model, (left, right) = ff.Predictor(exported), sorted(eyes.parent.glob("images/0002*"))
    expected = model(eyes).iloc[4:6, 2:].reset_index(drop=True)
    assert_same(model(left=left, right=right).iloc[:, 2:], expected)
    assert_same(model(right=right)[["AL", "HM"]], expected[["AL", "HM"]][1:].reset_index(drop=True))
    assert "needs each image's eye" in run("predict", exported, left, "--out", tmp_path / "p.csv")
    assert "both eyes" in run("predict", exported, "--left", left, "--right", left, "--out", tmp_path / "p.csv")
    assert "written as CSV" in run("predict", exported, eyes, "--out", tmp_path / "p.xlsx")
    assert "is not a run folder" in run("predict", eyes.parent, exported, "--out", tmp_path / "p.csv")
    assert "run folder" in run("predict", exported, eyes, "--saliency", "--out", tmp_path / "p.csv")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("model", ["trained", "exported"])
def test_a_bad_file_gets_a_row_and_the_rest_go_on(model, eyes, tmp_path, request):
    model, table = request.getfixturevalue(model), read(eyes).head(10)
    table["image"] = [str(eyes.parent / image) for image in table["image"]]
    (tmp_path / "cut.jpg").write_bytes(Path(table["image"][0]).read_bytes()[:900])
    Image.new("RGB", (64, 64)).save(tmp_path / "black.png")
    table.loc[[0, 2, 3], "image"] = ["cut.jpg", "=gone.jpg", "black.png"]
    table.to_csv(tmp_path / "m.csv", index=False)
    assert run("predict", model, tmp_path / "m.csv", "--batch-size", 2, "--out", tmp_path / "p.csv") == 3
    found, expected = read(tmp_path / "p.csv"), ff.Predictor(model)(eyes).head(10)
    assert found["error"].dropna().str[:14].to_dict() == {0: "cannot be read", 2: "does not exist", 3: "is nearly blac"}
    assert found["image"][2] == "'=gone.jpg"
    assert found.loc[[0, 2, 3], "AL":"HM_both"].isna().all(axis=None)
    assert_same(found.loc[4:, "AL":"HM_both"], expected.loc[4:, "AL":"HM_both"])
    assert_same(found.loc[[1], "AL":"AL_upper"], expected.loc[[1], "AL":"AL_upper"])


@pytest.mark.parametrize(("seconds", "kept"), [(np.inf, 16), (-1, 20)])
def test_rows_are_written_as_they_come_and_outlive_a_stop(exported, eyes, tmp_path, monkeypatch, seconds, kept):
    monkeypatch.setattr(predictor, "_SECONDS_AT_ONCE", seconds)
    model, whole = ff.Predictor(exported), ff.Predictor(exported)(eyes)
    monkeypatch.setattr(predictor, "_ROWS_AT_ONCE", 7)
    assert_same(model(eyes), whole)
    calls, session = iter(range(20)), model.engine.session

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return type(session).run(session, *arguments)

    session.run, model.batch_size = interrupted, 1
    with pytest.raises(KeyboardInterrupt):
        model.write(Inputs([eyes]), tmp_path / "p.csv")
    (left,) = tmp_path.iterdir()
    assert left.match("p.unfinished-*.csv")
    np.testing.assert_allclose(read(left)["HM_both"], whole["HM_both"][:kept], rtol=1e-5)


@given(st.lists(st.tuples(st.sampled_from(["", "1", "2", "3"]), st.sampled_from(["left", "right"])), min_size=1))
def test_pieces_pair_the_eyes_as_the_whole_does(rows):
    images = manifest_of_images([str(i) for i in range(len(rows))], None)
    images = images.with_column("patient", [row[0] for row in rows]).with_column("eye", [row[1] for row in rows])

    def pairs(part):
        return {tuple(np.append(part.rows.index, -1)[pair]) for pair in pair_eyes(part)}

    ends = np.flatnonzero(predictor._between_pairs(images)) + 1
    assert set().union(*(pairs(images.where(slice(*span))) for span in pairwise([0, *ends]))) == pairs(images)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_lower_precisions(trained, exported, eyes, tmp_path, precision, traced_already):
    out = tmp_path / "small.onnx"
    assert run("export", trained, eyes, "--precision", precision, "--out", out) == 0
    onnx.checker.check_model(out)
    assert out.stat().st_size < 0.6 * exported.stat().st_size
    found, expected = (ff.Predictor(model)(eyes)[["AL", "HM"]] for model in (out, trained))
    assert 0 < (found - expected).abs().max(axis=None) < 0.05
    assert (found["AL"] != found["AL"].to_numpy().astype(np.float16)).mean() > 0.9
    batched = ff.Predictor(out, batch_size=16)(eyes)[["AL", "HM"]]
    if precision == "int8":
        assert_same(batched, found)
    else:  # another batch size sums in another order, which can tip the rounding of a float16 activation
        assert ((batched - found).abs().max() < (found - expected).abs().max()).all()


def test_an_export_that_differs_is_refused_with_its_figures(trained, eyes, tmp_path, traced_already, monkeypatch):
    model = ff.load(trained)
    model.head.bias.data += 1e-3
    monkeypatch.setattr(ff.training.run_folder, "load", lambda *_, **__: model)
    assert "AL: largest difference 0.00" in run("export", trained, "--out", tmp_path / "m.onnx")
    model.head.weight.data *= -1
    assert "too far" in run("export", trained, eyes, "--precision", "int8", "--out", tmp_path / "m.onnx")
    assert "give a manifest" in run("export", trained, "--precision", "int8", "--out", tmp_path / "m.onnx")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("change", "failing"),
    [
        (lambda raw: raw, set()),
        (lambda raw: raw + np.array([0.015, 0]), set()),
        (lambda raw: raw + np.array([0.025, 0]), {"MAE"}),
        (lambda raw: raw * [1, -1], {"AUC", "AP"}),
        (lambda raw: raw + np.array([0, 1]), {"mean difference"}),
    ],
)
def test_what_a_lower_precision_may_lose(trained, eyes, change, failing):
    config = read_config(trained)
    images = Inputs([eyes]).read(config, config.labels)
    raw = images.labels.to_numpy() * [1, 0.01] + [1, 0]
    assert {f.name for f in fidelity.compare(config, images, raw, change(raw), exact=False) if f.fails} == failing


def test_int8_is_calibrated_on_trained_images_and_judged_on_others(trained, eyes):
    calibration, checked = _choose(Inputs([eyes]), trained, read_config(trained), "int8")
    splits = read(trained / "splits.csv").set_index("image")["split"]
    assert [set(splits[part.rows["image"]]) for part in (calibration, checked)] == [{"train"}, {"val", "test"}]


def test_cdcl_exports_with_batch_norm_folded(tmp_path):
    manifest, out = draw_diseases(tmp_path / "set", 15, wide=True), tmp_path / "m.onnx"
    assert run("train", "cdcl", manifest, *CDCL, "--out", tmp_path / "run") == 0
    assert run("export", tmp_path / "run", manifest, "--out", out) == 0
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(out).graph.node}
    assert_same(ff.Predictor(out)(manifest.parent), ff.Predictor(tmp_path / "run")(manifest.parent))
    assert "already exists" in run("export", tmp_path / "run", "--out", out)
    assert "no LoRA" in run("export", tmp_path / "run", "--format", "peft", "--out", tmp_path / "lora")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda metadata: metadata | {"fundusfast.export_version": "2"}, "export version 2.*upgrade"),
        (lambda metadata: metadata | {"fundusfast.config": '{"format_version": 9}'}, "format version 9.*upgrade"),
        (lambda metadata: metadata | {"fundusfast.config": "{"}, "damaged"),
        (lambda metadata: {}, "not written by"),
    ],
)
def test_a_newer_or_foreign_export_is_refused(exported, tmp_path, change, message):
    proto = onnx.load(exported)
    graph.save(proto, change({entry.key: entry.value for entry in proto.metadata_props}), tmp_path / "m.onnx")
    with pytest.raises(InputError, match=message):
        ff.Predictor(tmp_path / "m.onnx")


@pytest.mark.parametrize("method", ["oucovit", "cdcl"])
def test_torch_export_gives_plain_pytorch_for_any_batch(method):
    model = perturbed(ff.OUCoViT(small_vit()) if method == "oucovit" else ff.CdCL(small_efficientnet())).eval()
    size = model.backbone.patch_embed.img_size if method == "oucovit" else (32, 48)
    traced, other = ([torch.randn(n, 3, *size) for _ in range(1 + (method == "oucovit"))] for n in (2, 5))
    program = torch.export.export(model, tuple(traced), dynamic_shapes=[{0: torch.export.Dim("n")}] * len(traced))
    assert "fundusfast" not in program.graph_module.code
    torch.testing.assert_close(program.module()(*other), model(*other))


def test_averaged_flips_export_each_layer_once():
    model, images = ff.CdCL(small_efficientnet(), average_flips=True).eval(), torch.randn(5, 3, 32, 48)
    program = torch.export.export(perturbed(model), (images[:2],), dynamic_shapes=[{0: torch.export.Dim("n")}])
    weights = [node.args[1] for node in program.graph.nodes if node.target == torch.ops.aten.linear.default]
    assert len(set(weights)) == len(weights) > 8
    torch.testing.assert_close(program.module()(images), model(images))


@pytest.mark.parametrize(("model", "options"), [("run", {"base": "base"}), ("model.onnx", {})])
def test_a_stored_run_and_export_still_open(model, options, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent / "fixtures" / "format2-small")
    found = ff.Predictor(model, **options)(left="left.png", right="right.png")
    assert_same(found.loc[:, "AL":"HM_both"], read(Path("predictions.csv")).loc[:, "AL":"HM_both"])
