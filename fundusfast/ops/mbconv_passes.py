"""The inverted-residual block's algorithm: what runs, what is saved, and what is computed again.

A norm, its SiLU and the gate are applied by whichever leaf reads the map, so only convolutions' outputs are stored.
"""

from typing import Any, NamedTuple

from torch import Tensor

from fundusfast.ops.backend import leaves
from fundusfast.reference.conv_layers import Gating, Map, MBConv
from fundusfast.reference.maps import by_parts


class Saved(NamedTuple):
    """The expanded map is never here: it is the largest, and one thin product brings it back."""

    stats: tuple[Tensor, ...]  # of each norm
    gating: Gating
    filtered: Tensor | None  # the depthwise convolution's output
    projected: Tensor | None


def _leaves(kernel: bool) -> list[Any]:
    return [leaves(name, kernel) for name in ("batch_norm", "pointwise", "depthwise", "excite")]


def forward(x: Tensor, block: MBConv, kernel: bool, low_memory: bool) -> tuple[Tensor, Saved]:
    norms, pointwise, depthwise, excite = _leaves(kernel)
    expanded = Map(x) if block.expand is None else pointwise.forward(Map(x), *block.expand, inner=True)
    filtered = depthwise.forward(expanded, block.depthwise.weight, block.window, block.depthwise.norm)
    first = () if expanded.stats is None else (expanded.stats,)
    del expanded
    projected, gating = excite.forward(filtered, block.excite, block.project)
    maps = (None, None) if low_memory else (filtered.raw, projected.raw)
    y = norms.finish(projected, block.drop, x if block.skip else None)
    return y, Saved((*first, filtered.stats, projected.stats), gating, *maps)


def backward(
    grad: Tensor, x: Tensor, block: MBConv, saved: Saved, kernel: bool, needs_x: bool
) -> tuple[Tensor | None, list[Tensor]]:
    """Gradients of x and of `block.trained()`, the latter in any shape."""
    norms, pointwise, depthwise, excite = _leaves(kernel)

    def expand() -> Map:
        if block.expand is None:
            return Map(x)
        return Map(pointwise.forward(Map(x), block.expand.weight, None, True).raw, block.expand.norm, saved.stats[0])

    expanded, filtered_raw, projected_raw = None, saved.filtered, saved.projected
    if filtered_raw is None:
        expanded = expand()
        filtered_raw = depthwise.forward(expanded, block.depthwise.weight, block.window, None).raw
    filtered = Map(filtered_raw, block.depthwise.norm, saved.stats[-2], saved.gating.gate)
    if projected_raw is None:
        projected_raw = pointwise.forward(filtered, block.project.weight, None, False).raw

    d_map = norms.finish_backward(grad, Map(projected_raw, block.project.norm, saved.stats[-1]), block.drop)
    last = d_map.sums
    d_map, d_project, d_excite = excite.backward(d_map, block.project.weight, filtered, block.excite, saved.gating)
    del filtered, filtered_raw, projected_raw
    later = [*d_map.sums, d_project, *last, *d_excite]

    skip = grad if block.skip else None
    early_skip = skip if block.expand is None else None
    d_map, d_depthwise = depthwise.backward(
        d_map, expanded or expand(), block.depthwise.weight, block.window, early_skip
    )
    if block.expand is None:
        return d_map.values if needs_x else None, [d_depthwise, *later]
    del expanded
    d_x, d_expand = pointwise.backward(d_map, x, block.expand.weight, skip, needs_x)
    return d_x, [d_expand, *d_map.sums, d_depthwise, *later]


def infer(x: Tensor, block: MBConv, kernel: bool) -> Tensor:
    """With frozen norms and no backward, each norm folds into its convolution."""
    _, pointwise, depthwise, excite = _leaves(kernel)

    def run(part: slice) -> tuple[Tensor]:
        y = x[part] if block.expand is None else pointwise.folded(x[part], block.expand)
        y, terms = depthwise.folded(y, block.depthwise, block.window)
        return (excite.folded_(y, terms, block.excite, block.project, x[part] if block.skip else None),)

    return by_parts(run, x, len(block.depthwise.weight))[0]
