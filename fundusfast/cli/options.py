"""Options that several commands share."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fundusfast.data.layout import PLAIN, Layout, parse_columns
from fundusfast.errors import InputError
from fundusfast.training import settings

Run = Annotated[Path, Argument(help="A run folder written by `train`.", show_default=False)]
Manifest = Annotated[Path, Argument(help="A CSV, TSV or xlsx table of images and labels.", show_default=False)]
Source = Annotated[Path | None, Option(help="Manifest of ordinary fundus photos to mix in.")]
Continuous = Annotated[list[str] | None, Option(help="Continuous label columns, separated by commas.")]
Binary = Annotated[list[str] | None, Option(help="Binary label columns, separated by commas.")]
ImageSize = Annotated[str | None, Option(help="Pixels: a side, or HEIGHTxWIDTH.")]
Eye = Annotated[str | None, Option(help="left or right: the eye of every image file, for OU-CoViT.")]
Base = Annotated[str | None, Option(help="Where the run's frozen weights now are: a file, or a transformers folder.")]
Seed = Annotated[int, Option(help="Of the weights, order, augmentation and dropout.")]
SplitSeed = Annotated[int, Option(help="Of the 6:2:2 split by patient, if the manifest has no split column.")]

_table = partial(Option, rich_help_panel="Your table")
Columns = Annotated[
    list[str] | None,
    _table(
        metavar="NAME=WHERE",
        help="Where image, patient, eye, visit, split or a label is. Repeat it. A header: patient=ID. A pattern: "
        "'image={ID}.png'. One eye's: image.left=OS_file. A test: 'DR=grade>0', 'RVO=BRVO|CRVO', 'MH=notes~hole'.",
    ),
]
Images = Annotated[Path | None, _table(help="The folder of the images.", show_default="the table's")]
Sheet = Annotated[str | None, _table(help="Of an xlsx file.", show_default="the one with the columns")]
Encoding = Annotated[str | None, _table(help="Of a text file, such as cp1252 or gbk.", show_default=PLAIN.encoding)]
SourceColumns = Annotated[list[str] | None, _table(metavar="NAME=WHERE", help="--column, for the source.")]
SourceImages = Annotated[Path | None, _table(help="--images, for the source.")]
SourceSheet = Annotated[str | None, _table(help="--sheet, for the source.")]
SourceEncoding = Annotated[str | None, _table(help="--encoding, for the source.")]

_images = partial(Option, rich_help_panel="Images")
CropMargins = Annotated[bool, _images(help="Cut off the black round each picture before it is scaled.")]
SkipBadImages = Annotated[
    bool, _images("--skip-bad-images", help="Leave out missing, unreadable and nearly black images, and list them.")
]
Cache = Annotated[bool, _images(help="Keep decoded images on disk, if there is room.")]
CacheDir = Annotated[Path | None, _images(help="Where.", show_default="$FUNDUSFAST_CACHE, or ~/.cache/fundusfast")]

_augmentation = partial(Option, rich_help_panel="Augmentation")
Augment = Annotated[bool, _augmentation(help="Warp and recolour the training images.")]
Rotation = Annotated[float | None, _augmentation(help="Degrees, either way.")]
Flip = Annotated[bool | None, _augmentation("--flip/--no-flip", help="Mirror half of the images.")]
Crop = Annotated[float | None, _augmentation(help="Zoom in, cutting off up to this share of each side.")]
Jitter = Annotated[float | None, _augmentation(help="Change brightness, contrast and saturation by up to this share.")]

_machine = partial(Option, rich_help_panel="Machine")
Device = Annotated[str, _machine(help="auto, cpu, cuda or cuda:N.")]
Loader = Annotated[settings.LoaderName, _machine(help="auto: DALI only to train on a GPU with no cache.")]
MaxMemory = Annotated[
    str | None, _machine(metavar="SIZE", help="Stay under this, such as 4GiB: of the GPU's memory, or else of the RAM.")
]
Precision = Annotated[settings.Precision, _machine(help="auto: bf16 where the hardware has it; fp16 on a T4 or V100.")]


def names(given: str | list[str] | None) -> tuple[str, ...]:
    """From `--binary a,b` or `--binary a --binary b`."""
    text = given if isinstance(given, str) else ",".join(given or [])
    return tuple(name.strip() for name in text.split(",") if name.strip())


def layout(column: list[str] | None, images: Path | None, sheet: str | None, encoding: str | None) -> Layout:
    return Layout(columns=parse_columns(column or []), images=images, sheet=sheet, encoding=encoding or PLAIN.encoding)


def parsed(options: dict[str, Any]) -> dict[str, Any]:
    """A command's options, as the fields of its settings."""
    options = {**options, "image_size": size_in_pixels(options["image_size"])}
    if "max_memory" in options:
        options["max_memory"] = size_in_bytes(options["max_memory"])
    for name in options.keys() & {"labels", "continuous", "binary", "targets"}:
        options[name] = names(options[name])
    for prefix in ("", "source_") if "source" in options else ("",):
        parts = (options.pop(prefix + name) for name in ("column", "images", "sheet", "encoding"))
        options[f"{prefix}layout"] = layout(*parts)
    return options


def size_in_bytes(text: str | None) -> int | None:
    """GB and MB are decimal; the others are binary, as nvidia-smi's are."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([mg])(b|ib|)", text.strip().lower())):
        raise InputError(f"--max-memory must be like 4GiB, 1.5GB or 900MiB, not {text!r}")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** (2 if match[2] == "m" else 3))


def size_in_pixels(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,9})(?:\s*[xX×,]\s*(\d{1,9}))?", text.strip())):
        raise InputError(f"--image-size must be like 256 or 512x650, not {text!r}")
    return int(match[1]), int(match[2] or match[1])
