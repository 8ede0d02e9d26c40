"""Predictions and labels as the fit and the joint prediction take them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fundusfast.errors import InputError
from fundusfast.ops.copula import check_predictions, require_labels


def as_data(mean: Any, logit: Any, y_continuous: Any, y_binary: Any) -> list[Tensor]:
    """Checked float64 copies on the CPU, from tensors, arrays or tables. Labels of None were not measured."""
    mean, logit = _tensor(mean), _tensor(logit)
    y_continuous = torch.full_like(mean, torch.nan) if y_continuous is None else _tensor(y_continuous)
    y_binary = torch.full_like(logit, torch.nan) if y_binary is None else _tensor(y_binary)
    check_predictions(mean, logit, y_continuous, y_binary)
    require_labels(y_continuous, y_binary)
    for name, predictions, labels in (("mean", mean, y_continuous), ("logit", logit, y_binary)):
        for row, column in (~predictions.isfinite() & ~labels.isnan()).nonzero()[:1].tolist():
            raise InputError(f"{name}[{row}, {column}] is not finite, though its label was measured")
    return [mean, logit, y_continuous, y_binary]


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to("cpu", torch.float64, copy=True)
    return torch.from_numpy(np.array(values, dtype=np.float64))
