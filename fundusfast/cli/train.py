"""`fundusfast train`. Each option is a field of the method's settings, which hold the defaults."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option, Typer

from fundusfast.cli import options as shared
from fundusfast.cli.config_file import Config
from fundusfast.cli.output import print_metrics, say
from fundusfast.progress import speaks
from fundusfast.training.settings import CdCLSettings, OUCoViTSettings, Settings

app = Typer(help="Train a model, and write a run folder.", no_args_is_help=True)

CDCL_SIZE = "x".join(map(str, CdCLSettings.image_size or ()))

Out = Annotated[Path, Option(help="The run folder to create.", show_default=False)]
Backbone = Annotated[str, Option(help="A timm model name; for OU-CoViT, also a transformers ViT's name or folder.")]
Weights = Annotated[Path | None, Option(help="A file with the backbone's weights, such as RETFound's.")]
Rate = Annotated[float, Option(help="Learning rate.")]
Pretrained = Annotated[bool, Option(help="Start from the backbone's published weights.")]
Ema = Annotated[float, Option(help="Keep a moving average of the weights, with this decay a step; 0 is off.")]
Refit = Annotated[bool, Option(help="Then train again on train and val together, for the epochs that val chose.")]
CudaGraph = Annotated[bool, Option(help="On a GPU, replay each step as one graph.", rich_help_panel="Machine")]
MicroBatch = Annotated[
    int | None,
    Option(help="Take each batch this many at a time, and accumulate the gradients.", rich_help_panel="Machine"),
]
Patience = Annotated[int | None, Option(help="End a stage after this many epochs with no better validation.")]
Resume = Annotated[bool, Option(help="Go on with the run in --out, if there is one.")]
TensorBoard = Annotated[bool, Option(help="Log each epoch in the run folder, for TensorBoard.")]
Report = Annotated[bool, Option(help="Write report.html.")]
ReportCases = Annotated[int, Option(help="Put this many of the worst test images in the report, with their names.")]
Fold = Annotated[int | None, Option(help="0 to 4: deal the patients into five folds, whatever the split column says.")]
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
    manifest: shared.Manifest,
    labels: Annotated[list[str], Option(help="Binary label columns, separated by commas.", show_default=False)],
    out: Out,
    source: shared.Source = None,
    backbone: Backbone = CdCLSettings.backbone,
    image_size: shared.ImageSize = CDCL_SIZE,
    epochs: Annotated[int, Option(help="At most this many passes over the target images.")] = CdCLSettings.epochs,
    batch_size: Annotated[
        int, Option(help="Target images a step; as many mixups join them.")
    ] = CdCLSettings.batch_size,
    lr: Rate = CdCLSettings.lr,
    patience: Patience = CdCLSettings.patience,
    ratio: Annotated[float, _method("Pooling ratio r: 3 for wide-field, 4 for ultra-wide.")] = CdCLSettings.ratio,
    mixup: Annotated[float, _method("The target image's share of a mixup.")] = CdCLSettings.mixup,
    scale_bias_correction: Annotated[bool, _method("Classify the corrected local features.")] = True,
    global_branch: Annotated[bool, _method("Classify the global average.")] = True,
    average_flips: Annotated[bool, _method("Predict from four mirrored views of each image.")] = False,
    baseline: Annotated[str | None, _method("Instead of CdCL: source-only, target-only or source-then-target.")] = None,
    source_epochs: Annotated[int | None, _method("A baseline's passes over the source; by default --epochs.")] = None,
    pretrained: Pretrained = Settings.pretrained,
    weights: Weights = None,
    column: shared.Columns = None,
    images: shared.Images = None,
    sheet: shared.Sheet = None,
    encoding: shared.Encoding = None,
    source_column: shared.SourceColumns = None,
    source_images: shared.SourceImages = None,
    source_sheet: shared.SourceSheet = None,
    source_encoding: shared.SourceEncoding = None,
    crop_margins: shared.CropMargins = Settings.crop_margins,
    skip_bad_images: shared.SkipBadImages = Settings.skip_bad_images,
    cache: shared.Cache = Settings.cache,
    cache_dir: shared.CacheDir = None,
    augment: shared.Augment = Settings.augment,
    rotation: shared.Rotation = CdCLSettings.rotation,
    flip: shared.Flip = CdCLSettings.flip,
    crop: shared.Crop = CdCLSettings.crop,
    jitter: shared.Jitter = CdCLSettings.jitter,
    ema: Ema = Settings.ema,
    refit: Refit = Settings.refit,
    seed: shared.Seed = Settings.seed,
    split_seed: shared.SplitSeed = Settings.split_seed,
    fold: Fold = None,
    memory: Memory = Settings.memory,
    loader: shared.Loader = Settings.loader,
    precision: shared.Precision = Settings.precision,
    backend: Backend = Settings.backend,
    device: shared.Device = Settings.device,
    cuda_graph: CudaGraph = Settings.cuda_graph,
    micro_batch: MicroBatch = None,
    max_memory: shared.MaxMemory = None,
    resume: Resume = Settings.resume,
    tensorboard: TensorBoard = Settings.tensorboard,
    report: Report = Settings.report,
    report_cases: ReportCases = Settings.report_cases,
    config: Config = None,
) -> None:
    """Recognise diseases in wide-field images, with help from ordinary fundus photos."""
    _train(settings_of(CdCLSettings, locals()))


@app.command()
def oucovit(
    manifest: shared.Manifest,
    out: Out,
    continuous: shared.Continuous = None,
    binary: shared.Binary = None,
    backbone: Backbone = OUCoViTSettings.backbone,
    image_size: shared.ImageSize = None,
    warmup_epochs: Annotated[int, Option(help="Epochs under MSE + BCE.")] = OUCoViTSettings.warmup_epochs,
    epochs: Annotated[int, Option(help="Epochs under the copula loss, after the warm-up.")] = OUCoViTSettings.epochs,
    batch_size: Annotated[int, Option(help="Patients a step.")] = OUCoViTSettings.batch_size,
    lr: Rate = OUCoViTSettings.lr,
    final_lr: Annotated[float | None, Option(help="Learning rate after the warm-up.", show_default="--lr")] = None,
    lr_drop: Annotated[int, Option(help="Each stage's rate is a tenth after this epoch.")] = OUCoViTSettings.lr_drop,
    patience: Patience = OUCoViTSettings.patience,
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
    cnn: Annotated[bool, _method("The backbone is a CNN: train all of it, with no LoRA or adapters.")] = False,
    peft: Annotated[Path | None, _method("A PEFT adapter's folder, for LoRA to start from.")] = None,
    pretrained: Pretrained = Settings.pretrained,
    weights: Weights = None,
    column: shared.Columns = None,
    images: shared.Images = None,
    sheet: shared.Sheet = None,
    encoding: shared.Encoding = None,
    crop_margins: shared.CropMargins = Settings.crop_margins,
    skip_bad_images: shared.SkipBadImages = Settings.skip_bad_images,
    cache: shared.Cache = Settings.cache,
    cache_dir: shared.CacheDir = None,
    augment: shared.Augment = Settings.augment,
    rotation: shared.Rotation = OUCoViTSettings.rotation,
    flip: shared.Flip = OUCoViTSettings.flip,
    crop: shared.Crop = OUCoViTSettings.crop,
    jitter: shared.Jitter = OUCoViTSettings.jitter,
    ema: Ema = Settings.ema,
    refit: Refit = Settings.refit,
    seed: shared.Seed = Settings.seed,
    split_seed: shared.SplitSeed = Settings.split_seed,
    fold: Fold = None,
    memory: Memory = Settings.memory,
    loader: shared.Loader = Settings.loader,
    precision: shared.Precision = Settings.precision,
    backend: Backend = Settings.backend,
    device: shared.Device = Settings.device,
    cuda_graph: CudaGraph = Settings.cuda_graph,
    micro_batch: MicroBatch = None,
    max_memory: shared.MaxMemory = None,
    resume: Resume = Settings.resume,
    tensorboard: TensorBoard = Settings.tensorboard,
    report: Report = Settings.report,
    report_cases: ReportCases = Settings.report_cases,
    config: Config = None,
) -> None:
    """Predict continuous and binary scores from both eyes."""
    _train(settings_of(OUCoViTSettings, locals()))


def settings_of[Kind: (CdCLSettings, OUCoViTSettings)](kind: type[Kind], options: dict[str, Any]) -> Kind:
    return kind(**shared.parsed({name: value for name, value in options.items() if name != "config"}))


def _train(settings: CdCLSettings | OUCoViTSettings) -> None:
    from fundusfast.training.run import train

    metrics = train(settings)
    if speaks():
        split = "test" if "test" in metrics else "val"
        print_metrics(f"{split} split", metrics[split])
        say(f"The run is in {settings.out}")
