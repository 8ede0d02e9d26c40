"""A run survives a kill, an interrupt and a full disk, and ends as an unbroken one does."""

import errno
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import pytest
import torch
from safetensors.torch import load_file

from fundusfast.data.synthetic import draw_both_eyes, draw_diseases
from fundusfast.diagnostics.machine import choose_dtype
from fundusfast.errors import TrainingError
from fundusfast.training.checkpoint import Checkpoints
from fundusfast.training.step import Step
from tests.commands import CDCL, OUCOVIT, read, run

RESULTS = "model.safetensors", "outputs.safetensors", "predictions.csv", "splits.csv"
# It kills itself at the n-th rename or training step.
DOOMED = """
import itertools, os, pathlib, sys
from fundusfast.cli.main import main
from fundusfast.training.step import Step
owner, name = {"rename": (pathlib.Path, "replace"), "step": (Step, "__call__")}[sys.argv.pop(1)]
calls, last, original = itertools.count(1), int(sys.argv.pop(1)), getattr(owner, name)
setattr(owner, name, lambda *given: os.kill(os.getpid(), 9) if next(calls) == last else original(*given))
main()
"""


def stateful_commands(folder):
    """With every kind of state: dropout, an average, loss scaling, two stages or BatchNorm, and a refit."""
    both = ("--epochs", 2, "--ema", 0.9, "--refit", "--no-cache")
    oucovit = *OUCOVIT, "--warmup-epochs", 2, "--lora-dropout", 0.2, "--precision", "fp16", "--lr", 3e-3
    source = "--source", draw_diseases(folder / "source", 10, wide=False)
    return {
        "oucovit": ("train", "oucovit", draw_both_eyes(folder / "eyes", 60), *oucovit, *both),
        "cdcl": ("train", "cdcl", draw_diseases(folder / "wide", 20, wide=True), *source, *CDCL, *both),
    }


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    return stateful_commands(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def unbroken(commands, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in commands}
    assert [run(*commands[name], "--out", folder) for name, folder in folders.items()] == [0, 0]
    return folders


def assert_same(found, expected):
    assert sorted(path.name for path in found.iterdir()) == sorted([*RESULTS, "config.json", "metrics.json"])
    assert [name for name in RESULTS if (found / name).read_bytes() != (expected / name).read_bytes()] == []
    metrics, configs = (
        [read(folder / name) for folder in (found, expected)] for name in ("metrics.json", "config.json")
    )
    assert configs[0] | {"settings": None} == configs[1] | {"settings": None}
    for one in metrics:
        one["history"] = [epoch | {"seconds": None} for epoch in one["history"]]
    assert metrics[0] == metrics[1]


def failing_at(patch, owner, name, call, error):
    calls, original = itertools.count(1), getattr(owner, name)

    def failing(*arguments):
        if next(calls) == call:
            raise error
        return original(*arguments)

    patch.setattr(owner, name, failing)


@pytest.mark.parametrize("name", ["oucovit", "cdcl"])
def test_interrupted_after_every_epoch(commands, unbroken, name, tmp_path, monkeypatch):
    epochs = len(read(unbroken[name] / "metrics.json")["history"])
    for attempt in range(epochs):
        with monkeypatch.context() as patch:
            # The renames are of the first checkpoint, the splits, and then an epoch's checkpoint.
            failing_at(patch, Path, "replace", 3 if attempt else 4, KeyboardInterrupt)
            assert run(*commands[name], "--out", tmp_path, "--resume") == 130
        assert len(torch.load(tmp_path / "checkpoint.pt")["trainer"]["progress"]["history"]) == attempt + 1
    assert run(*commands[name], "--out", tmp_path, "--resume") == 0
    assert_same(tmp_path, unbroken[name])


def test_killed_in_a_write_and_in_a_step(commands, unbroken, tmp_path):
    arguments = *map(str, commands["oucovit"]), "--out", tmp_path, "--resume"
    for moment in (("rename", "1"), ("rename", "5"), ("step", str(random.Random(0).randint(4, 9)))):
        killed = subprocess.run([sys.executable, "-c", DOOMED, *moment, *arguments], capture_output=True)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert run(*arguments) == 0
    assert_same(tmp_path, unbroken["oucovit"])


@pytest.fixture
def halted(commands, tmp_path, monkeypatch):
    """A CdCL run whose disk filled up at its second epoch's checkpoint."""
    with monkeypatch.context() as patch:
        failing_at(patch, os, "fsync", 4, OSError(errno.ENOSPC, "No space left on device"))
        message = run(*commands["cdcl"], "--out", tmp_path / "run")
    assert "checkpoint.pt: No space left on device" in message
    assert "holds train epoch 1; `--resume`" in message
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["checkpoint.pt", "splits.csv"]
    return tmp_path / "run"


def test_a_disk_that_fills_up_within_a_tensor_is_named_as_the_cause(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, before[1]))
    try:
        with pytest.raises(TrainingError, match=r"checkpoint\.pt: File too large"):
            Checkpoints(tmp_path, {}).save({"model": torch.zeros(2**21)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(tmp_path.iterdir())


def test_only_the_same_run_resumes(commands, unbroken, halted, tmp_path):
    command, before = (*commands["cdcl"], "--out", halted), (halted / "checkpoint.pt").read_bytes()
    assert "add `--resume`" in run(*command)
    assert "unfinished run" in run("evaluate", halted, command[2])
    assert "lr was 0.001, not 0.5; " in run(*command, "--resume", "--lr", 0.5, "--patience", 3)
    relabelled = shutil.copytree(command[2].parent, tmp_path / "copy") / "manifest.csv"
    read(relabelled).assign(DR=lambda table: 1 - table["DR"]).to_csv(relabelled, index=False)
    assert "its data differ" in run(*command[:2], relabelled, *command[3:], "--resume")
    with filelock.FileLock(halted / ".lock"):
        assert "another process is training" in run(*command, "--resume")
    assert (halted / "checkpoint.pt").read_bytes() == before
    shutil.copy(command[2], relabelled)  # the same data, moved
    assert run(*command[:2], relabelled, *command[3:], "--resume", "--cache") == 0
    assert_same(halted, unbroken["cdcl"])


def test_a_damaged_checkpoint_is_named_and_kept(commands, halted):
    os.truncate(halted / "checkpoint.pt", 5000)
    assert "checkpoint.pt is damaged" in run(*commands["cdcl"], "--out", halted, "--resume")
    assert (halted / "checkpoint.pt").stat().st_size == 5000


def test_resume_leaves_a_finished_run_or_another_folder_alone(commands, unbroken, tmp_path):
    command, folder = (*commands["cdcl"], "--resume", "--out"), unbroken["cdcl"]
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    assert run(*command, folder) == 0
    assert "seed was 0, not 1" in run(*command, folder, "--seed", 1)
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == before
    (tmp_path / "splits.csv").write_text("mine")
    assert "already exists" in run(*command, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_loss_that_is_not_finite_names_the_last_good_checkpoint(commands, tmp_path, monkeypatch):
    steps, original = itertools.count(), Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda *given: original(*given) / (next(steps) < 2))
    message = run(*commands["cdcl"], "--out", tmp_path)
    assert "not finite in train 2/2" in message
    assert "holds train epoch 1" in message


def test_out_of_memory_says_what_to_try(commands, tmp_path, monkeypatch):
    failing_at(monkeypatch, Step, "__call__", 1, torch.OutOfMemoryError("CUDA out of memory"))
    assert "try `--memory low`, or `--micro-batch 8`" in run(*commands["cdcl"], "--out", tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_tensorboard_has_each_epoch_once(commands, halted):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert run(*commands["cdcl"], "--out", halted, "--resume", "--tensorboard") == 0
    logged = EventAccumulator(str(halted / "tensorboard")).Reload().Scalars("val ce/DR")
    history = read(halted / "metrics.json")["history"][:2]
    assert [(event.step, event.value) for event in logged] == [
        (epoch["epoch"], pytest.approx(epoch["val"]["DR"]["ce"])) for epoch in history
    ]


@pytest.mark.parametrize(("card", "dtype"), [(6, torch.float32), (7, torch.float16), (8, torch.bfloat16)])
def test_older_cards_get_float16(monkeypatch, card, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (card, 0))
    assert choose_dtype("auto", torch.device("cuda")) == dtype


def test_settings_come_from_a_file_and_the_command_line_wins(commands, unbroken, tmp_path):
    shutil.copytree(commands["cdcl"][2].parent.parent, tmp_path / "data")
    (tmp_path / "run.toml").write_text(
        '\ufeffmanifest = "data/wide/manifest.csv"\nsource = "data/source/manifest.csv"\nout = "run"\n'
        'labels = ["DR", "AMD"]\nbackbone = "test_efficientnet"\npretrained = false\nimage-size = "32x48"\n'
        "epochs = 9\nbatch_size = 16\nema = 0.9\nrefit = true\n"
        '[column]\npatient = "PATIENT"\nDR.left = "DR"\nDR.right = "DR"\n'
    )
    assert run("check", "--config", tmp_path / "run.toml", "--no-draw") == 0
    assert run("train", "cdcl", "--config", tmp_path / "run.toml", "--epochs", 2) == 0
    torch.testing.assert_close(*(load_file(f / "model.safetensors") for f in (tmp_path / "run", unbroken["cdcl"])))
    for text, message in (("epoch = 3", "sets 'epoch'"), ("epochs 3", "is not TOML")):
        (tmp_path / "run.toml").write_text(text)
        assert message in run("train", "cdcl", "--config", tmp_path / "run.toml")
