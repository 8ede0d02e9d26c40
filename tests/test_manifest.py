import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fundusfast.data.patients import by_pair, check_patients, pair_eyes, with_splits
from fundusfast.data.problems import Problems
from fundusfast.data.reader import read_manifest
from fundusfast.data.table import write_table
from fundusfast.errors import InputError

CLEAN = "image,patient,eye,AL,HM\na/1.jpg,007,left,26.5,1\na/2.jpg,007,right,,0\na/3.jpg,7,left,23,\n"


def read(folder, text):
    (folder / "m.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_manifest(folder / "m.csv", ["AL"], ["HM"], needs=("patient", "eye"))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("26.5", "26,5"),
        CLEAN.replace(",", "\t"),
        "\n" + CLEAN.replace(",", " , ").replace("\n", "\n,,,,\n\n"),
        CLEAN.replace("image,patient,eye,AL", "Image,PATIENT,Eye,al").replace("left", "OS").replace("right", "R"),
        CLEAN.replace(",1\n", ",Yes\n").replace(",0\n", ",FALSE\n").replace(",,", ",NA,"),
        CLEAN.replace("/", "\\").replace(",1\n", ",1.0\n"),
        'My study, 2024; "eyes"\n"exported\ntoday"\n\n' + CLEAN,
        "sep=;\r" + CLEAN.replace(",", ";").replace("\n", "\r"),
        CLEAN.replace("26.5", '"26,5"'),
        CLEAN.replace("26.5,1", "２６．５,１").replace("right", "Ｒ").replace("AL", "ＡＬ"),
        CLEAN.replace(",", "\t").replace("26.5", "26,5"),
        CLEAN.replace("\n", ",\n").replace("HM,", "HM"),
        CLEAN.replace("\n", ",,\n").replace("image", ",image").replace("a/", ",a/"),
        CLEAN.replace("a/3", "image,patient,eye,AL,HM\na/3").replace("007,left", "\xa0007,Left eye"),
        CLEAN.replace("HM", "HM,note").replace(",1\n", ',1,"two,\nlines"\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    manifest = read(tmp_path, text)
    assert manifest.rows["path"].tolist() == [str(tmp_path / "a" / f"{i}.jpg") for i in (1, 2, 3)]
    assert manifest.rows["patient"].tolist() == ["007", "007", "7"]
    assert manifest.eyes.tolist() == [0, 1, 0]
    np.testing.assert_array_equal(manifest.labels, [[26.5, 1], [np.nan, 0], [23, np.nan]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (CLEAN.splitlines()[0], "no rows below its header"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.partition("\n")[2], "no column 'image'.*header seems to be row 1"),
        ("My study\n\n" + CLEAN.replace("26.5", "?"), "row 4: AL '.' is not a number"),
        (CLEAN.replace("26.5", '"26,500"').replace(",23,", ",,"), "row 2: AL '26,500' may have a decimal comma or a"),
        (CLEAN.replace(",", ";").replace(";23;", ";23,1;"), "row 2: AL '26.5' has a point"),
        (CLEAN.replace(",7,", ",1.23457E+11,"), "row 4: patient .* was rounded by a spreadsheet"),
        (CLEAN.replace(",1\n", ',"1\n'), "a quote never closes"),
        (
            CLEAN.replace("HM", "HM,note").replace(",1\n", ',1,"big\n').replace(",0\n", ',0,2"\n'),
            "row 2: a quote opens",
        ),
        ("image,patient,eye,AL,HM\na.jpg,1,L,26,1,0\nb.jpg,1,R,25,0,1", "row 2 has more cells"),
        (CLEAN.replace("26.5,1", "26,1,"), "more cells than the header.*line 2"),
        (CLEAN.replace("26.5", "x").replace("right", "y"), "row 3: eye 'y'.*\n.*row 2: AL 'x'"),
        ("a/0.jpg,5,left,24,1\n" + CLEAN, "row 1 looks like data, but is above the header in row 2"),
        (CLEAN.replace("HM", "myopia"), "no column 'HM'"),
        (CLEAN.replace("HM", "AL"), "more than one column called 'AL'"),
        (CLEAN.replace("26.5", "26.5 mm"), r"row 2: AL '26.5 mm' is not a number"),
        (CLEAN.replace("26.5", "inf"), "row 2: AL 'inf'"),
        (CLEAN.replace("26.5", "26,5"), "line 2"),
        ("\n" + CLEAN.replace(",0\n", ",2\n"), "row 4: HM '2' is not 0/1"),
        (CLEAN.replace("right", "both"), "row 3: eye 'both'"),
        (CLEAN.replace(",7,", ",NA,"), "row 4: patient 'NA' stands for an empty cell"),
        (CLEAN.replace(",7,", ",,"), "row 4: patient is empty"),
        (CLEAN.replace("a/3", "a/../a/1"), "row 4: image .* is listed in an earlier row"),
    ],
)
def test_bad_files_are_named_with_their_row(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"m\.csv.*{message}"):
        read(tmp_path, text)


@given(st.text(',;"\n\r \t01.aLR\\é', max_size=40), st.integers(0, len(CLEAN)))
def test_damaged_text_is_read_or_refused(tmp_path, junk, position):
    try:
        manifest = read(tmp_path, CLEAN[:position] + junk + CLEAN[position:])
    except InputError as error:
        assert "m.csv" in str(error)  # noqa: PT017
    else:
        assert set(manifest.labels["HM"].dropna()) <= {0, 1}


def cohort(folder, rows, header="image,patient,eye,AL,HM"):
    return read(folder, "\n".join([header, *(",".join(map(str, (f"{i}.jpg", *row))) for i, row in enumerate(rows))]))


def test_splits_are_by_patient_stratified_and_independent_of_row_order(tmp_path):
    rows = [(patient, eye, 24, int(patient < 10 and eye == "L")) for patient in range(100) for eye in "LR"]
    forward, backward, reseeded = (
        with_splits(cohort(tmp_path, order), ["HM"], seed) for order, seed in ((rows, 0), (rows[::-1], 0), (rows, 1))
    )
    assert forward.rows.groupby("patient")["split"].nunique().max() == 1
    assert forward.rows["split"].value_counts().to_dict() == {"train": 120, "val": 40, "test": 40}
    assert forward.labels["HM"].groupby(forward.rows["split"]).sum().to_dict() == {"train": 6, "val": 2, "test": 2}
    assert forward.rows["split"].tolist() == backward.rows["split"].tolist()[::-1] != reseeded.rows["split"].tolist()
    assert with_splits(cohort(tmp_path, rows), [], 0).rows["split"].nunique() == 3


def test_a_patient_in_two_splits_is_refused(tmp_path):
    manifest = cohort(tmp_path, [(1, "L", 24, 0, "train"), (1, "R", 24, 0, "test")], "image,patient,eye,AL,HM,split")
    check_patients(manifest, problems := Problems())
    with pytest.raises(InputError, match="row 3: patient '1' is in test here and in train in row 2"):
        problems.settle()


def test_a_name_in_two_cases_is_pointed_out(tmp_path):
    check_patients(cohort(tmp_path, [("P1", "L", 24, 0), ("p1", "R", 24, 0)]), problems := Problems())
    assert "row 3: patient 'p1' differs only in case from that of row 2" in problems.lines(fatal=False)[0]


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from("LR"), st.integers(0, 1)), min_size=1, max_size=20))
def test_pairs_hold_every_image_once_within_its_visit(tmp_path, images):
    manifest = cohort(tmp_path, [(*image, 24, 0) for image in images], "image,patient,eye,visit,AL,HM")
    pairs = pair_eyes(manifest)
    assert sorted(pairs[pairs >= 0]) == list(range(len(images)))
    for left, right in pairs[(pairs >= 0).all(1)]:
        assert images[right] == (images[left][0], "R", images[left][2])
    np.testing.assert_array_equal(by_pair(manifest.eyes[:, None], pairs), np.where(pairs < 0, np.nan, [0, 1]))


def test_formulas_stay_text_and_files_are_not_overwritten(tmp_path):
    write_table(tmp_path / "out.csv", {"image": ["=1+1", "a.jpg"], "@label": [-1.5, 2]})
    assert pd.read_csv(tmp_path / "out.csv").to_dict("list") == {"image": ["'=1+1", "a.jpg"], "'@label": [-1.5, 2]}
    with pytest.raises(FileExistsError):
        write_table(tmp_path / "out.csv", {"image": ["b.jpg"]})
