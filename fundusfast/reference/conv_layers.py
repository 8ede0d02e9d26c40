"""The layers of an inverted-residual block as plain records, and what its leaves hand to one another.

Convolution weights keep their four axes. Between the leaves, a map is dense and (B, H, W, C).
"""

from typing import NamedTuple

from torch import Tensor


def padded_channels(channels: int) -> int:
    """The width of a map that kernels keep to themselves: with zeros added, each pixel starts on 16 bytes."""
    return (channels + 7) // 8 * 8


class BatchNorm(NamedTuple):
    """With `training`, it uses the batch's statistics, and updates the running ones if it has any."""

    weight: Tensor
    bias: Tensor
    mean: Tensor | None
    var: Tensor | None
    batches: Tensor | None
    eps: float
    momentum: float
    training: bool

    def untracked(self) -> "BatchNorm":
        return BatchNorm(self.weight, self.bias, None, None, None, self.eps, self.momentum, self.training)


class Conv(NamedTuple):
    """A convolution with no bias, and the norm after it."""

    weight: Tensor
    norm: BatchNorm


class Window(NamedTuple):
    size: int
    stride: int
    same: bool  # TensorFlow's padding, which depends on the input's size; else half a window on each side

    def outputs(self, inputs: int) -> int:
        return (inputs + self.stride - 1) // self.stride

    def padding(self, inputs: int) -> tuple[int, int]:
        """Before and after, along an axis of that length."""
        total = (self.outputs(inputs) - 1) * self.stride + self.size - inputs if self.same else self.size - 1
        return total // 2, total - total // 2


class Excite(NamedTuple):
    """Squeeze-and-excitation: each channel is scaled by sigmoid(up(silu(down(the map's mean))))."""

    down_weight: Tensor  # (R, C, 1, 1)
    down_bias: Tensor
    up_weight: Tensor  # (C, R, 1, 1)
    up_bias: Tensor


class DropPath(NamedTuple):
    keep: Tensor  # (B,), of zeros and ones
    scale: float


class MBConv(NamedTuple):
    """expand, SiLU, depthwise, SiLU, excite, project; with `skip`, drop-path and the input added."""

    expand: Conv | None
    depthwise: Conv
    window: Window
    excite: Excite
    project: Conv
    skip: bool
    drop: DropPath | None

    def convs(self) -> list[Conv]:
        return [conv for conv in (self.expand, self.depthwise, self.project) if conv is not None]

    def trained(self) -> list[Tensor]:
        return [*(t for conv in self.convs() for t in (conv.weight, conv.norm.weight, conv.norm.bias)), *self.excite]

    def with_norms(self, norms: list[BatchNorm]) -> "MBConv":
        convs = [Conv(conv.weight, norm) for conv, norm in zip(self.convs(), norms, strict=True)]
        expand = None if self.expand is None else convs[0]
        return MBConv(expand, convs[-2], self.window, self.excite, convs[-1], self.skip, self.drop)


class Map(NamedTuple):
    """A convolution's output, and the steps that whoever reads it still has to apply: norm, SiLU and gate."""

    raw: Tensor
    norm: BatchNorm | None = None
    stats: Tensor | None = None  # five rows, at least float32, from the norm's mean to its variance
    gate: Tensor | None = None  # (B, C)

    def share(self) -> float:
        """Of one value in its channel's statistics. Frozen ones do not depend on the batch."""
        return self.raw.shape[3] / self.raw.numel() if self.norm is not None and self.norm.training else 0.0


class Gating(NamedTuple):
    """What squeeze-and-excitation computed, in at least float32."""

    pooled: Tensor  # (B, C)
    hidden: Tensor  # (B, R), before its SiLU
    gate: Tensor  # (B, C)


class Grad(NamedTuple):
    """The gradient of a convolution's output. With `of`, it is that of the norm's, and the reader finishes it."""

    values: Tensor
    of: Map | None = None
    sums: Tensor | None = None  # (2, C): the gradients of the norm's weight and bias
    drop: DropPath | None = None
