"""Estimating the copula's σ and Γ, and predicting with them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fundusfast.copula.fit import CopulaFit, fit_copula
    from fundusfast.copula.joint import JointPrediction, predict_joint

__all__ = ["CopulaFit", "JointPrediction", "fit_copula", "predict_joint"]


def __getattr__(name: str) -> Any:
    """Names load on first use, so that `conditional` can be imported without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{'fit' if 'fit' in name.lower() else 'joint'}"), name)
