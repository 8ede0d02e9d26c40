"""Metrics per label, pooled over eyes. A metric that the labels leave undefined is None."""

from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from fundusfast.data.manifest import Manifest
from fundusfast.evaluation.joint import coverage

Metrics = dict[str, dict[str, Any]]


def score(manifest: Manifest, outputs: np.ndarray, continuous: int, joint: dict[str, Any] | None = None) -> Metrics:
    """`outputs` (images, labels) holds the continuous labels' predictions, then the binary labels' logits.

    With a run's `joint` model, a continuous label also gets the coverage of its 90% intervals.
    """
    metrics = {}
    for column, (name, labels) in enumerate(manifest.labels.items()):
        seen = labels.notna().to_numpy()
        measure = _regression if column < continuous else _classification
        metrics[name] = {**measure(labels.to_numpy()[seen], outputs[seen, column]), "images": int(seen.sum())}
    for name, share in coverage(manifest, outputs, continuous, joint).items() if joint else ():
        metrics[name]["coverage"] = share
    return metrics


def mean_of(metrics: Metrics, key: str) -> float | None:
    """The mean over the labels for which `key` is defined."""
    values = [label[key] for label in metrics.values() if label.get(key) is not None]
    return float(np.mean(values)) if values else None


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def _regression(y: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    return {"mae": _mean(np.abs(y - predicted)), "mse": _mean((y - predicted) ** 2)}


def _classification(y: np.ndarray, logit: np.ndarray) -> dict[str, Any]:
    both_classes = 0 < y.sum() < len(y)
    return {
        "auc": float(roc_auc_score(y, logit)) if both_classes else None,
        "ap": float(average_precision_score(y, logit)) if both_classes else None,
        "ce": _mean(np.logaddexp(0, (1 - 2 * y) * logit)),
        "positives": int(y.sum()),
    }
