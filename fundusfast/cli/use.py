"""`fundusfast evaluate` and `fundusfast predict`."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from fundusfast.cli import options as shared
from fundusfast.cli.output import print_metrics, say

BatchSize = Annotated[int, Option(help="Images at a time.")]


def evaluate(
    run: shared.Run,
    manifest: shared.Manifest,
    split: Annotated[
        Literal["held-out", "train", "val", "test", "all"],
        Option(help="held-out: the test split, or all rows if there are no splits, less patients that the run saw."),
    ] = "held-out",
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    batch_size: BatchSize = 16,
    column: shared.Columns = None,
    images: shared.Images = None,
    sheet: shared.Sheet = None,
    encoding: shared.Encoding = None,
    loader: shared.Loader = "auto",
    device: shared.Device = "auto",
) -> None:
    """Score a trained model against a manifest's labels."""
    from fundusfast.deploy import saved

    metrics = saved.evaluate(
        run, manifest, split, batch_size, device, loader, shared.layout(column, images, sheet, encoding)
    )
    if as_json:
        say(json.dumps(metrics, indent=2))
    else:
        print_metrics(f"{split} images", metrics)


def predict(
    run: shared.Run,
    inputs: Annotated[list[Path], Argument(help="A manifest, or image files and folders.", show_default=False)],
    out: Annotated[Path, Option(help="The CSV to create.")] = Path("predictions.csv"),
    eye: Annotated[str | None, Option(help="left or right: the eye of every image file, for OU-CoViT.")] = None,
    level: Annotated[float, Option(help="Of OU-CoViT's prediction intervals.")] = 0.9,
    given: Annotated[
        list[str] | None, Option(help="Labels that the manifest holds for some eyes: predict the rest given those.")
    ] = None,
    saliency: Annotated[bool, Option(help="Also draw where the model looked, in a folder beside --out.")] = False,
    batch_size: BatchSize = 16,
    column: shared.Columns = None,
    images: shared.Images = None,
    sheet: shared.Sheet = None,
    encoding: shared.Encoding = None,
    loader: shared.Loader = "auto",
    device: shared.Device = "auto",
) -> None:
    """Write a trained model's predictions, a row per image."""
    from fundusfast.deploy import saved

    layout = shared.layout(column, images, sheet, encoding)
    rows = saved.predict(
        run, inputs, out, eye, batch_size, device, loader, level, shared.names(given), layout, saliency
    )
    say(f"Wrote {rows} rows to {out}")
