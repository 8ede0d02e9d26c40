"""`fundusfast demo`."""

from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Exit, Option

from fundusfast.cli.diagnose import bench
from fundusfast.cli.options import Device
from fundusfast.cli.output import print_table, say


def demo(
    out: Annotated[Path | None, Option(help="Keep the images and runs in this new folder.")] = None,
    device: Device = "auto",
) -> None:
    """Draw synthetic images, train both models on them, and time the ops. Downloads nothing."""
    from fundusfast.training.demo import run_demo

    with TemporaryDirectory() if out is None else nullcontext(out) as folder:
        results = run_demo(Path(folder), device, report=out is not None)
    rows = [[r.model, r.label, r.metric.upper(), f"{r.value:.3f}", f"{r.constant:.3f}"] for r in results]
    print_table("\nOn held-out synthetic patients", ["model", "label", "metric", "trained", "constant predictor"], rows)
    bench(size="small", parts="ops", compiled=False, seconds=0.5, device=device)
    if not all(result.clearly_better for result in results):
        say("A model did not clearly beat the constant predictor. Run `fundusfast doctor`.")
        raise Exit(1)
