"""Finds the picture within its black margins, whatever its shape."""

import numpy as np
from scipy import ndimage

from fundusfast.data.preprocessing import Box

GRID = 256  # samples along the longer side
_BLACKEST = 16  # a margin's level is at most video's black
_ABOVE_BLACK = 6  # low, since to keep some margin costs less than to lose dim retina
_SPECK = 0.005  # of the largest lit region. Smaller ones are noise, or text from the camera
_SMALLEST = 0.25  # of the shorter side. Less is a highlight in a dark picture


def brightest_channel(pixels: np.ndarray) -> np.ndarray:
    brighter: np.ndarray = np.maximum(pixels[..., 0], pixels[..., 1])  # nested, the two calls take mypy minutes
    return np.maximum(brighter, pixels[..., 2])


def find_box(samples: np.ndarray, width: int, height: int) -> Box:
    """From (rows, columns, 3) bytes, taken at the centres of an even grid over an image of this size."""
    levels = brightest_channel(samples)
    border = np.concatenate([levels[0], levels[-1], levels[:, 0], levels[:, -1]])
    black = min(int(np.partition(border, len(border) // 4)[len(border) // 4]), _BLACKEST)
    regions, count = ndimage.label(levels > black + _ABOVE_BLACK)
    if count == 0:
        return 0, 0, width, height
    areas = np.bincount(regions.ravel())
    areas[0] = 0
    lit = (areas >= _SPECK * areas.max())[regions]
    (left, right), (top, bottom) = _span(lit.any(0), width), _span(lit.any(1), height)
    if min(right - left, bottom - top) < _SMALLEST * min(width, height):
        return 0, 0, width, height
    return left, top, right, bottom


def _span(lit: np.ndarray, size: int) -> tuple[int, int]:
    """Every pixel between the dark samples on either side."""
    (first, last), cell = np.flatnonzero(lit)[[0, -1]], size / len(lit)
    return int((first - 0.5) * cell) + 1 if first else 0, min(size, int((last + 1.5) * cell))
