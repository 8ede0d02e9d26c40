"""Tables in their owners' layouts, as text and as workbooks."""

import contextlib
import zipfile

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fundusfast.data import workbook
from fundusfast.data.layout import Layout, parse_columns
from fundusfast.data.patients import pair_eyes, with_splits
from fundusfast.data.reader import ManifestReader, read_manifest
from fundusfast.errors import InputError

NAN = np.nan
BY_PATIENT = "ID,Age,L file,R file,AL OS,AL OD\n007,50,a.jpg,,26,\n007,51,N/A,b.jpg,,25\n8,60,c.jpg,d.jpg,24,23\n"
BOTH_EYES = "patient=ID", "image.left=L file", "image.right=R file", "AL.left=AL OS", "AL.OD=al  od"


def read(folder, text, *columns, continuous=(), binary=(), needs=(), **options):
    (folder / "t.csv").write_bytes(text.encode(options.get("encoding", "utf-8")))
    return read_manifest(folder / "t.csv", continuous, binary, needs, Layout(columns=parse_columns(columns), **options))


def test_a_pattern_builds_file_names(tmp_path):
    manifest = read(
        tmp_path, "ID,DR,side\n7,1,OS\n0012,0,OD\n", "image={id:04}_{side}.png", "patient=ID", images=tmp_path / "x"
    )
    assert manifest.rows["path"].tolist() == [str(tmp_path / "x" / name) for name in ("0007_OS.png", "0012_OD.png")]
    assert manifest.rows["patient"].tolist() == ["7", "0012"]


def test_paths_start_from_the_image_folder(tmp_path):
    text = f"image\n/set/1.jpg\n\\set\\2.jpg\n{tmp_path}/set/3.jpg\nset/4.jpg\n"
    assert read(tmp_path, text, images=tmp_path).rows["path"].tolist() == [
        f"{tmp_path}/set/{n}.jpg" for n in range(1, 5)
    ]
    assert read(tmp_path, text).rows["path"][0] == "/set/1.jpg"


def test_a_row_per_patient_gives_an_image_per_eye_and_pairs_by_row(tmp_path):
    manifest = read(tmp_path, BY_PATIENT, *BOTH_EYES, continuous=["AL", "age"], needs=["patient", "eye"])
    assert manifest.rows[["row", "image", "patient", "eye"]].to_numpy().tolist() == [
        [2, "a.jpg", "007", "left"],
        [3, "b.jpg", "007", "right"],
        [4, "c.jpg", "8", "left"],
        [4, "d.jpg", "8", "right"],
    ]
    assert manifest.labels.to_numpy().tolist() == [[26, 50], [25, 51], [24, 60], [23, 60]]
    assert pair_eyes(manifest).tolist() == [[0, -1], [-1, 1], [2, 3]]


def test_labels_of_an_eye_with_no_image_are_not_dropped_silently(tmp_path, caplog):
    read(tmp_path, BY_PATIENT.replace("26,", "26,27"), *BOTH_EYES, continuous=["AL"])
    assert "row 2: R file is empty, so that eye's labels are not used" in caplog.text


def test_the_eye_is_the_side_whose_label_is_filled_in(tmp_path):
    text, columns = "image,l,r\na,,0\nb,3,\nc,0,\n", ("DR.left=l>0", "DR.right=r>0")
    manifest = read(tmp_path, text, *columns, binary=["DR"])
    assert (manifest.eyes.tolist(), manifest.labels["DR"].tolist()) == ([1, 0, 0], [0, 1, 0])
    unlabelled = ManifestReader(tmp_path / "t.csv", Layout(columns=parse_columns(columns)), ["DR"]).settled(
        [], [], ["eye"]
    )
    assert unlabelled.eyes.tolist() == [1, 0, 0]
    with pytest.raises(InputError, match=r"row 5: eye is unknown.*both eyes\n.*row 6: .*neither eye"):
        read(tmp_path, text + "d,1,1\ne,,\n", *columns, binary=["DR"])
    with_eye = read(tmp_path, "image,eye,l,r\na,R,1,0\nb,L,1,0\n", *columns, binary=["DR"])
    assert with_eye.labels["DR"].tolist() == [0, 1]


def test_one_eye_for_a_whole_table(tmp_path):
    assert read(tmp_path, "image\na\nb\n", "eye=OD", needs=["eye"]).eyes.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("grade>=2", [0, 1, NAN, 1]),
        ("grade == 2.0", [0, 1, NAN, 0]),
        ("grade<2", [1, 0, NAN, 0]),
        ("notes~Macular Hole", [0, 1, NAN, 0]),
        ("notes==normal", [1, 0, NAN, 0]),
        ("a|b", [0, 1, 1, NAN]),
        ("a | grade>3", [0, 1, NAN, 1]),
        ("a>b", [1, 1, 0, 0]),
    ],
)
def test_tests_make_binary_labels_and_keep_what_is_missing(tmp_path, where, expected):
    text = "image,grade,notes,a,b,a>b\n1,0,Normal,0,0,1\n2,2,old macular hole,1,0,1\n3,,,,1,0\n4,4,abnormal,,0,0\n"
    np.testing.assert_array_equal(read(tmp_path, text, f"y={where}", binary=["y"]).labels["y"], expected)


