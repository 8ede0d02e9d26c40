"""The one definition of how an image becomes a model's input. It is stored with the weights."""

from dataclasses import dataclass

Box = tuple[int, int, int, int]  # left, top, right, bottom, in a file's own pixels


@dataclass(frozen=True)
class Preprocessing:
    """Upright RGB, scaled to fit height × width (bilinear, antialiased), centred on black, normalised.

    `mean` and `std` are per channel, on the scale 0 to 1. With `crop_margins`, the black round the picture goes first.
    With `prescale`, a large image first shrinks by a whole factor, which a JPEG does while it is decoded.
    With `stretch`, it fills the canvas whatever its shape, and is not antialiased: OpenCV's default resize.
    """

    height: int
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_margins: bool = True
    prescale: bool = True
    stretch: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the canvas: the bytes that are left to augment and normalise."""
        return self.height, self.width, 3

    def placement(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The top, left, height and width that an image of this size takes on the canvas."""
        if self.stretch:
            return 0, 0, self.height, self.width
        scale = min(self.height / height, self.width / width)
        height, width = max(1, round(height * scale)), max(1, round(width * scale))
        return (self.height - height) // 2, (self.width - width) // 2, height, width
