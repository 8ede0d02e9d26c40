"""The copula's view of both eyes, as columns beside each image's prediction."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fundusfast.copula.conditional import conditional, eye_pairs
from fundusfast.data.manifest import Manifest
from fundusfast.data.patients import by_image, pair_eyes, paired

LEVEL = 0.9


def joint_columns(
    manifest: Manifest,
    outputs: np.ndarray,
    continuous: Sequence[str],
    binary: Sequence[str],
    joint: Mapping[str, Any],
    level: float = LEVEL,
    given: Sequence[str] = (),
) -> dict[tuple[str, str], np.ndarray]:
    """(label, part) -> a value per image, given the manifest's values of the `given` labels.

    The parts are "" (the prediction), "lower" and "upper" of a continuous label; "", "either" and "both" of a binary.
    """
    pairs = pair_eyes(manifest)
    unknown = np.full(len(manifest), np.nan)
    measured = np.stack([manifest.labels[name] if name in given else unknown for name in (*continuous, *binary)], 1)
    measured = np.where(np.isnan(outputs), np.nan, measured)  # with no prediction, a value tells nothing of the error
    mean, logit = paired(outputs, pairs, len(continuous))
    y_continuous, y_binary = paired(measured, pairs, len(continuous))
    sigma, gamma = np.array(joint["sigma"]), np.array(joint["gamma"])
    found = conditional(mean, logit, sigma, gamma, y_continuous, y_binary, level, eye_pairs(logit.shape[1]))
    parts = (
        (continuous, {"": found.mean, "lower": found.lower, "upper": found.upper}),
        (binary, {"": found.probability, "either": np.tile(found.either, 2), "both": np.tile(found.both, 2)}),
    )
    columns: dict[tuple[str, str], np.ndarray] = {}
    for names, tables in parts:
        per_image = {part: by_image(values, pairs) for part, values in tables.items()}
        columns |= {(name, part): values[:, i] for i, name in enumerate(names) for part, values in per_image.items()}
    return columns


def coverage(manifest: Manifest, outputs: np.ndarray, continuous: int, joint: Mapping[str, Any]) -> dict[str, Any]:
    """For each continuous label, the share of its measured values inside their 90% interval."""
    names = list(manifest.labels)
    columns = joint_columns(manifest, outputs, names[:continuous], names[continuous:], joint)
    shares = {}
    for name, values in manifest.labels.iloc[:, :continuous].items():
        inside = values.between(columns[name, "lower"], columns[name, "upper"])
        shares[name] = float(inside.sum() / values.count()) if values.count() else None
    return shares
