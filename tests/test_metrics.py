"""Metrics, thresholds, and intervals from resampled patients."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn import metrics as sklearn

from fundusfast.data.manifest import Manifest
from fundusfast.evaluation import bootstrap
from fundusfast.evaluation.bootstrap import full_metrics, weighted_metrics
from fundusfast.evaluation.comparison import compare
from fundusfast.evaluation.metrics import Column, Scored


def scored(labels, outputs, patients=None, continuous=0, thresholds=None):
    labels = pd.DataFrame(labels, dtype=float)
    names = labels.index.astype(str)
    rows = pd.DataFrame({"path": names, "eye": np.resize(["left", "right"], len(labels))})
    rows["patient"] = names if patients is None else np.asarray(patients).astype(str)
    return Scored(Manifest(Path(), rows, labels, continuous), np.reshape(outputs, labels.shape), thresholds or {})


@given(st.lists(st.tuples(st.booleans(), st.integers(-3, 3), st.integers(0, 3)), min_size=1, max_size=15))
def test_a_resample_scores_as_scikit_learn_does_on_the_repeated_images(images):
    y, output, repeats = np.array(images, float).T
    found = weighted_metrics(Column("", True, None, y, output, 0.6), np.arange(len(y)), len(y))(repeats[:, None])
    y, p = (np.repeat(values, repeats.astype(int)) for values in (y, expit(output)))
    if len({*y}) < 2:
        assert np.isnan([found["auc"], found["ap"]]).all()
        return
    expected = {
        "auc": sklearn.roc_auc_score(y, p),
        "ap": sklearn.average_precision_score(y, p),
        "ce": sklearn.log_loss(y, p),
    }
    expected |= {"sensitivity": sklearn.recall_score(y, p >= 0.6), "specificity": sklearn.recall_score(1 - y, p < 0.6)}
    assert {key: value.item() for key, value in found.items()} == pytest.approx(expected)


def test_intervals_cover_the_truth_when_a_patients_eyes_agree(monkeypatch):
    """Resampling images instead would cover about 83% of the time."""
    monkeypatch.setattr(bootstrap, "RESAMPLES", 300)
    rng, covered = np.random.default_rng(0), []
    for _ in range(150):
        errors = rng.normal(size=80).repeat(2)
        found = full_metrics(scored({"AL": np.zeros(160)}, errors, np.arange(160) // 2, continuous=1))[0]["AL"]
        covered.append(found["mae_lower"] < np.sqrt(2 / np.pi) < found["mae_upper"])
    assert 0.9 <= np.mean(covered) <= 0.99


def test_each_eye_has_its_own_metrics_and_missing_labels_count_for_nothing():
    found = full_metrics(scored({"AL": [0, 0, 0, 0, np.nan]}, [1, 3, -1, 5, 99], continuous=1))[0]["AL"]
    assert [found[key] for key in ("mae", "mae_left", "mae_right", "mse_right", "images")] == [2.5, 1, 4, 17, 4]
    assert (found["mae_left_lower"], found["mae_right_lower"]) == (None, 3)


def test_a_label_with_one_class_is_undefined_and_left_out_of_the_mean():
    labels = {"a": [0, 1, 0, 1], "none": [0] * 4, "unmeasured": [np.nan] * 4, "b": [1, 0, 0, 0]}
    found, mean = full_metrics(scored(labels, np.repeat([0.0, 3, 1, 2], 4)))
    assert [found["none"][key] for key in ("ap", "auc", "ap_lower")] == [None] * 3
    assert (found["unmeasured"]["ce"], found["none"]["ce"] > 0) == (None, True)
    assert mean["ap"] == pytest.approx((1 + 0.25) / 2)


def test_the_threshold_is_chosen_on_one_split_and_scored_on_another():
    val = scored({"DR": [0, 0, 1, 0, 1, 1, 1], "none": [0] * 7}, np.repeat([-3.0, -2, -1, 0, 1, 2, 3], 2))
    thresholds = val.best_thresholds()
    assert thresholds == {"DR": pytest.approx(expit(0.5))}
    found = full_metrics(scored({"DR": [1, 1, 1, 0, 0]}, logit([0.9, 0.7, 0.6, 0.65, 0.1]), thresholds=thresholds))[0][
        "DR"
    ]
    assert (found["sensitivity"], found["specificity"]) == pytest.approx((2 / 3, 1 / 2))


def test_differences_are_paired_by_patient_and_by_seed():
    noise = np.abs(np.random.default_rng(0).normal(size=100))

    def runs(*shifts):
        return [scored({"AL": np.zeros(100)}, noise + shift, continuous=1) for shift in shifts]

    def row(methods, resample_runs):
        table = compare(methods, {"a": "b", "b": "b"}, resample_runs)
        return table.query("method == 'a' and metric == 'mae' and eye == ''").iloc[0]

    steady = row({"a": runs(0.01, 1.01, 2.01), "b": runs(0, 1, 2)}, resample_runs=True)
    assert steady[["difference", "difference_lower", "difference_upper"]].tolist() == pytest.approx([0.01] * 3)
    assert steady["value_upper"] - steady["value_lower"] > 1
    lucky = {"a": runs(0, 0, 0.9), "b": runs(0.1, 0.1, 0.1)}
    assert row(lucky, resample_runs=True)["difference_lower"] < 0 < row(lucky, resample_runs=False)["difference_lower"]
