"""A damaged run folder, or a senseless option, gives a clear error or a usable result: never a traceback."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fundusfast as ff
from fundusfast.data.synthetic import draw_both_eyes
from fundusfast.errors import InputError
from tests.commands import OUCOVIT, run

STORED = Path(__file__).parent / "fixtures" / "format2-small"
ABSENT = object()
JUNK = [ABSENT, None, "x", -1, 0, 2.5, 10**9, math.nan, [], {}, ["x"], True]


def stored_config():
    return json.loads((STORED / "run" / "config.json").read_text())


def places(node, above=()):
    for key in node if isinstance(node, dict) else [0] if isinstance(node, list) else []:
        yield *above, key
        if key != "settings":
            yield from places(node[key], (*above, key))


def predict_with(folder, name, content):
    shutil.copytree(STORED / "run", folder, dirs_exist_ok=True)
    (folder / name).write_bytes(content)
    return ff.Predictor(folder, device="cpu", base=STORED / "base")(
        left=STORED / "left.png", right=STORED / "right.png"
    )


@settings(max_examples=150)
@given(st.sampled_from(list(places(stored_config()))), st.sampled_from(JUNK))
def test_any_value_in_a_configuration(tmp_path, place, junk):
    node = config = stored_config()
    for key in place[:-1]:
        node = node[key]
    if junk is ABSENT:
        del node[place[-1]]
    else:
        node[place[-1]] = junk
    try:
        table = predict_with(tmp_path, "config.json", json.dumps(config).encode())
    except InputError as error:
        message = str(error)
    else:
        assert np.isfinite(table.select_dtypes("number")).all(axis=None)
        assert list(table["error"]) == ["", ""]
        return
    assert str(tmp_path) in message


@given(st.sampled_from(["config.json", "model.safetensors"]), st.floats(0, 0.99))
def test_a_file_that_was_cut_short_is_named(tmp_path, name, share):
    whole = (STORED / "run" / name).read_bytes()
    with pytest.raises(InputError, match=name):
        predict_with(tmp_path, name, whole[: int(share * len(whole))])


@pytest.fixture(scope="module")
def eyes(tmp_path_factory):
    return draw_both_eyes(tmp_path_factory.mktemp("eyes"), 60)


SIZES = st.integers(max_value=0) | st.integers(min_value=2**20 + 1)
NOT_FINITE = st.sampled_from([math.nan, math.inf, -math.inf])
SENSELESS = st.one_of(
    st.tuples(st.sampled_from(["batch_size", "micro_batch", "rank", "adapter_width", "image_size"]), SIZES),
    st.tuples(st.sampled_from(["lr", "final_lr", "ema", "rotation", "crop", "jitter"]), st.floats(max_value=-1e-9)),
    st.tuples(st.sampled_from(["lr", "final_lr", "ema", "rotation", "crop", "jitter", "alpha"]), NOT_FINITE),
)


@settings(max_examples=40)
@given(SENSELESS)
def test_a_senseless_option_is_named_and_nothing_is_written(eyes, tmp_path, case):
    name, value = case
    message = run("train", "oucovit", eyes, *OUCOVIT, f"--{name.replace('_', '-')}={value}", "--out", tmp_path / "run")
    assert name in str(message).replace("-", "_")
    assert list(tmp_path.iterdir()) == []


def test_a_run_at_its_backbones_own_size_is_sound(eyes, tmp_path):
    options = "--continuous", "AL", "--backbone", "test_vit", "--no-pretrained", "--warmup-epochs", 1, "--epochs", 1
    assert run("train", "oucovit", eyes, *options, "--no-report", "--out", tmp_path) == 0
    assert ff.load(tmp_path).config.model["image_size"] is None


def test_a_predictors_batch_has_a_limit():
    with pytest.raises(InputError, match="batch_size must be at most"):
        ff.Predictor(STORED / "model.onnx", batch_size=10**20)
