"""Both studies, as a user runs them."""

import pandas as pd
import pytest

import fundusfast as ff
from fundusfast.data.synthetic import draw_both_eyes, draw_diseases
from fundusfast.training.loop import Trainer
from tests.commands import CDCL, OUCOVIT, read, run


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def table_of(folder):
    return (
        pd.read_csv(folder / "table.csv")
        .fillna({"label": "", "eye": ""})
        .set_index(["method", "label", "metric", "eye"])
    )


@pytest.fixture
def epochs(monkeypatch):
    """The titles of the epochs that are really trained."""
    titles, original = [], Trainer._epoch
    monkeypatch.setattr(Trainer, "_epoch", lambda *given: titles.append(given[-1]) or original(*given))
    return titles


def test_the_oucovit_study(tmp_path, epochs, capsys):
    manifest, out = draw_both_eyes(tmp_path, 80), tmp_path / "study"
    options = manifest, *OUCOVIT, "--lora-dropout", 0.1, "--lr", 3e-3
    command = "study", "oucovit", *options, "--ranks", 2, "--cnn", "test_resnet", "--out", out
    assert run(*command, "--folds", 1) == 0
    assert [title.split()[0] for title in epochs] == ["warm-up", "no", "copula"] * 3
    assert run(*command, "--folds", 2) == 0
    assert len(epochs) == 18
    assert not (out / "first-stages").exists()
    assert "lora-r2 − oucovit-r2" in capsys.readouterr().out

    assert run("train", "oucovit", *options, "--rank", 2, "--fold", 1, "--out", tmp_path / "alone") == 0
    assert weights(tmp_path / "alone") == weights(out / "oucovit-r2/fold-1")
    assert run("evaluate", out / "cnn-copula/fold-0", manifest) == 0
    assert isinstance(ff.load(out / "cnn/fold-0"), ff.models.BothEyesCNN)

    table = table_of(out)
    found = {
        name: [read(out / name / f"fold-{k}/metrics.json")["test"]["AL"] for k in (0, 1)]
        for name in ("lora-r2", "oucovit-r2")
    }
    ours, theirs = (pd.DataFrame(folds)["mse_left"] for folds in found.values())
    row = table.loc["lora-r2", "AL", "mse", "left"]
    assert row[["value", "sd", "difference"]].tolist() == pytest.approx(
        [ours.mean(), ours.std(), (ours - theirs).mean()], rel=1e-5
    )
    assert row["value_lower"] < row["value"] < row["value_upper"]

    before = (out / "table.csv").read_bytes()
    assert "lr was 0.003" in run(*command, "--lr", 1)
    assert (out / "table.csv").read_bytes() == before


def test_the_cdcl_study(tmp_path, epochs):
    target, source = (draw_diseases(tmp_path / str(wide), 20, wide) for wide in (True, False))
    read(target).assign(AMD=0).pipe(
        lambda t: t.assign(AMD=(t.index < 24) * t["DR"], split=["train"] * 24 + ["val", "val", "test", "test"] * 4)
    ).to_csv(target, index=False)
    options, out = (target, "--source", source, *CDCL, "--source-epochs", 2, "--image-size", 96), tmp_path / "study"
    assert run("study", "cdcl", *options, "--seeds", 4, "--ratios", "2,4", "--out", out) == 0
    assert [title.split()[0] for title in epochs] == ["source"] * 2 + ["train"] * 7
    table = table_of(out)
    methods = table.index.unique("method")
    assert len({weights(out / name / "seed-4") for name in methods}) == len(methods) == 8
    assert pd.isna(table["value"]["cdcl", "AMD", "ap", ""])
    assert table["value"]["cdcl", "", "ap", ""] == table["value"]["cdcl", "DR", "ap", ""]

    assert (
        run("train", "cdcl", *options, "--seed", 4, "--baseline", "source-then-target", "--out", tmp_path / "one") == 0
    )
    assert weights(tmp_path / "one") == weights(out / "source-then-target/seed-4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--ranks", "4,x"), "--ranks must be like"),
        (("--ranks", "4,0"), "rank must be at least 1"),
        (("--folds", 6), "folds must be from 1 to 5"),
        (("--methods", "best"), "this study has lora-r4"),
        (("--copula", "none"), "by itself"),
        ((), "already exists"),
    ],
)
def test_a_bad_study_is_refused_before_it_starts(tmp_path, options, message):
    (tmp_path / "table.csv").write_text("mine")
    assert message in run("study", "oucovit", "eyes.csv", *OUCOVIT, *options, "--out", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
