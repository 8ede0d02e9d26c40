"""Augmentation as data: one warp and one colour matrix an image, drawn here and applied by either loader."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fundusfast.data.manifest import ImageFile
from fundusfast.data.preprocessing import Preprocessing

_LUMA = np.array([0.299, 0.587, 0.114])


@dataclass(frozen=True)
class Views:
    """Files, and what to do to each on its canvas. `reference.augment` defines the matrices."""

    files: Sequence[ImageFile]
    warp: np.ndarray  # (n, 2, 3)
    colour: np.ndarray  # (n, 3, 4)

    @classmethod
    def plain(cls, files: Sequence[ImageFile]) -> "Views":
        return cls(files, *(np.tile(np.eye(n, n + 1, dtype=np.float32), (len(files), 1, 1)) for n in (2, 3)))


@dataclass(frozen=True)
class Augmentation:
    rotation: float = 0.0  # degrees, either way
    flip: bool = False
    crop: float = 0.0  # the largest share of each side that is cut off
    jitter: float = 0.0  # brightness, contrast and saturation are within 1 ± jitter

    def views(
        self, files: Sequence[ImageFile], samples: np.ndarray, key: Sequence[int], canvas: Preprocessing
    ) -> Views:
        """Views of `files[samples]`. A draw depends on `key` and the sample alone, not on its batch."""
        chosen = [files[sample] for sample in samples]
        if self == Augmentation():
            return Views.plain(chosen)
        draws = np.stack([np.random.default_rng([*key, sample]).uniform(-1, 1, 8) for sample in samples]).T
        warp = self._warps(np.array([canvas.width, canvas.height]) / 2, *draws[:5])
        return Views(chosen, warp.astype(np.float32), _colours(1 + self.jitter * draws[5:]).astype(np.float32))

    def _warps(
        self, centre: np.ndarray, turn: np.ndarray, side: np.ndarray, cut: np.ndarray, *shift: np.ndarray
    ) -> np.ndarray:
        angle, cut = np.radians(self.rotation * turn), self.crop * np.abs(cut)
        cos, sin, mirror = np.cos(angle), np.sin(angle), np.where(self.flip & (side < 0), -1, 1)
        linear = ((1 - cut) * np.array([[mirror * cos, -sin], [mirror * sin, cos]])).transpose(2, 0, 1)
        return np.dstack([linear, centre * (1 + cut * np.array(shift)).T - linear @ centre])


def _colours(factors: np.ndarray) -> np.ndarray:
    brightness, contrast, saturation = factors[:, :, None, None]
    mix = saturation * np.eye(3) + (1 - saturation) * _LUMA
    return brightness * np.dstack([contrast * mix, (1 - contrast).repeat(3, 1)])
