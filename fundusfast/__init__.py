"""Fused kernels and training commands for CdCL and OU-CoViT on retinal images."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fundusfast import models, nn, ops
    from fundusfast.copula import fit_copula, predict_joint
    from fundusfast.deploy.predictor import Predictor
    from fundusfast.models import CdCL, OUCoViT
    from fundusfast.nn import fuse
    from fundusfast.ops import use_backend
    from fundusfast.training.run_folder import load

__all__ = [
    "CdCL",
    "OUCoViT",
    "Predictor",
    "fit_copula",
    "fuse",
    "load",
    "models",
    "nn",
    "ops",
    "predict_joint",
    "use_backend",
]
__version__ = "0.1.0"

# Names load on first use, so that `fundusfast --help` does not wait for torch.
_HOMES = {
    "CdCL": "models",
    "OUCoViT": "models",
    "Predictor": "deploy.predictor",
    "fit_copula": "copula",
    "fuse": "nn",
    "load": "training.run_folder",
    "predict_joint": "copula",
    "use_backend": "ops",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
