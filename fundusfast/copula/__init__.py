"""Estimating the copula's σ and Γ, and predicting with them."""

from fundusfast.copula.fit import CopulaFit, fit_copula
from fundusfast.copula.joint import JointPrediction, predict_joint

__all__ = ["CopulaFit", "JointPrediction", "fit_copula", "predict_joint"]
