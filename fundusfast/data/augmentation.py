"""Augmentation as data: one warp and one colour matrix an image, drawn here and applied by either loader."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fundusfast.data.preprocessing import Preprocessing

_LUMA = np.array([0.299, 0.587, 0.114])


@dataclass(frozen=True)
class Views:
    """Files, and what to do to each on its canvas. Without matrices, nothing.

    warp (n, 2, 3) maps an output position (x, y, 1) to the canvas, in pixels from the top left corner.
    colour (n, 3, 4) maps (r, g, b, the warped image's mean level) to the new (r, g, b).
    """

    paths: Sequence[str]
    warp: np.ndarray | None = None
    colour: np.ndarray | None = None


@dataclass(frozen=True)
class Augmentation:
    rotation: float = 0.0  # degrees, either way
    flip: bool = False
    crop: float = 0.0  # the largest share of each side that is cut off
    jitter: float = 0.0  # brightness, contrast and saturation are within 1 ± jitter

    def views(self, paths: Sequence[str], samples: np.ndarray, key: Sequence[int], canvas: Preprocessing) -> Views:
        """Views of `paths[samples]`. A draw depends on `key` and the sample alone, not on its batch."""
        chosen = [paths[sample] for sample in samples]
        if self == Augmentation():
            return Views(chosen)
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
