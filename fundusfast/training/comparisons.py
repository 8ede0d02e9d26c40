"""The papers' comparisons: which runs a study holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fundusfast.data.layout import PLAIN
from fundusfast.data.patients import FOLDS
from fundusfast.errors import require
from fundusfast.training.baselines import BASELINES
from fundusfast.training.settings import CdCLSettings, OUCoViTSettings


@dataclass(frozen=True)
class Variant:
    """A row of the table."""

    name: str  # also that of its folder
    settings: CdCLSettings | OUCoViTSettings
    against: str  # the variant whose figures are subtracted from this one's
    first_stage: str | None = None  # variants with one name here differ only after their first stage


@dataclass(frozen=True)
class Comparison:
    variants: list[Variant]
    over: str  # the setting that tells a variant's runs apart: "fold" or "seed"
    values: Sequence[int]

    def only(self, names: Sequence[str]) -> "Comparison":
        known = [variant.name for variant in self.variants]
        for name in names:
            require(name in known, f"`--methods` names {name!r}; this study has {', '.join(known)}")
        return replace(self, variants=[variant for variant in self.variants if not names or variant.name in names])


def oucovit_comparison(
    base: OUCoViTSettings, ranks: Sequence[int] = (4, 8, 16), folds: int = FOLDS, cnn: str | None = None
) -> Comparison:
    """LoRA alone, with adapters, with the copula and with both, at each rank; and a CNN without and with the copula."""
    require(bool(ranks), "give at least one rank")
    require(1 <= folds <= FOLDS, f"folds must be from 1 to {FOLDS}, not {folds}")
    require("none" not in (base.adapter, base.copula), "a study turns the adapters and the copula off by itself")
    require(base.patience is None, "in this study every variant gets the same epochs, so it takes no `--patience`")
    variants = []

    def add_pair(plain: str, with_copula: str, against: str, **changes: Any) -> None:
        variants.append(Variant(plain, replace(base, **changes, copula="none"), against, plain))
        variants.append(Variant(with_copula, replace(base, **changes), against, plain))

    for rank in dict.fromkeys(ranks):
        whole = f"oucovit-r{rank}"
        add_pair(f"lora-r{rank}", f"lora-copula-r{rank}", whole, rank=rank, adapter="none")
        add_pair(f"lora-adapters-r{rank}", whole, whole, rank=rank)
    if cnn is not None:
        add_pair("cnn", "cnn-copula", "cnn-copula", backbone=cnn, cnn=True, weights=None, peft=None)
    return Comparison(variants, "fold", range(folds))


def cdcl_comparison(base: CdCLSettings, ratios: Sequence[float] = (), seeds: Sequence[int] = (0, 1, 2)) -> Comparison:
    """The baselines, CdCL, its three ablations, and CdCL at the other `ratios`."""
    require(base.source is not None, "the study needs `--source`")
    require(len(seeds) > 0, "give at least one seed")
    ablations: dict[str, dict[str, Any]] = {
        "cdcl": {},
        "cdcl-no-source": {"source": None, "source_layout": PLAIN},
        "cdcl-no-correction": {"scale_bias_correction": False},
        "cdcl-no-global": {"global_branch": False},
        **{f"cdcl-r{ratio:g}": {"ratio": ratio} for ratio in ratios if ratio != base.ratio},
    }
    variants = [
        Variant(name, replace(base, baseline=name), "cdcl", kind.first_stage) for name, kind in BASELINES.items()
    ]
    variants += [Variant(name, replace(base, **changes), "cdcl") for name, changes in ablations.items()]
    return Comparison(variants, "seed", list(dict.fromkeys(seeds)))
