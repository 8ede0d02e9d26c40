"""Kills runs with SIGKILL, resumes each, and compares its results with an unbroken run's, byte for byte.

    python -m tests.kill_at_random [KILLS]

Half of the kills come at a random time; the others within a random checkpoint's write, or just after a stage ends.
"""

import contextlib
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import fundusfast.training.run  # noqa: F401  (once, before the forks)
from tests.commands import run
from tests.test_resume import assert_same, stateful_commands


def start(command, out):
    """Its log is beside its folder."""
    with (log := out.with_suffix(".log")).open("w") as file:
        if pid := os.fork():
            return pid, log
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os._exit(run(*command, "--out", out, "--resume") != 0)


def finish(command, out):
    assert os.waitpid(start(command, out)[0], 0)[1] == 0, out.with_suffix(".log").read_text()


def kill(command, out, moment, seconds, rng):
    """Returns where the run had got to."""
    (pid, log), partial = start(command, out), out / ".checkpoint.pt.partial"
    epochs, limit = rng.randint(0, 3), time.monotonic() + seconds * (rng.random() if moment == "time" else 5)
    stages = rng.randint(1, 2 if "oucovit" in command else 1)
    while time.monotonic() < limit:
        text = log.read_text()
        if (moment == "write" and text.count(" loss ") >= epochs and partial.exists()) or (
            moment == "stage" and text.count("kept epoch") >= stages
        ):
            break
        time.sleep(1e-4)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    if os.waitpid(pid, 0)[1] != signal.SIGKILL or (out / "metrics.json").exists():
        return "after the end"
    if any(out.glob(".*.partial")):
        return "in a write"
    return "between stages" if moment == "stage" else "in training" if (out / "splits.csv").exists() else "at the start"


def main():
    kills, rng, places = int(sys.argv[1]) if sys.argv[1:] else 24, random.Random(0), Counter()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for method, command in stateful_commands(folder).items():
            began = time.monotonic()
            finish(command, folder / method)
            seconds = time.monotonic() - began
            for n in range(kills // 2):
                out = folder / f"{method}-{n}"
                places[kill(command, out, ("time", "write", "time", "stage")[n % 4], seconds, rng)] += 1
                finish(command, out)
                assert_same(out, folder / method)
    print("Each resumed to the same results:", dict(places))


if __name__ == "__main__":
    main()
