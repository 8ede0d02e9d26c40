"""The one definition of how an image becomes a model's input. It is stored with the weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preprocessing:
    """Upright RGB, scaled to fit height × width (bilinear, antialiased), centred on black, normalised.

    `mean` and `std` are per channel, on the scale 0 to 1.
    """

    height: int
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def placement(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The top, left, height and width that an image of this size takes on the canvas."""
        scale = min(self.height / height, self.width / width)
        height, width = max(1, round(height * scale)), max(1, round(width * scale))
        return (self.height - height) // 2, (self.width - width) // 2, height, width
