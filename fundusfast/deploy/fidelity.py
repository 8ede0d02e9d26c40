"""How far an export is from its model, and whether that is too far."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from fundusfast.data.manifest import Manifest
from fundusfast.evaluation.metrics import Scored
from fundusfast.training.config import RunConfig

FLOAT32 = 1e-4  # the largest difference of a standardised value or a logit; beyond ±10, it grows with the output
RANKING, ERROR = 0.01, 0.02  # the most that AUC or AP may fall, and the share by which MAE may rise
# Limits of the mean difference. Without measurements it is all that can be checked. With them, a probability is still
# held, since a shift would leave AUC as it is and yet spoil the thresholds.
PROBABILITY, UNMEASURED_PROBABILITY, UNMEASURED_VALUE = 0.03, 0.01, 0.05


@dataclass(frozen=True)
class Figure:
    label: str
    name: str
    value: float
    limit: float | None = None  # the worst that is allowed
    model: float | None = None  # the PyTorch model's own value of a metric
    unit: str = ""

    @property
    def fails(self) -> bool:
        sign = -1 if self.name in ("AUC", "AP") else 1
        return self.limit is not None and not sign * self.value <= sign * self.limit

    def __str__(self) -> str:
        model = "" if self.model is None else f" against the model's {self.model:.4g}"
        limit = "" if self.limit is None else f" (limit {self.limit:.4g})"
        return f"{self.label}: {self.name} {self.value:.4g}{self.unit and ' '}{self.unit}{model}{limit}"


def compare(config: RunConfig, images: Manifest, model: np.ndarray, export: np.ndarray, exact: bool) -> list[Figure]:
    """From both sides' raw outputs. `images` may have any of the labels. `exact` holds the export to float32."""
    at = [config.labels.index(name) for name in images.labels]
    before, after = (Scored(images, outputs[:, at]).metrics() for outputs in (model, export))
    figures = []
    for i, label in enumerate(config.labels):
        scale: dict[str, Any] = config.label_scale.get(label, {"mean": 0, "std": 1})
        pair = (np.stack([model[:, i], export[:, i]]) - scale["mean"]) / scale["std"]
        largest = (np.abs(pair[1] - pair[0]) / np.maximum(1, np.abs(pair[0]) / 10)).max()
        binary = label in config.binary
        units = ("in logits", "in probability") if binary else ("standard deviations",) * 2
        figures.append(Figure(label, "largest difference", float(largest), FLOAT32 if exact else None, unit=units[0]))
        metrics = [
            Figure(
                label, key.upper(), after[label][key], value * (1 + ERROR) if key == "mae" else value - RANKING, value
            )
            for key in ("mae", "auc", "ap")
            if not exact and (value := before.get(label, {}).get(key)) is not None
        ]
        mean = np.abs(np.subtract(*(expit(pair) if binary else pair))).mean()
        measured, unmeasured = (PROBABILITY, UNMEASURED_PROBABILITY) if binary else (None, UNMEASURED_VALUE)
        limit = None if exact else measured if metrics else unmeasured
        figures += [Figure(label, "mean difference", float(mean), limit, unit=units[1]), *metrics]
    return figures
