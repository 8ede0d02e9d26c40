"""`fundusfast evaluate` and `fundusfast predict`."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from fundusfast.cli import options as shared
from fundusfast.cli.output import print_metrics, say
from fundusfast.errors import require_new

SOME_FAILED = 3  # the exit status: 1 is an error, and 2 a wrong command line
Model = Annotated[Path, Argument(help="A run folder, or an ONNX export of one.", show_default=False)]
BatchSize = Annotated[int | None, Option(help="Images at a time.", show_default="16; 1 for an export on a CPU")]


def evaluate(
    model: Model,
    manifest: shared.Manifest,
    split: Annotated[
        Literal["held-out", "train", "val", "test", "all"],
        Option(help="held-out: the test split, or all rows if there are no splits, less patients that the run saw."),
    ] = "held-out",
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    batch_size: BatchSize = None,
    base: shared.Base = None,
    column: shared.Columns = None,
    images: shared.Images = None,
    sheet: shared.Sheet = None,
    encoding: shared.Encoding = None,
    loader: shared.Loader = "auto",
    device: shared.Device = "auto",
) -> None:
    """Score a trained model against a manifest's labels."""
    from fundusfast.deploy.evaluate import evaluate
    from fundusfast.deploy.predictor import Predictor

    layout = shared.layout(column, images, sheet, encoding)
    predictor = Predictor(model, device=device, batch_size=batch_size, base=base, loader=loader)
    metrics = evaluate(predictor, manifest, split, layout)
    if as_json:
        say(json.dumps(metrics, indent=2))
    else:
        print_metrics(f"{split} images", metrics)


def predict(
    model: Model,
    inputs: Annotated[
        list[Path] | None, Argument(help="A manifest, or image files and folders.", show_default=False)
    ] = None,
    out: Annotated[Path, Option(help="The CSV to create.")] = Path("predictions.csv"),
    eye: shared.Eye = None,
    left: Annotated[Path | None, Option(help="One patient's left eye, instead of the inputs.")] = None,
    right: Annotated[Path | None, Option(help="That patient's right eye.")] = None,
    level: Annotated[float, Option(help="Of OU-CoViT's prediction intervals.")] = 0.9,
    given: Annotated[
        list[str] | None, Option(help="Labels that the manifest holds for some eyes: predict the rest given those.")
    ] = None,
    saliency: Annotated[bool, Option(help="Also draw where the model looked, in a folder beside --out.")] = False,
    batch_size: BatchSize = None,
    base: shared.Base = None,
    column: shared.Columns = None,
    images: shared.Images = None,
    sheet: shared.Sheet = None,
    encoding: shared.Encoding = None,
    loader: shared.Loader = "auto",
    device: shared.Device = "auto",
    max_memory: shared.MaxMemory = None,
) -> None:
    """Write a trained model's predictions, a row per image. The exit status is 3 if some images had errors."""
    from fundusfast.deploy.inputs import Inputs
    from fundusfast.deploy.predictor import Predictor

    chosen = Inputs(inputs or (), eye, left, right, shared.layout(column, images, sheet, encoding))
    require_new(out)
    limit = shared.size_in_bytes(max_memory)
    predictor = Predictor(model, device=device, batch_size=batch_size, max_memory=limit, base=base, loader=loader)
    rows, failed = predictor.write(chosen, out, level, shared.names(given), saliency)
    say(
        f"Wrote {rows} rows to {out}" + (f". {failed} have no prediction; their last column says why" if failed else "")
    )
    if failed:
        raise Exit(SOME_FAILED)
