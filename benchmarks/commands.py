"""Every command, and what a run does between its steps, on drawn images of 100 to 10,000 patients.

    python -m benchmarks.commands

Commands use a tiny backbone and 32 px, so that their time is their own and not a model's; the steps of a run use the
papers' models. Each measurement is a process of its own, as a user's is. Nothing is downloaded.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import record

OURS = ("-m", "fundusfast")
TINY = ("--no-pretrained", "--image-size", "32", "--batch-size", "32", "--epochs", "1")
OUCOVIT = ("--continuous", "AL", "--binary", "HM", "--backbone", "test_vit", "--warmup-epochs", "1", *TINY)
CDCL = ("--labels", "HM", "--backbone", "test_efficientnet", *TINY)
# What is timed; our code; and the least that it could take, or what stock code takes.
STARTS = {
    "import, to the first op": ("import fundusfast.ops", "import torch"),
    "import, to the first model": ("import fundusfast.models", "import timm"),
    "--help": ("import sys; sys.argv[1:] = ['--help']; import fundusfast.__main__", "import typer.rich_utils"),
}


def python(folder: Path, *arguments: object) -> dict[str, float]:
    """This process stays small, since on Linux a child starts with its parent's peak memory as its own."""
    start = time.perf_counter()
    with (folder / "log").open("w") as log:
        command, environment = [sys.executable, *map(str, arguments)], {"FUNDUSFAST_CACHE": str(folder / "cache")}
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((folder / "log").read_text())
    return {"seconds": time.perf_counter() - start, "peak_mib": usage.ru_maxrss / 1024}


def in_turns(folder: Path, rounds: int, ours: tuple[object, ...], peer: tuple[object, ...]) -> dict[str, float]:
    found = [[python(folder, *side)["seconds"] for side in (ours, peer)] for _ in range(rounds)]
    return dict(zip(("seconds", "peer_seconds"), map(statistics.median, zip(*found, strict=True)), strict=True))


def phase(*arguments: object) -> tuple[object, ...]:
    return "-m", "benchmarks.phases", *arguments


def measure(folder: Path, patients: int, rounds: int) -> Iterator[tuple[str, dict[str, float]]]:
    python(folder, *phase("draw", folder, patients))
    table, run, export = folder / "manifest.csv", folder / "run", folder / "model.onnx"
    labels = "--continuous", "AL", "--binary", "HM"
    study = "--ranks", 8, "--folds", 2, "--out", folder / "study"
    commands = {
        "check --table-only": ("check", table, *labels, "--table-only"),
        "check": ("check", table, *labels, "--out", folder / "sheet.png"),
        "train oucovit": ("train", "oucovit", table, *OUCOVIT, "--out", run),
        "train cdcl": ("train", "cdcl", table, *CDCL, "--out", folder / "cdcl"),
        "study oucovit, 8 runs": ("study", "oucovit", table, *OUCOVIT, *study),
        "evaluate": ("evaluate", run, table),
        "predict": ("predict", run, table, "--out", folder / "run.csv"),
        "export": ("export", run, table, "--out", export),
        "predict, from the export": ("predict", export, table, "--out", folder / "export.csv"),
    }
    for name, command in commands.items():
        yield name, python(folder, *OURS, *command)
    yield "first step", in_turns(folder, rounds, phase("first_step", folder), phase("stock_first_step", folder))
    python(folder, *phase("between_steps", folder, patients, rounds))
    yield from json.loads((folder / "phases.json").read_text()).items()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--patients", type=int, nargs="+", default=[100, 1000, 10_000])
    parser.add_argument("--rounds", type=int, default=3, help="of each comparison; a whole command runs once")
    parser.add_argument("--out", type=Path, help="by default benchmarks/results/DEVICE-commands.json")
    options, rows = parser.parse_args(), []
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every start would compile torch's source

    def note(name: str, patients: int | None, found: dict[str, float]) -> None:
        rows.append({"what": name, "patients": patients, **found})
        record.write(out, machine, benchmarks=rows)
        print(name, patients or "", *(f"{key} {value:.3g}" for key, value in found.items()), sep="  ", flush=True)

    with tempfile.TemporaryDirectory() as name:
        python(scratch := Path(name), *phase("describe", scratch))
        machine = json.loads((scratch / "machine.json").read_text())
        out = options.out or record.path_for(machine, "-commands")
        for title, (ours, floor) in STARTS.items():
            note(title, None, in_turns(scratch, 2 * options.rounds + 1, ("-c", ours), ("-c", floor)))
        for command in ("doctor", "demo"):
            note(command, None, python(scratch, *OURS, command))
        for patients in options.patients:
            (folder := scratch / str(patients)).mkdir()
            for title, found in measure(folder, patients, options.rounds):
                note(title, patients, found)
    print(f"Wrote {out}")


if __name__ == "__main__":
    main()
