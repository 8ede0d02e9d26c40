"""A model's outputs as the columns of a table of predictions."""

import numpy as np
from scipy.special import expit

from fundusfast.data.manifest import Manifest


def naming_columns(manifest: Manifest) -> dict[str, np.ndarray]:
    return {name: manifest.rows[name].to_numpy() for name in ("image", "patient", "eye")}


def point_columns(outputs: np.ndarray, labels: list[str], continuous: int) -> dict[str, np.ndarray]:
    """Continuous labels in their own units, binary labels as probabilities."""
    return {name: outputs[:, i] if i < continuous else expit(outputs[:, i]) for i, name in enumerate(labels)}
