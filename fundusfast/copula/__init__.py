"""Estimating the copula's σ and Γ from predictions and labels."""

from fundusfast.copula.fit import CopulaFit, fit_copula

__all__ = ["CopulaFit", "fit_copula"]
