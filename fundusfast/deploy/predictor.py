"""`Predictor`: tables of predictions from a run folder or an export."""

import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fundusfast.data.layout import PLAIN, Layout
from fundusfast.data.manifest import Manifest
from fundusfast.data.patients import pair_eyes
from fundusfast.data.table import SPREADSHEETS, write_table
from fundusfast.deploy.engine import open_engine
from fundusfast.deploy.inputs import Inputs
from fundusfast.deploy.stream import Decoded, as_batch, stream
from fundusfast.diagnostics import memory
from fundusfast.errors import require, require_new
from fundusfast.evaluation.columns import naming_columns, point_columns
from fundusfast.evaluation.joint import LEVEL, joint_columns
from fundusfast.training.settings import MAX_BATCH

logger = logging.getLogger("fundusfast")
_ROWS_AT_ONCE, _SECONDS_AT_ONCE = 1024, 2  # the most that an interrupted job loses
_ERRORS_SHOWN = 5
Where = str | Path


class Written(NamedTuple):
    rows: int
    failed: int


class Predictor:
    """Loads a run folder or an export once. `predictor(images)` gives a table with a row for each image.

    `max_memory` is in bytes, and may lower the batch size. `base` is that of `ff.load`.
    """

    def __init__(
        self,
        model: Where,
        *,
        device: str = "auto",
        batch_size: int | None = None,
        max_memory: int | None = None,
        base: Where | None = None,
        loader: str = "auto",
    ) -> None:
        require(batch_size is None or batch_size >= 1, f"batch_size must be at least 1, not {batch_size}")
        require((batch_size or 1) <= MAX_BATCH, f"batch_size must be at most {MAX_BATCH:,}, not {batch_size}")
        peak = memory.peak_resident()
        self.path, self.engine = Path(model), open_engine(Path(model), device, loader, base, max_memory)
        self.config, self.batch_size = self.engine.config, batch_size or self.engine.batch_size
        if max_memory is not None:
            if not self.engine.on_gpu:
                memory.require_loaded_within(max_memory, peak)
            self.batch_size = self.engine.batch_within(max_memory, self.batch_size)

    def __call__(
        self,
        images: Where | Sequence[Where] = (),
        *,
        eye: str | None = None,
        left: Where | None = None,
        right: Where | None = None,
        level: float = LEVEL,
        given: Sequence[str] = (),
        layout: Layout = PLAIN,
    ) -> pd.DataFrame:
        """The table that `fundusfast predict` writes, whose options these are."""
        paths = [Path(images)] if isinstance(images, str | Path) else [*map(Path, images)]
        inputs = Inputs(paths, eye, Path(left) if left else None, Path(right) if right else None, layout)
        tables = [pd.DataFrame(piece) for piece, _ in self._pieces(inputs, level, given)]
        return tables[0] if len(tables) == 1 else pd.concat(tables, ignore_index=True)

    def write(
        self, inputs: Inputs, out: Path, level: float = LEVEL, given: Sequence[str] = (), saliency: bool = False
    ) -> Written:
        """Rows go to a file beside `out` as they come. It gets its name when it is whole."""
        require_new(out)
        require(out.suffix.lower() not in SPREADSHEETS, f"predictions are written as CSV, so name {out} with .csv")
        overlays = out.with_name(f"{out.stem}-saliency") if saliency else None
        require(not saliency or self.path.is_dir(), "`--saliency` needs gradients, so a run folder and not an export")
        require(overlays is None or not overlays.exists(), f"{overlays} already exists; choose another `--out`")
        partial, rows, failed = out.with_name(f"{out.stem}.unfinished-{secrets.token_hex(3)}.csv"), 0, 0
        try:
            for piece, errors in self._pieces(inputs, level, given, overlays):
                write_table(partial, piece, append=rows > 0)
                bad = [f"{image} {error}" for image, error in zip(piece["image"], errors, strict=True) if error]
                for line in bad[: max(0, _ERRORS_SHOWN - failed)]:
                    logger.warning("%s", line)
                rows, failed = rows + len(errors), failed + len(bad)
            require_new(out)
            partial.rename(out)
        except BaseException:
            if rows:
                logger.warning("The first %d rows are in %s", rows, partial)
            raise
        return Written(rows, failed)

    def _pieces(
        self, inputs: Inputs, level: float, given: Sequence[str], overlays: Path | None = None
    ) -> Iterator[tuple[dict[str, Any], Sequence[str]]]:
        """Columns for some rows at a time, and those rows' errors."""
        require(0 < level < 1, f"level must be between 0 and 1, not {level}")
        given = self._labels_given(given, inputs)
        images = inputs.read(self.config, given, ["patient"] if given else [])
        may_end = _between_pairs(images) if self.config.joint else np.ones(len(images), bool)
        rows, began = [], time.monotonic()
        for number, (image, output) in enumerate(stream(self.engine, images, self.batch_size), 1):
            rows.append((output, image.eye, image.error, self._draw(overlays, number, image, output)))
            due = len(rows) >= _ROWS_AT_ONCE or time.monotonic() > began + _SECONDS_AT_ONCE or number == len(images)
            if due and may_end[number - 1]:
                piece = images if len(rows) == len(images) else images.where(slice(number - len(rows), number))
                outputs, eyes, errors, pictures = zip(*rows, strict=True)
                extras = ({"saliency": pictures} if overlays else {}) | {"error": errors}
                named = piece if list(eyes) == piece.rows["eye"].tolist() else piece.with_column("eye", eyes)
                yield self._columns(named, np.stack(outputs), level, given, extras), errors
                rows, began = [], time.monotonic()

    def _labels_given(self, given: Sequence[str], inputs: Inputs) -> list[str]:
        config = self.config
        require(not given or bool(config.joint), f"`--given` needs a model with a copula, and {self.path} has none")
        require(not given or inputs.is_manifest, "`--given` needs a manifest that holds the measurements")
        spelling = {name.casefold(): name for name in config.labels}
        for name in given:
            require(name.casefold() in spelling, f"`--given` names {name!r}; the model's labels are {config.labels}")
        return list({spelling[name.casefold()] for name in given})

    def _columns(
        self, images: Manifest, outputs: np.ndarray, level: float, given: Sequence[str], extras: dict[str, Any]
    ) -> dict[str, Any]:
        config = self.config
        columns = naming_columns(images) | point_columns(outputs, config.labels, len(config.continuous))
        if config.joint:
            found = joint_columns(images, outputs, config.continuous, config.binary, config.joint, level, given)
            columns |= {label: values for (label, part), values in found.items() if not part}
            extras = {f"{label}_{part}": values for (label, part), values in found.items() if part} | extras
        for name, values in extras.items():
            while name in columns:  # one of the user's labels has that name
                name += "_"
            columns[name] = values
        return columns

    def _draw(self, folder: Path | None, number: int, image: Decoded, outputs: np.ndarray) -> str:
        if folder is None or image.error:
            return ""
        folder.mkdir(0o700, exist_ok=True)
        name = f"{number}-{Path(image.file.path).stem[:50]}.png"
        values = point_columns(outputs[None], self.config.labels, len(self.config.continuous))
        engine: Any = self.engine
        engine.draw_saliency(folder / name, as_batch([image]), {label: value[0] for label, value in values.items()})
        return f"{folder.name}/{name}"


def _between_pairs(images: Manifest) -> np.ndarray:
    """The rows after which a cut parts no pair of eyes."""
    order = np.arange(len(images))
    reach = order.copy()
    if images.row_per_patient or images.has("patient"):
        pairs = pair_eyes(images)
        pairs = pairs[(pairs >= 0).all(1)]
        reach[pairs.min(1)] = pairs.max(1)
    return np.maximum.accumulate(reach) == order
