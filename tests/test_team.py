"""A batch gives one step, however it is divided among passes and processes."""

import subprocess
import sys

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from fundusfast.data.synthetic import draw_both_eyes, draw_diseases
from tests.commands import CDCL, OUCOVIT, assert_same_metrics, read, run


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """33 training patients, so the last batch has one; missing labels; and an odd number of val and test images."""
    path = draw_both_eyes(tmp_path_factory.mktemp("eyes"), 61)
    table = read(path).assign(split=["train"] * 66 + ["val"] * 36 + ["test"] * 20).drop(index=[3, 70, 121])
    table.loc[[0, 1, 5, 8, 20], "AL"] = None
    table.to_csv(path, index=False)
    return "train", "oucovit", path, *OUCOVIT, "--precision", "fp32", "--lr", 1e-3, "--ema", 0.9, "--device", "cpu"


@pytest.fixture(scope="module")
def alone(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert run(*command, "--out", folder) == 0
    return folder


def torchrun(*arguments):
    launch = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    done = subprocess.run(
        [*launch, "-m", "fundusfast", *map(str, arguments)], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done


def assert_alike(found, expected):
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (found, expected)))
    pd.testing.assert_frame_equal(read(found / "predictions.csv"), read(expected / "predictions.csv"))
    metrics, configs = (
        [read(folder / name) for folder in (found, expected)] for name in ("metrics.json", "config.json")
    )
    assert_same_metrics(metrics[0]["test"], metrics[1]["test"], rtol=1e-5)
    assert metrics[0]["test"]["HM"]["images"] == 19
    torch.testing.assert_close(*([epoch["loss"] for epoch in one["history"]] for one in metrics), rtol=1e-5, atol=0)
    torch.testing.assert_close(configs[0]["gamma"], configs[1]["gamma"], rtol=0, atol=1e-5)


def test_accumulating_matches_one_pass(command, alone, tmp_path):
    assert run(*command, "--micro-batch", 5, "--out", tmp_path) == 0
    assert_alike(tmp_path, alone)
    assert "needs one process" in run(*command, "--micro-batch", 5, "--cuda-graph", "--out", tmp_path / "no")


def test_two_processes_match_one(command, alone, tmp_path):
    done = torchrun(*command, "--micro-batch", 5, "--out", tmp_path)
    assert (done.stdout.count("test split"), done.stderr.count("2 processes")) == (1, 1)
    assert_alike(tmp_path, alone)


@pytest.mark.slow
def test_two_processes_run_a_study_whose_shared_warm_up_resumes_exactly(command, tmp_path):
    options = *command[1:], "--lora-dropout", 0.2
    torchrun(
        "study", *options, "--ranks", 8, "--folds", 1, "--methods", "lora-r8,lora-copula-r8", "--out", tmp_path / "s"
    )
    torchrun("train", *options, "--adapter", "none", "--fold", 0, "--out", tmp_path / "one")
    files = (folder / "model.safetensors" for folder in (tmp_path / "one", tmp_path / "s/lora-copula-r8/fold-0"))
    assert len({file.read_bytes() for file in files}) == 1
    assert {*read(tmp_path / "s/table.csv")["method"]} == {"lora-r8", "lora-copula-r8"}


def test_two_processes_predict_with_the_batchnorm_statistics_that_are_saved(tmp_path):
    manifest = draw_diseases(tmp_path, 20, wide=True)
    torchrun("train", "cdcl", manifest, *CDCL, "--no-global-branch", "--device", "cpu", "--out", tmp_path / "run")
    assert run("predict", tmp_path / "run", manifest, "--device", "cpu", "--out", tmp_path / "p.csv") == 0
    shared, single = (read(tmp_path / name).set_index("image") for name in ("run/predictions.csv", "p.csv"))
    pd.testing.assert_frame_equal(shared, single.loc[shared.index].drop(columns="error"))
