"""`check`, and the same checks in `train`."""

import os
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import fundusfast as ff
from fundusfast.data.synthetic import draw_both_eyes, draw_diseases
from tests.commands import CDCL, OUCOVIT, read, run

SMALL = "--image-size", "32x48"


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Ten patients, in the working folder: rows 2-13 train, 14-17 val and 18-21 test."""
    monkeypatch.chdir(tmp_path)
    table = read(draw_diseases(tmp_path, 10, wide=True))
    return table.assign(DR=[0, 1] * 10, AMD=[0, 0, 0, 1] * 5, split=["train"] * 12 + ["val"] * 4 + ["test"] * 4)


def check(table, capsys, *options):
    table.to_csv("m.csv", index=False)
    return run("check", "m.csv", *SMALL, *options), capsys.readouterr().out


def copy_picture(table, original, copy):
    """The same pixels in a file with other bytes."""
    Path(table["image"][copy]).write_bytes(Path(table["image"][original]).read_bytes() + b"\0")


def test_a_clean_manifest_gets_its_counts_and_a_private_sheet(table, capsys):
    status, out = check(table, capsys, "--labels", "DR,AMD", "--source", "manifest.csv")
    assert (status, "Errors: 0. Warnings: 0." in out) == (0, True)
    assert re.search(r"patients +6 +2 +2 +10 *\n +DR +6 of 12 +2 of 4 +2 of 4 +10 of 20", out)
    assert Path("contact-sheet.png").stat().st_mode & 0o777 == 0o600
    first = Path("contact-sheet.png").read_bytes()
    assert check(table, capsys, "--labels", "DR")[0] == 0
    with_mixups, without = (Image.open(f"contact-sheet{n}.png").height for n in ("", "-2"))
    assert with_mixups > 1.9 * without
    assert "already exists" in check(table, capsys, "--out", "contact-sheet.png")[0]
    assert Path("contact-sheet.png").read_bytes() == first


def test_every_problem_is_reported_in_one_pass(table, capsys):
    table = table.astype({"DR": object})
    Path(table["image"][0]).unlink()
    os.truncate(table["image"][1], 1500)
    Image.new("RGB", (64, 64), (2, 2, 2)).save(table["image"][2])
    table.loc[3, "DR"], table.loc[4, "eye"], table.loc[7, "eye"], table.loc[9, "split"] = "maybe", "both", "left", "val"
    copy_picture(table, 10, 19)
    copy_picture(table, 12, 14)
    status, out = check(table, capsys, "--labels", "DR")
    assert status == 1
    for pattern in (
        "Error: m.csv, row 2: .* does not exist",
        "Error: m.csv, row 3: .* truncated",
        "Warning: m.csv, row 4: .* nearly black",
        "Error: m.csv, row 5: DR 'maybe'",
        "Error: m.csv, row 6: eye 'both'",
        "Warning: m.csv, row 9: the left eye of patient '0003' is given twice, here and in row 8",
        "Error: m.csv, row 11: patient '0004' is in val here and in train in row 10",
        "Error: m.csv, row 21: .* identical to .* in row 12, but they are in two splits, test and train",
        "Warning: m.csv, row 16: .* identical to .* in row 14",
        "Errors: 6. Warnings: 3. Drew",
    ):
        assert re.search(pattern, out), pattern


def test_many_problems_of_a_kind_keep_their_row_numbers(table, capsys):
    table.loc[table.index != 15, "image"] += ".gone"
    status, out = check(table, capsys)
    assert (status, "and 9 more like it, in rows 12-16, 18-21" in out) == (1, True)
    assert check(table, capsys, "--all")[1].count("does not exist") == 19
    assert check(table, capsys, "--table-only")[0] == 0
    shutil.rmtree("images")
    assert check(table, capsys)[0] == 1


def test_labels_are_guessed_when_none_is_named(table, capsys):
    table = table.assign(age=range(40, 60), note="fine", DR=["?", *table["DR"][1:]]).rename(columns={"AMD": "[b]"})
    status, out = check(table, capsys, "--no-draw")
    assert status == 0
    assert re.search(r"age +12: 40 to 51.*\n +DR +6 of 11.*\n +\[b\] +3 of 12", out)
    assert "Warning: m.csv, row 2: DR '?'" in out
    assert not list(Path().glob("*.png"))


def test_a_source_with_the_ids_of_held_out_patients_is_pointed_out(table, capsys):
    status, out = check(table, capsys, "--labels", "DR", "--source", draw_diseases(Path("source"), 8, wide=False))
    assert (status, "has 2 patients with the ID of one in the target's val or test split" in out) == (0, True)


def test_a_list_of_images_checks_out_but_cannot_train(table, capsys):
    status, out = check(table[["image"]], capsys)
    assert (status, "`train` would stop, as m.csv needs a split column" in out) == (0, True)


@pytest.mark.parametrize("leak", ["patient", "picture"])
def test_train_refuses_a_leak(table, leak):
    if leak == "patient":
        table.loc[19, "patient"] = "0000"
    else:
        copy_picture(table, 0, 19)
    table.to_csv("m.csv", index=False)
    assert re.search("row 21: .* row 2", run("train", "cdcl", "m.csv", *CDCL, "--out", "run"))
    assert not Path("run").exists()


def test_patients_who_share_a_picture_are_dealt_one_split(table):
    for patient in range(5):  # a chain: each one's right eye is the next one's left
        copy_picture(table, 2 * patient + 1, 2 * patient + 2)
    others = read(draw_diseases(Path("more"), 20, wide=True, seed=1))
    others = others.assign(image="more/" + others["image"], patient="x" + others["patient"])
    pd.concat([table.drop(columns="split"), others]).to_csv("m.csv", index=False)
    assert run("train", "cdcl", "m.csv", *CDCL, "--out", "run") == 0
    splits = read(Path("run/splits.csv"))
    assert (splits["split"][:12].nunique(), splits["split"].nunique()) == (1, 3)


def test_bad_images_are_skipped_only_on_request(table, capsys):
    Path(table["image"][0]).unlink()
    Image.new("RGB", (64, 64)).save(table["image"][2])
    table.to_csv("m.csv", index=False)
    assert "does not exist" in run("train", "cdcl", "m.csv", *CDCL, "--out", "run")
    assert run("train", "cdcl", "m.csv", *CDCL, "--out", "run", "--skip-bad-images") == 0
    assert capsys.readouterr().err.count("so it is left out") == 2
    assert read(Path("run/splits.csv"))["image"].tolist() == table["image"].drop([0, 2]).tolist()


def test_the_cache_changes_nothing_and_the_preprocessing_is_stored(table):
    table.to_csv("m.csv", index=False)
    for name, option in {"cached": "--cache", "plain": "--no-cache", "whole": "--no-crop-margins"}.items():
        assert run("train", "cdcl", "m.csv", *CDCL, "--out", name, option, "--cache-dir", f"{name}-cache") == 0
    assert (Path("cached-cache").exists(), Path("plain-cache").exists()) == (True, False)
    assert Path("cached/model.safetensors").read_bytes() == Path("plain/model.safetensors").read_bytes()
    assert [ff.load(name).config.preprocessing.crop_margins for name in ("cached", "whole")] == [True, False]
    assert "cache" not in Path("cached/config.json").read_text().replace('"cache": true', "")


def test_a_workbook_with_a_row_per_patient_serves_every_command(tmp_path, monkeypatch):
    pytest.importorskip("openpyxl")
    monkeypatch.chdir(tmp_path)
    wide = read(draw_both_eyes(tmp_path / "clinic", 40)).pivot(index="patient", columns="eye", values=["AL", "HM"])
    wide.set_axis([" ".join(names) for names in wide.columns], axis=1).rename_axis("No").to_excel("t.xlsx", startrow=2)
    places = {"image": "{{No}}_{}.jpg", "AL": "AL {}", "HM": "HM {}"}
    columns = [
        f"--column={name}.{eye}={where.format(eye)}" for name, where in places.items() for eye in ("left", "right")
    ]
    ours = "t.xlsx", "--images", "clinic/images", "--column", "patient=No", *columns
    assert run("check", *ours, *OUCOVIT[:4], *SMALL) == 0
    for name, manifest in {"wide": ours, "long": ["clinic/manifest.csv"]}.items():
        assert run("train", "oucovit", *manifest, *OUCOVIT, "--copula", "none", "--out", name) == 0
    assert Path("wide/model.safetensors").read_bytes() == Path("long/model.safetensors").read_bytes()
    assert run("evaluate", "wide", *ours) == run("predict", "wide", *ours) == 0
    assert read(Path("predictions.csv"))["image"][:2].tolist() == ["0000_left.jpg", "0000_right.jpg"]
