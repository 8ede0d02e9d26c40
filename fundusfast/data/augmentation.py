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
        draws = [np.random.default_rng([*key, sample]).uniform(-1, 1, 8) for sample in samples]
        warp = np.stack([self._warp(np.array([canvas.width, canvas.height]), *draw[:5]) for draw in draws])
        colour = np.stack([_colour(*(1 + self.jitter * draw[5:])) for draw in draws])
        return Views(chosen, warp.astype(np.float32), colour.astype(np.float32))

    def _warp(self, size: np.ndarray, turn: float, side: float, cut: float, x: float, y: float) -> np.ndarray:
        angle, cut = np.radians(self.rotation * turn), self.crop * abs(cut)
        linear = (1 - cut) * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        if self.flip and side < 0:
            linear[:, 0] *= -1
        centre = size / 2
        return np.column_stack([linear, centre * (1 + cut * np.array([x, y])) - linear @ centre])


def _colour(brightness: float, contrast: float, saturation: float) -> np.ndarray:
    mix = saturation * np.eye(3) + (1 - saturation) * _LUMA
    return brightness * np.column_stack([contrast * mix, np.full(3, 1 - contrast)])
