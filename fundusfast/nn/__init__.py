"""Drop-in modules, losses, and `fuse()`."""

from fundusfast.nn.adapter import DualAdaptBlock, EyeAdapter
from fundusfast.nn.copula import CopulaLoss
from fundusfast.nn.fusing import fuse
from fundusfast.nn.graph import GraphedStep
from fundusfast.nn.heads import AdaptiveFeatureFusion, ClassifierHead
from fundusfast.nn.lap import LocalAveragePool
from fundusfast.nn.scale_bias import ScaleBiasCorrection

__all__ = [
    "AdaptiveFeatureFusion",
    "ClassifierHead",
    "CopulaLoss",
    "DualAdaptBlock",
    "EyeAdapter",
    "GraphedStep",
    "LocalAveragePool",
    "ScaleBiasCorrection",
    "fuse",
]
