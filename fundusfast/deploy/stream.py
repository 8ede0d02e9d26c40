"""From files to a model's outputs, a batch at a time. Each file is read once, and a bad one stops nothing."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from fundusfast.data.formats import read_file
from fundusfast.data.images import decode
from fundusfast.data.inspection import fault_of
from fundusfast.data.manifest import ImageFile, Manifest
from fundusfast.data.threads import run_groups, thread_count
from fundusfast.deploy.engine import Batch, Engine
from fundusfast.errors import InputError
from fundusfast.progress import track
from fundusfast.training.config import RunConfig


class Decoded(NamedTuple):
    file: ImageFile
    eye: str  # as it was given, or else as the file names it
    canvas: np.ndarray | None = None
    error: str = ""


def outputs_of(engine: Engine, images: Manifest, batch_size: int) -> np.ndarray:
    """Of images that were checked. A nearly black one is scored, as it is in training."""
    rows = []
    for image, outputs in stream(engine, images, batch_size, refuse_dark=False):
        if image.error:
            raise InputError(f"{image.file.path} {image.error}")
        rows.append(outputs)
    return np.stack(rows)


def stream(
    engine: Engine, images: Manifest, batch_size: int, refuse_dark: bool = True
) -> Iterator[tuple[Decoded, np.ndarray]]:
    """Each image in order, with its outputs. They are NaN if it has an error."""
    batches = decoded(images, engine.config, batch_size, refuse_dark)
    for group in track(batches, "Predicting", -(-len(images) // batch_size)):
        good = [image for image in group if not image.error]
        found = iter(engine(as_batch(good)).astype(float) if good else ())
        for image in group:
            outputs = None if image.error else next(found)
            if outputs is None or not np.isfinite(outputs).all():
                image = image._replace(error=image.error or "gives an output that is not finite")
                outputs = np.full(len(engine.config.labels), np.nan)
            yield image, outputs


def decoded(images: Manifest, config: RunConfig, batch_size: int, refuse_dark: bool) -> Iterator[list[Decoded]]:
    rows = zip(images.rows["path"], images.rows["eye"], strict=True)
    jobs = (partial(_decode, path, eye, config, refuse_dark) for path, eye in rows)
    groups = ((None, group) for group in iter(lambda: list(islice(jobs, batch_size)), []))
    return (group for _, group in run_groups(groups, ahead=-(-thread_count() // batch_size)))


def as_batch(images: list[Decoded]) -> Batch:
    canvases = np.stack([image.canvas for image in images if image.canvas is not None])
    eyes = np.array([image.eye == "right" for image in images], np.int64)
    return Batch(canvases, eyes, [image.file for image in images])


def _decode(path: str, eye: str, config: RunConfig, refuse_dark: bool) -> Decoded:
    try:
        canvas, facts = decode(read_file(path), config.preprocessing)
    except (OSError, InputError) as error:
        return Decoded(ImageFile(path), eye, error=fault_of(error))
    fault = ""
    if facts.dark and refuse_dark:
        fault = "is nearly black"
    elif eye and facts.eye and eye != facts.eye:
        fault = f"is given as the {eye} eye, but its DICOM laterality is {facts.eye}"
    elif config.needs_eye and not (eye or facts.eye):
        fault = "names no eye; give `--eye`, or a manifest"
    return Decoded(ImageFile(path, box=facts.box), eye or facts.eye, canvas, fault)
