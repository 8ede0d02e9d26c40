"""A picture of what a model sees."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_GAP, _LINE = 8, 18  # pixels


@dataclass(frozen=True)
class Strip:
    title: str
    images: np.ndarray  # (n, H, W, 3) bytes
    captions: Sequence[str]


def draw_sheet(path: Path, strips: Sequence[Strip], tile: int = 224) -> None:
    """Writes a new PNG that only its owner can read. Its ground is light, so that black padding shows."""
    height, width = strips[0].images.shape[1:3]
    height, width = (max(1, round(side * tile / max(height, width))) for side in (height, width))
    columns, step = max(2, *(len(strip.images) for strip in strips)), height + 2 * _LINE + 2 * _GAP
    sheet = Image.new("RGB", (_GAP + columns * (tile + _GAP), _GAP + len(strips) * step), "white")
    pen, large, small = ImageDraw.Draw(sheet), ImageFont.load_default(15), ImageFont.load_default(12)
    for row, strip in enumerate(strips):
        top = _GAP + row * step
        pen.text((_GAP, top), strip.title, "black", large)
        for column, (image, caption) in enumerate(zip(strip.images, strip.captions, strict=True)):
            left, caption = _GAP + column * (tile + _GAP), " ".join(caption.split())[:80]
            sheet.paste(Image.fromarray(image).resize((width, height)), (left, top + _LINE + 2))
            while pen.textlength(caption, small) > tile:
                caption = caption[:-4] + "..."
            pen.text((left, top + _LINE + height + 4), caption, "#444444", small)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        sheet.save(file, "PNG")
