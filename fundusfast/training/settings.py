"""What a run can be asked to do. The defaults are the papers'."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fundusfast.data.layout import PLAIN, Layout
from fundusfast.errors import require

LoaderName = Literal["auto", "dali", "torch"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
MAX_IMAGE_SIDE, MAX_BATCH, MAX_RANK = 8192, 2**20, 4096
# These say how a run is computed and not what it is, so they may change when it is resumed.
MACHINE_SETTINGS = frozenset(
    {
        "memory",
        "loader",
        "precision",
        "backend",
        "device",
        "cuda_graph",
        "micro_batch",
        "max_memory",
        "cache",
        "resume",
        "tensorboard",
        "report",
        "report_cases",
    }
)


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    manifest: Path
    layout: Layout = PLAIN
    source: Path | None = None  # CdCL's ordinary fundus photos
    source_layout: Layout = PLAIN
    image_size: tuple[int, int] | None = None  # height, width; None is the backbone's own
    crop_margins: bool = True
    skip_bad_images: bool = False
    cache: bool = True
    cache_dir: Path | None = None
    augment: bool = True
    rotation: float  # these four are the fields of `Augmentation`
    flip: bool
    crop: float
    jitter: float
    seed: int = 0
    split_seed: int = 0  # apart from `seed`, so that runs with several seeds share their test patients
    fold: int | None = None  # of five; with one, a split column is not used

    def __post_init__(self) -> None:
        self._at_least(seed=0, split_seed=0)
        require(self.fold in (None, *range(5)), f"fold must be from 0 to 4, not {self.fold}")
        require(self.seed < 2**63, f"seed must be below 2^63, not {self.seed}")
        require(self.source is not None or self.source_layout == PLAIN, "the source's table options need `--source`")
        for name, most in (("rotation", 180), ("crop", 0.9), ("jitter", 1)):
            require(0 <= getattr(self, name) <= most, f"{name} must be from 0 to {most}, not {getattr(self, name)}")
        fits = all(16 <= side <= MAX_IMAGE_SIDE for side in self.image_size or ())
        require(fits, f"image_size must be between 16 and {MAX_IMAGE_SIDE} pixels a side, not {self.image_size}")

    def _at_least(self, **bounds: int) -> None:
        for name, bound in bounds.items():
            value = getattr(self, name)
            require(value is None or value >= bound, f"{name} must be at least {bound}, not {value}")

    def _at_most(self, **bounds: int) -> None:
        for name, bound in bounds.items():
            value = getattr(self, name)
            require(value is None or value <= bound, f"{name} must be at most {bound:,}, not {value}")


@dataclass(frozen=True, kw_only=True)
class Settings(DataSettings):
    out: Path
    backbone: str
    epochs: int
    batch_size: int
    lr: float
    pretrained: bool = True
    weights: Path | None = None  # a file to load instead of the backbone's published weights
    ema: float = 0.0  # the decay, per step, of the averaged weights that are validated and kept; 0 is off
    refit: bool = False  # once val has chosen the epochs, train again from the start, on train and val
    memory: Literal["normal", "low"] = "normal"
    loader: LoaderName = "auto"
    precision: Precision = "auto"
    backend: Literal["auto", "reference", "kernels"] = "auto"
    device: str = "auto"
    cuda_graph: bool = False
    micro_batch: int | None = None  # the most of a batch that a process takes in one pass; gradients accumulate
    max_memory: int | None = None  # bytes; `memory` and `micro_batch` are then chosen to stay under it
    patience: int | None = None  # a stage stops after this many epochs with no better validation
    resume: bool = False
    tensorboard: bool = False
    report: bool = True
    report_cases: int = 0  # the report shows this many of the test images that it got most wrong, with their names

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(epochs=1, batch_size=1, micro_batch=1, max_memory=1, patience=1, report_cases=0)
        self._at_most(batch_size=MAX_BATCH, micro_batch=MAX_BATCH)
        require(0 < self.lr < math.inf, f"lr must be above 0, not {self.lr}")
        require(0 <= self.ema < 1, f"ema must be at least 0 and below 1, not {self.ema}")

    def record(self) -> dict[str, Any]:
        """Without the paths: they can name a patient or a person, and a model gets passed on."""
        private = ("manifest", "layout", "source", "source_layout", "cache_dir", "out")
        found = {name: value for name, value in vars(self).items() if name not in private}
        files = ["weights", "peft", *(["backbone"] if Path(self.backbone).is_dir() else [])]
        return found | {name: Path(found[name]).absolute().name for name in files if found.get(name)}


@dataclass(frozen=True, kw_only=True)
class CdCLSettings(Settings):
    labels: tuple[str, ...]
    backbone: str = "efficientnet_b3_pruned"
    image_size: tuple[int, int] | None = (512, 650)
    epochs: int = 50  # the paper gives no limit, only its patience
    batch_size: int = 4  # target images; as many mixups join them
    lr: float = 1e-3
    rotation: float = 180
    flip: bool = True
    crop: float = 0.05
    jitter: float = 0.3
    patience: int | None = 10
    ratio: float = 4
    mixup: float = 0.7
    scale_bias_correction: bool = True
    global_branch: bool = True
    average_flips: bool = False
    baseline: str | None = None  # a name in `BASELINES`, to train that instead of CdCL
    source_epochs: int | None = None  # of a baseline's stage on the source; None is `epochs`

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(ratio=1, source_epochs=1)
        require(bool(self.labels), "labels must name at least one column")
        require(0 < self.mixup < 1, f"mixup must be between 0 and 1, not {self.mixup}")


@dataclass(frozen=True, kw_only=True)
class OUCoViTSettings(Settings):
    continuous: tuple[str, ...] = ()
    binary: tuple[str, ...] = ()
    backbone: str = "vit_base_patch16_224.augreg_in21k"
    warmup_epochs: int = 20
    epochs: int = 15
    batch_size: int = 32  # patients
    lr: float = 1e-4
    final_lr: float | None = None  # of the last stage; None is `lr`
    lr_drop: int = 10  # epochs into each stage after which its rate is a tenth
    rotation: float = 10
    flip: bool = False  # it would turn a left eye into a right one
    crop: float = 0.0  # scale is the cue for axial length
    jitter: float = 0.1
    rank: int = 8
    alpha: float | None = None
    targets: tuple[str, ...] = ("q", "v", "o")
    lora_dropout: float = 0.0
    adapter: Literal["ffn", "before_ffn", "after_embedding", "before_fc", "none"] = "ffn"
    adapter_width: int = 1
    copula: Literal["likelihood", "paper", "none"] = "likelihood"
    peft: Path | None = None  # a PEFT adapter's folder, for LoRA to start from
    cnn: bool = False  # the backbone is a CNN: all of it trains, with no LoRA and no adapters

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(warmup_epochs=1, lr_drop=1, rank=1, adapter_width=1)
        self._at_most(rank=MAX_RANK, adapter_width=MAX_RANK)
        require(self.peft is None or not self.cnn, "a CNN has no LoRA, so it takes no PEFT adapter")
        require(self.source is None, "a source manifest is for CdCL")
        require(bool(self.continuous or self.binary), "name at least one continuous or binary label")
        require(self.final_lr is None or 0 < self.final_lr < math.inf, f"final_lr must be above 0, not {self.final_lr}")
