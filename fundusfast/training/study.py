"""A study: every run of a comparison, and its table."""

import contextlib
import gc
import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from fundusfast.data.table import write_table
from fundusfast.errors import require
from fundusfast.evaluation.comparison import compare
from fundusfast.progress import speaks
from fundusfast.training.comparisons import Comparison
from fundusfast.training.files import atomic, write_bytes
from fundusfast.training.run import execute
from fundusfast.training.run_folder import Finished, require_unused

logger = logging.getLogger("fundusfast")
_MARK = ".fundusfast-study"  # says that the table and the report in this folder are ours to rewrite
_SHARED = "first-stages"


def study(comparison: Comparison) -> pd.DataFrame:
    """Trains what is not yet done, in the variants' `out`. Writes and returns the table."""
    base = comparison.variants[0].settings
    out = Path(base.out)
    planned = []
    for value in comparison.values:  # outermost, so that a study cut short has whole folds
        for variant in comparison.variants:
            changes: dict[str, Any] = {comparison.over: value, "resume": True}
            name = f"{comparison.over}-{value}"
            planned.append((variant, name, replace(variant.settings, out=out / variant.name / name, **changes)))
    if speaks() and not (out / _MARK).exists():
        require_unused(out)
        out.mkdir(parents=True, exist_ok=True)
        (out / _MARK).touch()

    runs: dict[str, list[Finished]] = {variant.name: [] for variant in comparison.variants}
    first_stages: list[Path] = []
    for number, (variant, name, settings) in enumerate(planned, 1):
        logger.info("\nRun %d of %d: %s, %s", number, len(planned), variant.name, name)
        shared = None if variant.first_stage is None else out / _SHARED / f"{variant.first_stage}-{name}"
        first_stages += [shared] if shared else []
        runs[variant.name].append(run := execute(settings, shared))
        gc.collect()  # fused modules refer to themselves, so the last model would stay on the GPU beside the next
        require("test" in run.scored, f"a study needs a test split, and {settings.manifest} has none")

    scored = {name: [run.scored["test"] for run in found] for name, found in runs.items()}
    against = {variant.name: variant.against for variant in comparison.variants}
    table = compare(scored, against, resample_runs=comparison.over == "seed")
    if speaks():
        with atomic(out / "table.csv") as path:
            write_table(path, dict(table.items()))
        if base.report:
            from fundusfast.training.reports import study_report

            write_bytes(out / "report.html", study_report(runs, table, comparison.over, against))
        for folder in first_stages:  # only its own: another process may be training other methods here
            shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            (out / _SHARED).rmdir()
    return table
