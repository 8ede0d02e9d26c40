"""Both methods, from random weights, on drawn images."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fundusfast.data.patients import with_splits
from fundusfast.data.reader import read_manifest
from fundusfast.data.synthetic import draw_both_eyes, draw_diseases
from fundusfast.training.run import train
from fundusfast.training.run_folder import require_unused
from fundusfast.training.settings import CdCLSettings, OUCoViTSettings

logger = logging.getLogger("fundusfast")


@dataclass(frozen=True)
class Result:
    model: str
    label: str
    metric: str
    value: float
    constant: float  # what one prediction for every image scores

    @property
    def clearly_better(self) -> bool:
        """At least half of the way from the constant predictor to a perfect one."""
        perfect = 0 if self.metric == "mae" else 1
        return abs(self.value - perfect) <= abs(self.constant - perfect) / 2


def run_demo(folder: Path, device: str, report: bool) -> list[Result]:
    require_unused(folder)
    shared: dict[str, Any] = {"pretrained": False, "device": device, "cache_dir": folder / "cache", "report": report}
    return _oucovit(folder, shared) + _cdcl(folder, shared)


def _oucovit(folder: Path, shared: dict[str, Any]) -> list[Result]:
    logger.info("OU-CoViT: axial length (AL) and high myopia (HM) from both eyes")
    settings = OUCoViTSettings(
        manifest=draw_both_eyes(folder / "both-eyes", patients=400),
        out=folder / "oucovit",
        continuous=("AL",),
        binary=("HM",),
        backbone="test_vit",
        image_size=(96, 96),
        augment=False,
        batch_size=16,
        warmup_epochs=12,
        epochs=4,
        lr=5e-3,
        final_lr=5e-4,
        **shared,
    )
    test = train(settings)["test"]
    manifest = with_splits(read_manifest(settings.manifest, ["AL"], ["HM"]), ["HM"], settings.split_seed)
    constant = (manifest.split("test").labels["AL"] - manifest.split("train").labels["AL"].median()).abs().mean()
    return [
        Result("OU-CoViT", "AL", "mae", test["AL"]["mae"], constant),
        Result("OU-CoViT", "HM", "auc", test["HM"]["auc"], 0.5),
    ]


def _cdcl(folder: Path, shared: dict[str, Any]) -> list[Result]:
    logger.info("\nCdCL: DR and AMD in wide-field images, mixed with narrow-field ones")
    settings = CdCLSettings(
        manifest=draw_diseases(folder / "wide-field", patients=150, wide=True),
        source=draw_diseases(folder / "narrow-field", patients=200, wide=False),
        out=folder / "cdcl",
        labels=("DR", "AMD"),
        backbone="test_efficientnet",
        image_size=(128, 160),
        batch_size=8,
        epochs=12,
        lr=5e-3,
        **shared,
    )
    test = train(settings)["test"]
    return [Result("CdCL", name, "ap", m["ap"], m["positives"] / m["images"]) for name, m in test.items()]
