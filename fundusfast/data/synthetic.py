"""Drawn fundus images with known labels, for the demo and the tests. They are cartoons, not patients."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from fundusfast.data.manifest import EYES
from fundusfast.data.table import write_table

_SIDE = 128


def draw_both_eyes(folder: Path, patients: int, seed: int = 0) -> Path:
    """Labels `AL` (axial length in mm: a longer eye is paler, with a smaller disc) and `HM` (a pale crescent)."""
    rng = np.random.default_rng([seed, 0])
    length = rng.normal(25, 1.5, (patients, 1)) + rng.normal(0, 0.4, (patients, 2))
    myopic = length + rng.normal(0, 0.7, (patients, 1)) + rng.normal(0, 0.3, (patients, 2)) > 25.7
    # An error of measurement that both eyes share, which is what the copula can find.
    measured = length + rng.normal(0, 0.25, (patients, 1)) + rng.normal(0, 0.15, (patients, 2))
    eyes = zip(np.resize([0, 1], length.size), length.ravel(), myopic.ravel().tolist(), strict=True)
    images = [_draw(rng, right, length=mm, crescent=crescent) for right, mm, crescent in eyes]
    return _save(folder, images, AL=measured.ravel().round(2), HM=myopic.ravel().astype(int))


def draw_diseases(folder: Path, patients: int, wide: bool, seed: int = 0) -> Path:
    """Labels `DR` (dark spots) and `AMD` (yellow spots at the macula). A wide field shows everything smaller."""
    rng = np.random.default_rng([seed, 1 + wide])
    labels = rng.random((2 * patients, 2)) < 0.35
    images = [_draw(rng, i % 2, wide=wide, bleeds=dr, drusen=amd) for i, (dr, amd) in enumerate(labels.tolist())]
    return _save(folder, images, DR=labels[:, 0].astype(int), AMD=labels[:, 1].astype(int))


def _save(folder: Path, images: list[Image.Image], **labels: np.ndarray) -> Path:
    """Images alternate between the left and the right eye."""
    (folder / "images").mkdir(parents=True)
    patients = [f"{i // 2:04}" for i in range(len(images))]
    eyes = [EYES[i % 2] for i in range(len(images))]
    names = [f"images/{patient}_{eye}.jpg" for patient, eye in zip(patients, eyes, strict=True)]
    for name, image in zip(names, images, strict=True):
        image.save(folder / name, quality=92)
    write_table(folder / "manifest.csv", {"image": names, "patient": patients, "eye": eyes, **labels})
    return folder / "manifest.csv"


def _draw(
    rng: np.random.Generator,
    right: int,
    wide: bool = False,
    length: float = 24.0,
    crescent: bool = False,
    bleeds: bool = False,
    drusen: bool = False,
) -> Image.Image:
    size = np.array([_SIDE * 5 // 4 if wide else _SIDE, _SIDE])
    unit, centre = _SIDE * (0.3 if wide else 0.5), size / 2  # the radius of a narrow field, in pixels
    tint = np.array([150, 105, 15] if wide else [185, 85, 40]) + (length - 24) * np.array([3, 9, 7])
    image = Image.new("RGB", size.tolist(), tuple((tint + rng.normal(0, 2, 3)).astype(int)))
    pen = ImageDraw.Draw(image)

    def spot(at: np.ndarray, radius: float, colour: tuple[int, ...]) -> None:
        pen.ellipse([*(centre + unit * (at - radius)), *(centre + unit * (at + radius))], colour)

    nasal = np.array([1 if right else -1, 0])
    disc, radius = 0.5 * nasal + rng.normal(0, 0.03, 2), 0.15 - 0.012 * (length - 24)
    spot(-0.1 * nasal, 0.13, tuple((0.8 * tint).astype(int)))
    if crescent:
        spot(disc - 0.12 * nasal, 1.7 * radius, (235, 235, 240))
    spot(disc, radius, (250, 205, 130))
    for _ in range(7):
        heading = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.25, 14))
        path = disc + np.cumsum(0.12 * np.column_stack([np.cos(heading), np.sin(heading)]), axis=0)
        pen.line([tuple(point) for point in centre + unit * np.vstack([disc, path])], (125, 35, 20), 1)
    for _ in range(12 * bleeds):
        spot(rng.uniform(-0.75, 0.75, 2) * (1.4 if wide else 1), rng.uniform(0.06, 0.1), (55, 5, 10))
    for _ in range(12 * drusen):
        spot(rng.normal(-0.1 * nasal, 0.2), rng.uniform(0.05, 0.08), (255, 245, 70))

    field = Image.new("L", image.size)
    ImageDraw.Draw(field).ellipse([1, 1, *(size - 2)], 255)
    return Image.composite(image, Image.new("RGB", image.size), field).filter(ImageFilter.GaussianBlur(0.6))
