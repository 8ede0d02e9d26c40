"""Metrics per label, pooled over eyes. A metric that the labels leave undefined is None."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import expit

from fundusfast.data.manifest import Manifest

Metrics = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Column:
    """One label's measured values, beside the model's predictions or, for a binary label, its logits."""

    name: str
    binary: bool
    images: np.ndarray  # their positions in the manifest
    y: np.ndarray
    output: np.ndarray
    threshold: float | None  # a probability; from it up, an image is called positive

    @property
    def both_classes(self) -> bool:
        return self.binary and 0 < self.y.sum() < len(self.y)

    def terms(self) -> dict[str, np.ndarray]:
        """For each metric that is a mean, every image's value; NaN where the image has no part in it."""
        y, output = self.y, self.output
        if not self.binary:
            return {"mae": np.abs(y - output), "mse": (y - output) ** 2}
        terms = {"ce": np.logaddexp(0, (1 - 2 * y) * output)}
        if self.threshold is not None:
            right = (expit(output) >= self.threshold) == y
            terms |= {"sensitivity": np.where(y == 1, right, np.nan), "specificity": np.where(y == 0, right, np.nan)}
        return terms

    def metrics(self) -> dict[str, float | None]:
        from sklearn.metrics import average_precision_score, roc_auc_score  # slow to import, and `predict` has no use

        ranks = {"auc": roc_auc_score, "ap": average_precision_score} if self.binary else {}
        found = {key: float(rank(self.y, self.output)) if self.both_classes else None for key, rank in ranks.items()}
        return found | {key: None if np.isnan(t).all() else float(np.nanmean(t)) for key, t in self.terms().items()}


@dataclass(frozen=True)
class Scored:
    """`outputs` (images, labels) holds the continuous labels' predictions, then the binary labels' logits."""

    manifest: Manifest
    outputs: np.ndarray
    thresholds: Mapping[str, float] = field(default_factory=dict)

    def columns(self, eye: str | None = None) -> Iterator[Column]:
        for i, (name, labels) in enumerate(self.manifest.labels.items()):
            at = np.flatnonzero(labels.notna() if eye is None else labels.notna() & (self.manifest.rows["eye"] == eye))
            binary = i >= self.manifest.continuous
            yield Column(name, binary, at, labels.to_numpy()[at], self.outputs[at, i], self.thresholds.get(name))

    def metrics(self) -> Metrics:
        return {
            c.name: c.metrics() | ({"positives": int(c.y.sum())} if c.binary else {}) | {"images": len(c.y)}
            for c in self.columns()
        }

    def best_thresholds(self) -> dict[str, float]:
        """For each label with both classes, the probability with the highest sensitivity + specificity."""
        from sklearn.metrics import roc_curve

        found = {}
        for column in filter(lambda column: column.both_classes, self.columns()):
            false, true, cuts = (part[1:] for part in roc_curve(column.y, column.output, drop_intermediate=False))
            best = int(np.argmax(true - false))
            found[column.name] = float(expit(cuts[best : best + 2].mean()))  # halfway to the next image below
        return found


def mean_of(metrics: Metrics, key: str) -> float | None:
    """The mean over the labels for which `key` is defined."""
    values = [label[key] for label in metrics.values() if label.get(key) is not None]
    return float(np.mean(values)) if values else None
