"""What CdCL is compared with: its backbone and a plain head, trained on the source, the target, or one after the other.

To add a method, write a class here and name it in `BASELINES`. `train cdcl --baseline` and `study cdcl` then have it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from fundusfast.data.batches import Epoch
from fundusfast.errors import require
from fundusfast.training.cdcl import CdCLMethod
from fundusfast.training.method import Stage
from fundusfast.training.settings import CdCLSettings


class TargetOnly(CdCLMethod):
    mixes = False
    first_stage: str | None = None  # methods that give one name here train that stage once in a study

    def __init__(self, settings: CdCLSettings) -> None:
        super().__init__(replace(settings, scale_bias_correction=False, global_branch=True))


class SourceOnly(TargetOnly):
    """The target's val split still chooses the epoch."""

    first_stage = "source"

    def __init__(self, settings: CdCLSettings) -> None:
        require(settings.source is not None, f"the baseline {settings.baseline} needs `--source`")
        super().__init__(settings)

    def stages(self, validate: Callable[[], np.ndarray]) -> Iterator[Stage]:
        yield replace(self._stage("source", self.settings.source_epochs or self.settings.epochs), batches=self._source)

    def _source(self, epoch: int) -> Epoch:
        assert self.cohort.source is not None
        return self.sampler.images(self.cohort.source, None, epoch)


class SourceThenTarget(SourceOnly):
    def stages(self, validate: Callable[[], np.ndarray]) -> Iterator[Stage]:
        yield from super().stages(validate)
        yield self._stage("train", self.settings.epochs)


BASELINES = {"source-only": SourceOnly, "target-only": TargetOnly, "source-then-target": SourceThenTarget}
