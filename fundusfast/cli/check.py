"""`fundusfast check`."""

import itertools
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fundusfast.cli import options as shared
from fundusfast.cli.config_file import Config
from fundusfast.cli.output import print_table, say
from fundusfast.training.settings import DataSettings

_OWN = ("out", "draw", "every", "config")  # the other options describe the data


def check(
    manifest: shared.Manifest,
    labels: Annotated[list[str] | None, Option(help="CdCL's binary label columns, separated by commas.")] = None,
    continuous: shared.Continuous = None,
    binary: shared.Binary = None,
    source: shared.Source = None,
    out: Annotated[
        Path | None, Option(help="The PNG to draw the contact sheet in.", show_default="a new contact-sheet.png")
    ] = None,
    draw: Annotated[bool, Option(help="Draw the contact sheet.")] = True,
    table_only: Annotated[bool, Option("--table-only", help="Do not open the images.")] = False,
    every: Annotated[bool, Option("--all", help="Give every problem in full, not ten of a kind.")] = False,
    image_size: shared.ImageSize = None,
    seed: shared.Seed = DataSettings.seed,
    split_seed: shared.SplitSeed = DataSettings.split_seed,
    column: shared.Columns = None,
    images: shared.Images = None,
    sheet: shared.Sheet = None,
    encoding: shared.Encoding = None,
    source_column: shared.SourceColumns = None,
    source_images: shared.SourceImages = None,
    source_sheet: shared.SourceSheet = None,
    source_encoding: shared.SourceEncoding = None,
    crop_margins: shared.CropMargins = DataSettings.crop_margins,
    skip_bad_images: shared.SkipBadImages = DataSettings.skip_bad_images,
    cache: shared.Cache = DataSettings.cache,
    cache_dir: shared.CacheDir = None,
    augment: shared.Augment = DataSettings.augment,
    rotation: shared.Rotation = None,
    flip: shared.Flip = None,
    crop: shared.Crop = None,
    jitter: shared.Jitter = None,
    config: Config = None,
) -> None:
    """Report every problem in a manifest and its images, count its labels, and draw what the model will see."""
    given = {name: value for name, value in shared.parsed(locals()).items() if value is not None}
    from fundusfast.training import check as checking

    picture = (out or _unused_name()) if draw else None
    report = checking.check(picture=picture, **{k: v for k, v in given.items() if k not in _OWN})
    print_table("", ["", *report.counts], report.counts.itertuples())
    for note in report.notes:
        say(note)
    for fatal, kind in ((False, "Warning"), (True, "Error")):
        if lines := report.problems.lines(fatal, None if every else 10, None if fatal else 30):
            say("\n".join(f"{kind}: {line}" for line in lines))
    errors, warnings = report.problems.count(fatal=True), report.problems.count(fatal=False)
    say(f"Errors: {errors:,}. Warnings: {warnings:,}." + (f" Drew {picture}" if report.drawn else ""))
    if errors:
        raise Exit(1)


def _unused_name() -> Path:
    names = (Path(f"contact-sheet-{n}.png" if n > 1 else "contact-sheet.png") for n in itertools.count(1))
    return next(name for name in names if not name.exists())
