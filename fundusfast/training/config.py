"""`config.json`: all that is needed, beside the weights, to use a trained model."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fundusfast.data.preprocessing import Preprocessing
from fundusfast.errors import InputError, require

FORMAT_VERSION = 2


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
    def needs_eye(self) -> bool:
        return self.method != "cdcl"

    def as_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def read_config(run: Path) -> RunConfig:
    path = run / "config.json"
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
            return RunConfig(**fields, preprocessing=Preprocessing(**stored))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{source} is damaged: {error!r}") from None
    raise InputError(
        f"{source} has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade fundusfast"
    )
