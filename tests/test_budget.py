"""`--max-memory`. The process's own memory is taken as zero, since a test shares it with others."""

import re

import pytest
import torch
from safetensors.torch import load_file

from fundusfast.cli.options import size_in_bytes
from fundusfast.data.synthetic import draw_both_eyes, draw_diseases
from fundusfast.diagnostics import device_memory, memory
from fundusfast.errors import InputError
from fundusfast.training import loop
from tests.commands import CDCL, OUCOVIT, read, run

LARGER = ("--image-size", 96, "--precision", "fp32")


@pytest.fixture(autouse=True)
def empty_process(monkeypatch):
    for name in ("resident", "peak_resident"):
        monkeypatch.setattr(memory, name, lambda: 0)


@pytest.fixture
def peaks(monkeypatch):
    """Of the tensors that each epoch makes."""
    found, epoch = [], loop.Trainer._epoch

    def watched(*arguments):
        loss = []
        found.append(device_memory.peak_of(lambda: loss.append(epoch(*arguments)), torch.device("cpu")))
        return loss[0]

    monkeypatch.setattr(loop.Trainer, "_epoch", watched)
    return found


def test_sizes():
    assert [size_in_bytes(text) for text in ("4GiB", " 1.5 gb", "900M")] == [4 * 2**30, 1_500_000_000, 900 * 2**20]
    with pytest.raises(InputError, match="like 4GiB"):
        size_in_bytes("4")


def test_oucovit_takes_the_same_steps_in_less_memory(tmp_path, peaks, capsys, monkeypatch):
    command = "train", "oucovit", draw_both_eyes(tmp_path, 30), *OUCOVIT, *LARGER, "--copula", "none", "--device", "cpu"
    assert run(*command, "--out", tmp_path / "free") == 0
    limit = max(peaks) // 3
    assert run(*command, "--max-memory", f"{limit / 2**20}MiB", "--out", tmp_path / "held") == 0
    assert max(peaks[2:]) < limit
    assert "gradients accumulated" in capsys.readouterr().err
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("free", "held")))
    assert "one sample needs" in run(*command, "--max-memory", "1MiB", "--out", tmp_path / "none")

    predict = "predict", tmp_path / "free", tmp_path / "manifest.csv", "--device", "cpu", "--out", tmp_path / "p.csv"
    assert "one image at a time needs" in run(*predict, "--max-memory", "0.1MiB")
    assert run(*predict, "--max-memory", "3MiB") == 0
    assert 1 <= int(re.search(r"batches of (\d+)", capsys.readouterr().err)[1]) < 16
    assert read(tmp_path / "p.csv")["AL"].count() == 60
    monkeypatch.setattr(memory, "peak_resident", iter([0, 2**30]).__next__)
    assert "loading takes 1.00 GiB" in run(*predict[:-1], tmp_path / "q.csv", "--max-memory", "900MiB")


def test_a_batch_is_never_divided_under_batch_norm_unless_asked(tmp_path):
    command = "train", "cdcl", draw_diseases(tmp_path, 15, wide=True), *CDCL, *LARGER, "--device", "cpu"
    message = run(*command, "--max-memory", "45MiB", "--out", tmp_path / "run")
    assert "BatchNorm" in message
    parts = re.search(r"--micro-batch \d+", message)[0].split()
    assert run(*command, "--max-memory", "45MiB", *parts, "--out", tmp_path / "run") == 0

    # The trial passes leave no trace.
    for name, options in {"free": (), "held": ("--max-memory", "9GiB")}.items():
        assert run(*command, *options, "--out", tmp_path / name) == 0
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("free", "held")}) == 1
