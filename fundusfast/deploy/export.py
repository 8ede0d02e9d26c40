"""`export`: a run as one ONNX file, which is kept only if it agrees with the run's model."""

import json
import logging
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch

from fundusfast import __version__
from fundusfast.data.inspection import inspect_images
from fundusfast.data.manifest import Manifest
from fundusfast.data.problems import Problems
from fundusfast.data.synthetic import draw_diseases
from fundusfast.deploy.engine import require_onnx
from fundusfast.deploy.fidelity import Figure, compare
from fundusfast.deploy.inputs import Inputs
from fundusfast.deploy.stream import as_batch, decoded, outputs_of
from fundusfast.deploy.torch_engine import TorchEngine
from fundusfast.errors import ExportError, require, require_new
from fundusfast.models import OUCoViT
from fundusfast.training import run_folder
from fundusfast.training.config import RunConfig, read_config

logger = logging.getLogger("fundusfast")
Precision = Literal["fp32", "fp16", "int8"]
_READ, _CALIBRATION, _LEAST = 4000, 64, 32  # images: the most that are read, and calibrated on; the least for int8
_CHECKED = {"fp32": 200, "fp16": 1000, "int8": 1000}
_BATCH = 5  # not the size that the graph was traced at


class Report(NamedTuple):
    images: int  # that it was checked on
    figures: list[Figure]


def export(
    run: str | Path,
    out: str | Path,
    precision: Precision = "fp32",
    images: Inputs | None = None,
    device: str = "auto",
    base: str | Path | None = None,
) -> Report:
    """The export runs on `device`, and the model on the CPU, over `images` or else over drawn ones."""
    run, out = Path(run), Path(out)
    require(precision in get_args(Precision), f"precision must be fp32, fp16 or int8, not {precision!r}")
    require(images is not None or precision != "int8", "int8 is calibrated on your images: give a manifest or a folder")
    require_new(out)
    require_onnx("onnx", "onnxscript", "onnxruntime")
    from fundusfast.deploy import graph, onnx_engine, precisions

    config = read_config(run)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as name:
        scratch, model = Path(name), run_folder.load(run, base=base)
        inputs = images or Inputs([draw_diseases(scratch / "drawn", 8, wide=True).parent], eye="left")
        calibration, checked = _choose(inputs, run, config, precision)
        if images is None:
            checked = checked.with_column("eye", np.resize(["left", "right"], len(checked)))
        logger.info("Running the model on %d %s", len(checked), "drawn images" if images is None else "of your images")
        expected = outputs_of(TorchEngine(model, config, torch.device("cpu")), checked, _BATCH)

        logger.info("Exporting")
        proto = graph.to_onnx(model.merged(inplace=True) if isinstance(model, OUCoViT) else model, config)
        if precision == "fp16":
            proto = precisions.to_fp16(proto)
        elif precision == "int8":
            logger.info("Calibrating on %d other images", len(calibration))
            batches = [as_batch(group) for group in decoded(calibration, config, 1, refuse_dark=False)]
            proto = precisions.to_int8(proto, batches, scratch)

        def write(figures: list[Figure]) -> Path:
            check = {"precision": precision, "fundusfast": __version__, "figures": [*map(asdict, figures)]}
            metadata: dict[str, Any] = {onnx_engine.CONFIG_KEY: replace(config, settings={}).as_json()}
            metadata |= {onnx_engine.VERSION_KEY: onnx_engine.EXPORT_VERSION, onnx_engine.CHECK_KEY: check}
            graph.save(proto, {key: json.dumps(value) for key, value in metadata.items()}, scratch / "model.onnx")
            return scratch / "model.onnx"

        found = outputs_of(onnx_engine.OnnxEngine(write([]), device), checked, _BATCH)
        figures = compare(config, checked, expected, found, exact=precision == "fp32")
        if any(figure.fails for figure in figures):
            lines = "".join(f"\n  {figure}{', too far' if figure.fails else ''}" for figure in figures)
            advice = "" if precision == "fp32" else "\nExport this model with `--precision fp32`"
            if advice and len(checked.labels.columns) < len(config.labels):
                advice += ", or give a manifest with its labels, to judge it by its accuracy"
            raise ExportError(f"the {precision} export is refused. On {len(checked)} images:{lines}{advice}")
        path = write(figures)
        require_new(out)
        path.rename(out)
    return Report(len(checked), figures)


def _choose(inputs: Inputs, run: Path, config: RunConfig, precision: Precision) -> tuple[Manifest, Manifest]:
    """Images to calibrate on, trained on if possible; and others to check on, held out if possible."""
    labels = [*filter(inputs.reader(config).has, config.labels)] if inputs.is_manifest else []
    images, problems = inputs.read(config, labels), Problems()
    images = images.where(np.random.default_rng(0).permutation(len(images)) < _READ)
    images = inspect_images(images, config.preprocessing, problems, skip_bad=True)
    problems.settle()
    least = _LEAST if precision == "int8" else 1
    require(len(images) >= least, f"{precision} needs {least} or more readable images, and there are {len(images)}")
    trained = (images.rows["split"] == "train").to_numpy()
    if (run / "splits.csv").exists():
        trained = trained | images.of_patients_with(run_folder.digests_seen(run, ["train"])).to_numpy()
    order = np.lexsort([np.random.default_rng(0).random(len(images)), ~trained])
    calibration, rest = np.split(order, [min(_CALIBRATION, len(order) // 2) if precision == "int8" else 0])
    held_out = rest[~trained[rest]]
    checked = (held_out if len(held_out) >= _LEAST else rest)[-_CHECKED[precision] :]
    first, second = (images.where(np.isin(np.arange(len(images)), part)) for part in (calibration, checked))
    return first, second
