"""`predict_joint`: what the copula says about the labels, given those that were measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fundusfast.copula.conditional import conditional, eye_pairs
from fundusfast.copula.data import as_data
from fundusfast.errors import require
from fundusfast.ops.copula import as_parameters


@dataclass(frozen=True)
class JointPrediction:
    """Float64 tensors on the predictions' device. A label that was given comes back as it is, with no spread."""

    mean: Tensor  # (patients, continuous labels), as are the next three
    std: Tensor
    lower: Tensor
    upper: Tensor
    probability: Tensor  # (patients, binary labels)
    either: Tensor  # (patients, pairs): that at least one label of the pair is 1
    both: Tensor


def predict_joint(
    mean: Any,
    logit: Any,
    sigma: Any,
    gamma: Any,
    y_continuous: Any = None,
    y_binary: Any = None,
    level: float = 0.9,
    pairs: Sequence[tuple[int, int]] | None = None,
) -> JointPrediction:
    """Intervals and probabilities from a model's outputs and a fitted copula, given the labels that are not NaN.

    The intervals hold `level` of the probability, with equal tails. `pairs` are columns of `logit`; by default,
    each column of its first half with the same of its second, which for `OUCoViT` is a label's two eyes.
    A NaN prediction, as for an eye with no image, gives NaN wherever it is needed and changes nothing else.
    """
    device = mean.device if isinstance(mean, Tensor) else torch.device("cpu")
    mean, logit, y_continuous, y_binary = as_data(mean, logit, y_continuous, y_binary)
    sigma, gamma = (t.cpu() for t in as_parameters(sigma, gamma))
    continuous, binary = mean.shape[1], logit.shape[1]
    require(len(sigma) == continuous, f"sigma has {len(sigma)} entries, and mean {continuous} columns")
    require(len(gamma) == continuous + binary, f"gamma has {len(gamma)} rows for {continuous + binary} columns")
    require(0 < level < 1, f"level must be between 0 and 1, not {level}")
    pairs = eye_pairs(binary) if pairs is None else pairs
    for pair in pairs:
        require(len({*pair} & {*range(binary)}) == len(pair) == 2, f"pairs must be two columns of logit, not {pair}")
    m, z, s, g, y, b = (t.detach().double().numpy() for t in (mean, logit, sigma, gamma, y_continuous, y_binary))
    found = conditional(m, z, s, g, y, b, level, pairs)
    return JointPrediction(*(torch.from_numpy(part).to(device).contiguous() for part in found))
