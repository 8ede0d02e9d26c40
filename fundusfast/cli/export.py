"""`fundusfast export` and `fundusfast import-cdcl`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from fundusfast.cli import options as shared
from fundusfast.cli.output import say
from fundusfast.cli.train import CDCL_SIZE
from fundusfast.errors import require, require_new
from fundusfast.training.settings import CdCLSettings


def export(
    run: shared.Run,
    out: Annotated[Path, Option(help="The file or folder to create.", show_default=False)],
    inputs: Annotated[
        list[Path] | None,
        Argument(help="A manifest, or images and folders, to check on; int8 needs them.", show_default=False),
    ] = None,
    form: Annotated[
        Literal["onnx", "self-contained", "peft"],
        Option("--format", help="self-contained: a run folder with all its weights. peft: LoRA's weights."),
    ] = "onnx",
    precision: Annotated[
        Literal["fp32", "fp16", "int8"], Option(help="Of the ONNX model: int8 for a CPU, fp16 for a GPU.")
    ] = "fp32",
    eye: shared.Eye = None,
    base: shared.Base = None,
    column: shared.Columns = None,
    images: shared.Images = None,
    sheet: shared.Sheet = None,
    encoding: shared.Encoding = None,
    device: shared.Device = "auto",
) -> None:
    """Write a run as one ONNX model, checked against it; or write its weights in another form."""
    require_new(out)  # before the wait for torch
    if form == "onnx":
        from fundusfast.deploy.export import export
        from fundusfast.deploy.inputs import Inputs

        layout = shared.layout(column, images, sheet, encoding)
        report = export(run, out, precision, Inputs(inputs, eye, layout=layout) if inputs else None, device, base)
        say("\n  ".join([f"Against the PyTorch model, on {report.images} images:", *map(str, report.figures)]))
    else:
        require(not inputs and precision == "fp32", "images and `--precision` are for an ONNX export")
        from fundusfast.deploy import exchange

        (exchange.export_peft if form == "peft" else exchange.export_self_contained)(run, out, base)
    say(f"Wrote {out}" + (". It holds LoRA alone, without the eye adapters and the head" if form == "peft" else ""))


def import_cdcl(
    checkpoint: Annotated[Path, Argument(help="A state dict from the CdCL authors' code.", show_default=False)],
    out: Annotated[Path, Option(help="The run folder to create.", show_default=False)],
    labels: Annotated[str, Option(help="The names of its outputs, in order.")] = "DR,RVO,AMD",
    backbone: Annotated[str, Option(help="A timm model name.")] = CdCLSettings.backbone,
    ratio: Annotated[float, Option(help="The pooling ratio r that it was trained with.")] = CdCLSettings.ratio,
    image_size: shared.ImageSize = CDCL_SIZE,
) -> None:
    """Make a run folder of the CdCL authors' checkpoint, with their preprocessing. The defaults are theirs."""
    settings = CdCLSettings(
        manifest=checkpoint, out=out, labels=shared.names(labels), image_size=shared.size_in_pixels(image_size)
    )
    assert settings.image_size is not None
    from fundusfast.deploy import exchange

    exchange.import_cdcl(checkpoint, out, settings.labels, backbone, ratio, settings.image_size)
    say(f"The run is in {out}")
