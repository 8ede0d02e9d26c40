"""Reports and saliency overlays."""

import base64
import re
from xml.etree import ElementTree

import pandas as pd
import pytest
import torch
from PIL import Image

import fundusfast as ff
from fundusfast.data.synthetic import draw_both_eyes, draw_diseases
from fundusfast.evaluation.predictions import forward
from fundusfast.evaluation.saliency import saliency
from tests.commands import COMMON, OUCOVIT, read, run
from tests.helpers import small_vit

SCRIPT, FORMULA = "<script>$\\x$</script>", "=1+1"


def contents(report):
    """The page without its pictures, the text in its charts, and the number of photographs."""
    page = report.read_text()
    charts = [ElementTree.fromstring(base64.b64decode(svg)) for svg in re.findall(r'svg\+xml;base64,([^"]*)', page)]
    assert not [node for chart in charts for node in chart.iter() if node.tag.endswith("script")]
    assert not re.search(r'<script|<link|(src|href)="(?!data:)', page)
    text = " ".join(part for chart in charts for part in chart.itertext())
    return re.sub(r'base64,[^"]*', "", page), text, page.count("data:image/jpeg")


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    """Labels, patients and files with names that a browser or a spreadsheet would run."""
    folder = tmp_path_factory.mktemp("hostile")
    table = read(draw_both_eyes(folder, 60)).rename(columns={"AL": SCRIPT, "HM": FORMULA})
    names = [f"=<b>secret{n}.jpg" for n in table.index]
    for old, new in zip(table["image"], names, strict=True):
        (folder / old).rename(folder / new)
    table.assign(image=names, patient="@secret" + table["patient"]).to_csv(folder / "m.csv", index=False)
    options = folder / "m.csv", "--continuous", SCRIPT, "--binary", FORMULA, "--backbone", "test_vit", *COMMON
    options += "--warmup-epochs", 1, "--report"
    assert (
        run(
            "study",
            "oucovit",
            *options,
            "--ranks",
            8,
            "--folds",
            1,
            "--methods",
            "lora-r8,oucovit-r8",
            "--out",
            folder / "s",
        )
        == 0
    )
    return folder / "s", options


@pytest.mark.parametrize("place", [".", "oucovit-r8/fold-0"], ids=["study", "run"])
def test_a_report_stands_alone_keeps_text_as_text_and_names_nobody(studied, place):
    page, charts, photographs = contents(studied[0] / place / "report.html")
    for part in (
        "ROC",
        "precision and recall",
        "calibration",
        "Bland–Altman",
        "Γ of",
        "Training loss",
        "test_vit",
        torch.__version__,
    ):
        assert part in page
    assert "&lt;script&gt;$\\x$&lt;/script&gt;" in page
    assert "<script>$\\x$<" in charts
    assert not re.search(f"secret|{studied[0].parent.name}", page + charts)
    assert photographs == 0


def test_the_tables_keep_text_as_text(studied):
    assert f"'{FORMULA}" in {*read(studied[0] / "table.csv")["label"]}
    predictions = read(studied[0] / "oucovit-r8/fold-0/predictions.csv")
    assert (predictions["image"][0][:2], predictions["patient"][0][:2], predictions.columns[-1]) == (
        "'=",
        "'@",
        f"'{FORMULA}",
    )


def test_cases_are_shown_when_asked_for(studied):
    folder, options = studied[0] / "lora-r8/fold-0", (*studied[1], "--adapter", "none", "--copula", "none", "--fold", 0)
    assert run("train", "oucovit", *options, "--resume", "--report-cases", 3, "--out", folder) == 0
    page, _, photographs = contents(folder / "report.html")
    assert (photographs, "=&lt;b&gt;secret" in page) == (3, True)
    assert (folder / "report.html").stat().st_mode & 0o777 == 0o600


def test_cdcl_reports_its_fusion_weights_and_draws_where_it_looked(tmp_path):
    manifest = draw_diseases(tmp_path, 10, wide=True)
    options = "--labels", "DR,AMD", "--backbone", "test_efficientnet", *COMMON, "--report"
    assert run("train", "cdcl", manifest, *options, "--out", tmp_path / "run") == 0
    page, _, _ = contents(tmp_path / "run/report.html")
    assert re.search(r"(?s)mAP: .*Fusion weights, mean 0\.\d\d", page)
    command = (
        "predict",
        tmp_path / "run",
        *sorted(tmp_path.glob("images/0000*")),
        "--saliency",
        "--out",
        tmp_path / "p.csv",
    )
    assert run(*command) == 0
    overlays = [tmp_path / name for name in pd.read_csv(tmp_path / "p.csv")["saliency"]]
    assert [(Image.open(path).width // 512, path.stat().st_mode & 0o777) for path in overlays] == [(3, 0o600)] * 2
    (tmp_path / "p.csv").unlink()
    assert "p-saliency already exists" in run(*command)


@pytest.mark.parametrize("tests", [0, 1, 2])
def test_a_report_copes_with_hardly_any_test_images(tmp_path, tests):
    path = draw_both_eyes(tmp_path, 6)
    splits = ["train"] * 8 + ["val"] * (4 - tests) + ["test"] * tests
    read(path).assign(HM=[0, 1] * 6, patient=range(12), split=splits).to_csv(path, index=False)
    options = *OUCOVIT, "--copula", "none", "--report", "--report-cases", 5
    assert run("train", "oucovit", path, *options, "--out", tmp_path / "run") == 0
    page, _, photographs = contents(tmp_path / "run/report.html")
    assert (f"on the {'test' if tests else 'val'} split" in page, photographs) == (True, tests or 4)


def test_saliency_is_where_the_evidence_is():
    backbone = torch.nn.AvgPool2d(8)
    backbone.forward_features, backbone.num_features = backbone.forward, 3
    model = ff.CdCL(backbone, 2, scale_bias_correction=False).eval()
    images = torch.zeros(1, 3, 24, 32)
    images[:, 1, 8:16, 24:] = 1
    maps = saliency(model, images, None)
    assert maps.shape == (1, 2, 3, 4)
    assert maps.nonzero()[:, 2:].tolist() == [[1, 3]] * 2


def test_a_vits_saliency_leaves_empty_patches_out_and_adds_up_to_the_change():
    model, images, eye = ff.OUCoViT(small_vit()).merged(), torch.zeros(1, 3, 32, 32), torch.tensor([0])
    images[0, :, 8:16, 24:] = 0.3 * torch.rand(3, 8, 8)
    maps = saliency(model, images, eye)
    assert maps.nonzero()[:, 2:].tolist() == [[1, 3]] * 2
    change = forward(model, images, eye) - forward(model, torch.zeros_like(images), eye)
    torch.testing.assert_close(maps.sum((2, 3)), change, rtol=0.05, atol=0)


def test_a_vit_and_a_cnn_for_both_eyes_have_saliency_too():
    images, eye = torch.randn(2, 3, 32, 32), torch.tensor([0, 1])
    for model in (ff.OUCoViT(small_vit()).merged(), ff.models.BothEyesCNN("test_resnet", pretrained=False).eval()):
        maps = saliency(model, images, eye)
        assert maps.shape[:2] == (2, 2)
        assert maps.flatten(2).any(2).all()
        torch.testing.assert_close(saliency(model, images[1:], eye[1:]), maps[1:])
