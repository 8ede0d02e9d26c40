"""`config.json`: all that is needed, beside the weights, to use a trained model."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fundusfast.data.manifest import EYES
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.errors import InputError, require
from fundusfast.training.settings import MAX_IMAGE_SIDE

FORMAT_VERSION = 2
CHECKPOINT = "checkpoint.pt"  # an unfinished run has this instead
# A model is built before its weights can contradict these, so a damaged one could take all the memory.
_SIZES = {
    "rank",
    "adapter_width",
    "image_size",
    "img_size",
    "patch_size",
    "embed_dim",
    "depth",
    "num_heads",
    "mlp_ratio",
}
_LARGEST = 8192


@dataclass(frozen=True)
class RunConfig:
    method: str  # a key of `run_folder.MODELS`
    backbone: str
    model: dict[str, Any]  # the model's other arguments
    preprocessing: Preprocessing
    continuous: list[str]
    binary: list[str]
    label_scale: dict[str, dict[str, float]] = field(default_factory=dict)  # label -> its mean and std
    sigma: list[float] | None = None  # of the copula loss, in the labels' units: the left eye's, then the right's
    gamma: list[list[float]] | None = None
    joint: dict[str, Any] | None = None  # the fields of a `CopulaFit` to the final model, for joint predictions
    thresholds: dict[str, float] = field(default_factory=dict)  # label -> a probability, chosen on val
    base: dict[str, Any] | None = None  # the name and hash of the frozen weights, if the run does not hold them
    settings: dict[str, Any] = field(default_factory=dict)  # a record of the run; nothing reads it

    @property
    def labels(self) -> list[str]:
        return [*self.continuous, *self.binary]

    @property
    def copula_columns(self) -> list[str]:
        """In the order of Γ."""
        return [f"{name} {eye}" for names in (self.continuous, self.binary) for eye in EYES for name in names]

    @property
    def needs_eye(self) -> bool:
        return self.method != "cdcl"

    def as_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def read_config(run: Path) -> RunConfig:
    path = run / "config.json"
    unfinished = (run / CHECKPOINT).exists() and not path.exists()
    require(not unfinished, f"{run} holds an unfinished run; give its `train` command again, with `--resume`")
    require(path.is_file(), f"{run} is not a run folder: it has no config.json")
    return parse_config(path.read_bytes(), path)


def parse_config(text: str | bytes, source: Path) -> RunConfig:
    try:
        fields = json.loads(text)
        version = fields.pop("format_version")
        if version in (1, FORMAT_VERSION):
            stored = fields.pop("preprocessing")
            if version == 1:
                stored |= {"crop_margins": False, "prescale": False}
            stored |= {name: tuple(stored[name]) for name in ("mean", "std")}
            config = RunConfig(**fields, preprocessing=Preprocessing(**stored))
            for name, sound in _soundness(config):
                if not sound:
                    raise ValueError(f"impossible {name}")
            return config
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{source} is damaged: {error!r}") from None
    raise InputError(
        f"{source} has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade fundusfast"
    )


def _soundness(config: RunConfig) -> Iterator[tuple[str, bool]]:
    """Each field that prediction reads, and whether a run could have written it. A check may rely on those before."""
    canvas, model = config.preprocessing, config.model
    yield "method or backbone", type(config.method) is type(config.backbone) is str
    yield "labels", type(config.continuous) is type(config.binary) is list and {*map(type, config.labels)} == {str}
    counts = {"num_continuous": config.continuous, "num_binary": config.binary, "num_classes": config.binary}
    yield "number of labels", all(model.get(name, len(labels)) == len(labels) for name, labels in counts.items())
    given = model | (model.get("backbone_options") or {})
    sizes = [np.ravel(given[name]) for name in _SIZES if given.get(name) is not None]
    yield "model", all(_are_numbers(n) and 0 < n <= _LARGEST for size in sizes for n in size)
    yield "model", _are_numbers(eps := given.get("norm_eps", 1)) and eps > 0
    yield "image size", all(type(side) is int and 0 < side <= MAX_IMAGE_SIDE for side in canvas.shape)
    yield "mean or std", _are_numbers([canvas.mean, canvas.std], 2, 3) and min(canvas.std) > 0
    yield "preprocessing", {*map(type, (canvas.crop_margins, canvas.prescale, canvas.stretch))} == {bool}
    yield "thresholds", all(name in config.binary and _are_numbers(at) for name, at in config.thresholds.items())
    yield "label_scale", all(_are_numbers([s["mean"], s["std"]], 2) for s in config.label_scale.values())
    if config.joint is not None:
        sigma, gamma, size = config.joint["sigma"], config.joint["gamma"], 2 * len(config.labels)
        yield "sigma", _are_numbers(sigma, 2 * len(config.continuous)) and min(sigma, default=1) > 0
        yield "gamma", _are_numbers(gamma, size, size) and np.allclose(np.diag(gamma), 1)
        yield "gamma", np.allclose(gamma, np.transpose(gamma)) and np.linalg.eigvalsh(gamma)[0] > 0


def _are_numbers(values: Any, *shape: int) -> bool:
    array = np.array(values)
    return array.shape == shape and array.dtype.kind in "if" and bool(np.isfinite(array).all())
