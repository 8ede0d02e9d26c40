"""`fundusfast train`. Each option is a field of the method's settings, which hold the defaults."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option, Typer

from fundusfast.cli.options import Device, Loader, Manifest, Precision, names
from fundusfast.cli.output import print_metrics, say
from fundusfast.errors import InputError
from fundusfast.training.settings import CdCLSettings, OUCoViTSettings, Settings

app = Typer(help="Train a model, and write a run folder.", no_args_is_help=True)

CDCL_SIZE = "x".join(map(str, CdCLSettings.image_size or ()))

Out = Annotated[Path, Option(help="The run folder to create.", show_default=False)]
Backbone = Annotated[str, Option(help="A timm model name.")]
ImageSize = Annotated[str | None, Option(help="Pixels: a side, or HEIGHTxWIDTH.")]
Rate = Annotated[float, Option(help="Learning rate.")]
Pretrained = Annotated[bool, Option(help="Start from the backbone's published weights.")]
_augmentation = partial(Option, rich_help_panel="Augmentation")
Augment = Annotated[bool, _augmentation(help="Warp and recolour the training images.")]
Rotation = Annotated[float, _augmentation(help="Degrees, either way.")]
Flip = Annotated[bool, _augmentation(help="Mirror half of the images.")]
Crop = Annotated[float, _augmentation(help="Zoom in, cutting off up to this share of each side.")]
Jitter = Annotated[float, _augmentation(help="Change brightness, contrast and saturation by up to this share.")]
Ema = Annotated[float, Option(help="Keep a moving average of the weights, with this decay a step; 0 is off.")]
Refit = Annotated[bool, Option(help="Then train again on train and val together, for the epochs that val chose.")]
CudaGraph = Annotated[bool, Option(help="On a GPU, replay each step as one graph.", rich_help_panel="Machine")]
Seed = Annotated[int, Option(help="Of the weights, order, augmentation and dropout.")]
SplitSeed = Annotated[int, Option(help="Of the 6:2:2 split by patient, if the manifest has no split column.")]
Memory = Annotated[
    Literal["normal", "low"], Option(help="low: recompute each block in backward.", rich_help_panel="Machine")
]
Backend = Annotated[
    Literal["auto", "reference", "kernels"], Option(help="reference: plain PyTorch.", rich_help_panel="Machine")
]


def _method(help: str) -> Any:
    return Option(help=help, rich_help_panel="Method")


@app.command()
def cdcl(
    manifest: Manifest,
    labels: Annotated[list[str], Option(help="Binary label columns, separated by commas.", show_default=False)],
    out: Out,
    source: Annotated[Path | None, Option(help="Manifest of ordinary fundus photos to mix in.")] = None,
    backbone: Backbone = CdCLSettings.backbone,
    image_size: ImageSize = CDCL_SIZE,
    epochs: Annotated[int, Option(help="At most this many passes over the target images.")] = CdCLSettings.epochs,
    batch_size: Annotated[
        int, Option(help="Target images a step; as many mixups join them.")
    ] = CdCLSettings.batch_size,
    lr: Rate = CdCLSettings.lr,
    patience: Annotated[int, Option(help="Stop after this many epochs with no better mAP.")] = CdCLSettings.patience,
    ratio: Annotated[float, _method("Pooling ratio r: 3 for wide-field, 4 for ultra-wide.")] = CdCLSettings.ratio,
    mixup: Annotated[float, _method("The target image's share of a mixup.")] = CdCLSettings.mixup,
    scale_bias_correction: Annotated[bool, _method("Classify the corrected local features.")] = True,
    global_branch: Annotated[bool, _method("Classify the global average.")] = True,
    average_flips: Annotated[bool, _method("Predict from four mirrored views of each image.")] = False,
    pretrained: Pretrained = Settings.pretrained,
    augment: Augment = Settings.augment,
    rotation: Rotation = CdCLSettings.rotation,
    flip: Flip = CdCLSettings.flip,
    crop: Crop = CdCLSettings.crop,
    jitter: Jitter = CdCLSettings.jitter,
    ema: Ema = Settings.ema,
    refit: Refit = Settings.refit,
    seed: Seed = Settings.seed,
    split_seed: SplitSeed = Settings.split_seed,
    memory: Memory = Settings.memory,
    loader: Loader = Settings.loader,
    precision: Precision = Settings.precision,
    backend: Backend = Settings.backend,
    device: Device = Settings.device,
    cuda_graph: CudaGraph = Settings.cuda_graph,
) -> None:
    """Recognise diseases in wide-field images, with help from ordinary fundus photos."""
    _train(CdCLSettings, locals())


@app.command()
def oucovit(
    manifest: Manifest,
    out: Out,
    continuous: Annotated[list[str] | None, Option(help="Continuous label columns, separated by commas.")] = None,
    binary: Annotated[list[str] | None, Option(help="Binary label columns, separated by commas.")] = None,
    backbone: Backbone = OUCoViTSettings.backbone,
    image_size: ImageSize = None,
    warmup_epochs: Annotated[int, Option(help="Epochs under MSE + BCE.")] = OUCoViTSettings.warmup_epochs,
    epochs: Annotated[int, Option(help="Epochs under the copula loss, after the warm-up.")] = OUCoViTSettings.epochs,
    batch_size: Annotated[int, Option(help="Patients a step.")] = OUCoViTSettings.batch_size,
    lr: Rate = OUCoViTSettings.lr,
    final_lr: Annotated[float | None, Option(help="Learning rate after the warm-up.", show_default="--lr")] = None,
    lr_drop: Annotated[int, Option(help="Each stage's rate is a tenth after this epoch.")] = OUCoViTSettings.lr_drop,
    rank: Annotated[int, _method("LoRA's rank.")] = OUCoViTSettings.rank,
    alpha: Annotated[float | None, _method("LoRA's scale is alpha / rank; 1 if not given.")] = None,
    targets: Annotated[str, _method("Where LoRA goes: any of q, k, v, o.")] = ",".join(OUCoViTSettings.targets),
    lora_dropout: Annotated[float, _method("Dropout on LoRA's input.")] = OUCoViTSettings.lora_dropout,
    adapter: Annotated[
        Literal["ffn", "before_ffn", "after_embedding", "before_fc", "none"], _method("Where the eye adapters go.")
    ] = OUCoViTSettings.adapter,
    adapter_width: Annotated[int, _method("Units in each adapter.")] = OUCoViTSettings.adapter_width,
    copula: Annotated[
        Literal["likelihood", "paper", "none"], _method("How to estimate the copula; none keeps MSE + BCE.")
    ] = OUCoViTSettings.copula,
    pretrained: Pretrained = Settings.pretrained,
    augment: Augment = Settings.augment,
    rotation: Rotation = OUCoViTSettings.rotation,
    flip: Flip = OUCoViTSettings.flip,
    crop: Crop = OUCoViTSettings.crop,
    jitter: Jitter = OUCoViTSettings.jitter,
    ema: Ema = Settings.ema,
    refit: Refit = Settings.refit,
    seed: Seed = Settings.seed,
    split_seed: SplitSeed = Settings.split_seed,
    memory: Memory = Settings.memory,
    loader: Loader = Settings.loader,
    precision: Precision = Settings.precision,
    backend: Backend = Settings.backend,
    device: Device = Settings.device,
    cuda_graph: CudaGraph = Settings.cuda_graph,
) -> None:
    """Predict continuous and binary scores from both eyes."""
    _train(OUCoViTSettings, locals())


def _train(kind: type[CdCLSettings | OUCoViTSettings], options: dict[str, Any]) -> None:
    options = {**options, "image_size": _size(options["image_size"])}
    for name in options.keys() & {"labels", "continuous", "binary", "targets"}:
        options[name] = names(options[name])
    settings = kind(**options)
    from fundusfast.training.run import train

    metrics = train(settings)
    split = "test" if "test" in metrics else "val"
    print_metrics(f"{split} split", metrics[split])
    say(f"Wrote {settings.out}")


def _size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,9})(?:\s*[xX×,]\s*(\d{1,9}))?", text.strip())):
        raise InputError(f"--image-size must be like 256 or 512x650, not {text!r}")
    return int(match[1]), int(match[2] or match[1])