def test_a_comparison_drops_the_codes_for_unknown_from_a_continuous_label(tmp_path):
    manifest = read(tmp_path, "image,years\na,999\nb,61\nc,\n", "age=years<150", continuous=["age"])
    np.testing.assert_array_equal(manifest.labels["age"], [NAN, 61, NAN])


def test_patients_are_grouped_by_their_id_and_not_by_file_name(tmp_path):
    rows = [f"{n:06}_00.jpg,{n // 3:05},60,M,{'LR'[n % 2]},{n % 2}" for n in range(60)]
    columns = "image=filename", "patient=ID", "eye=LR"
    manifest = read(tmp_path, "\n".join(["filename,ID,age,sex,LR,DR", *rows]), *columns, binary=["DR"])
    splits = with_splits(manifest, ["DR"], 0).rows.groupby("patient")["split"].nunique()
    assert (len(splits), splits.max(), splits.index[1]) == (20, 1, "00001")


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_another_encoding_is_an_option(tmp_path, encoding):
    assert read(tmp_path, "图像\n左.jpg\n", "image=图像", encoding=encoding).rows["image"].item() == "左.jpg"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["patient"], "NAME=HEADER"),
        ([*BOTH_EYES, "Patient=Age"], "given twice"),
        ([*BOTH_EYES, "spilt=Age"], "names 'spilt'"),
        (BOTH_EYES[:-1], "both AL.left and AL.right"),
        ([*BOTH_EYES, "AL=Age"], "either AL, or"),
        ([*BOTH_EYES, "eye=Age"], "give no eye"),
        ([*BOTH_EYES, "split.left=Age"], "cannot differ by eye"),
        ([*BOTH_EYES, "visit=date"], "no column 'date'"),
        (["image={No}.png"], "no column 'No' or 'AL'"),
        (["image=Age>1", "AL=Age"], "only a label"),
        (["image=ID", "AL=Age~1"], "must be a column"),
        (["image=ID", "AL=Age>old"], "must end in a number"),
        (["image={R file}", "AL=Age"], r"row 2: \{R file\} is empty"),
    ],
)
def test_bad_layouts_say_why(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, BY_PATIENT, *columns, continuous=["AL"])


@given(
    st.sampled_from(["image", "eye", "y", "split", "image.left"]),
    st.lists(st.sampled_from([*"{}|>=~:0 ", "ID", "Age"])),
)
def test_any_layout_is_read_or_refused(tmp_path, name, parts):
    columns = {"image": "Age", "y": "Age>1", name: "".join(parts)}
    with contextlib.suppress(InputError):
        assert len(read(tmp_path, BY_PATIENT, *map("=".join, columns.items()), binary=["y"])) == 3


@pytest.fixture
def book():
    """As people make them: a cover sheet, a title, an ID shown with zeros, and a patient's cells merged."""
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Eyes")
    rows = [["Our study"], [], ["Image", "Patient ", "eye", "Axial\nlength", "HM"]]
    for row in [*rows, ["a.jpg", 7, "L", 26.5, True], ["b.jpg", None, "R", None, None], [], ["c.jpg", "7", "L", 23, 0]]:
        sheet.append(row)
    sheet["B4"].number_format = "000"
    for span in ("A1:E1", "B4:B5", "E4:E5"):
        sheet.merge_cells(span)
    sheet["XFD2000"].number_format = "0.0"  # formatted, and empty
    return book


def read_book(book, folder, **options):
    if book:
        book.save(folder / "t.xlsx")
    return read_manifest(folder / "t.xlsx", ["AL"], ["HM"], layout=Layout(columns={"AL": "axial length"}, **options))


def test_a_workbook_reads_as_it_is_shown(book, tmp_path):
    manifest = read_book(book, tmp_path)
    assert manifest.rows[["row", "patient"]].to_numpy().tolist() == [[4, "007"], [5, "007"], [7, "7"]]
    np.testing.assert_array_equal(manifest.labels, [[26.5, 1], [NAN, 1], [23, 0]])


@pytest.mark.parametrize(("value", "message"), [("#DIV/0!", "row 4: .*#DIV/0!"), ("=1+1", "row 4: .*never computed")])
def test_a_broken_cell_is_not_a_missing_label(book, tmp_path, value, message):
    book["Eyes"]["D4"] = value
    with pytest.raises(InputError, match=message):
        read_book(book, tmp_path)


def test_a_second_sheet_of_images_is_never_passed_over(book, tmp_path):
    book.copy_worksheet(book["Eyes"])["A4"] = "other.jpg"
    with pytest.raises(InputError, match=r"\['Eyes', 'Eyes Copy'\]; give `--sheet`"):
        read_book(book, tmp_path)
    assert read_book(book, tmp_path, sheet="eyes copy").rows["image"][0] == "other.jpg"
    with pytest.raises(InputError, match="no sheet 'Ears'"):
        read_book(book, tmp_path, sheet="Ears")


def test_damaged_and_oversized_workbooks_are_refused(book, tmp_path, monkeypatch):
    zipfile.ZipFile(tmp_path / "t.xlsx", "w").close()
    with pytest.raises(InputError, match=r"t\.xlsx cannot be read as xlsx"):
        read_book(None, tmp_path)
    for limit in ("MAX_CELLS", "MAX_UNPACKED_BYTES"):
        monkeypatch.setattr(workbook, limit, 20)
        with pytest.raises(InputError, match="more than the limit"):
            read_book(book, tmp_path)
