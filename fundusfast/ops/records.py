"""Nested records as the flat lists that a custom op takes and returns, and back."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fundusfast.reference.conv_layers import BatchNorm, Conv, DropPath, Excite, MBConv, Window
from fundusfast.reference.layers import Adapter, Block, Linear, Lora, Norm

_RECORDS: dict[str, Any] = {"A": Adapter, "B": Block, "L": Linear, "R": Lora, "N": Norm}
_RECORDS |= {"M": MBConv, "C": Conv, "S": BatchNorm, "W": Window, "E": Excite, "D": DropPath}


def is_traced(x: Tensor) -> bool:
    """Whether a compiler is looking on, and so needs a custom op."""
    return torch.compiler.is_compiling() or type(x) not in (Tensor, torch.nn.Parameter)


def flatten(record: Any) -> tuple[str, list[Tensor], list[float]]:
    """A letter for each node, and the tensors and the numbers in order."""
    if record is None:
        return "-", [], []
    if isinstance(record, Tensor):
        return "t", [record], []
    if not isinstance(record, tuple):
        return "i" if isinstance(record, int) else "f", [], [float(record)]
    layout = str(len(record))
    tensors: list[Tensor] = []
    numbers: list[float] = []
    for letter, kind in _RECORDS.items():
        if isinstance(record, kind):
            layout = letter
    for field in record:
        more = flatten(field)
        layout, tensors, numbers = layout + more[0], tensors + more[1], numbers + more[2]
    return layout, tensors, numbers


def unflatten(layout: str, tensors: Sequence[Any], numbers: Sequence[float]) -> Any:
    return _build(iter(layout), iter(tensors), iter(numbers))


@cache
def places(layout: str) -> list[Any]:
    """Where a block's trained tensors stand in its flat list."""
    return unflatten(layout, range(len(layout)), [0] * len(layout)).trained()


def scatter(layout: str, tensors: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradients of a block's trained tensors, each at its place in the flat list and in that tensor's shape."""
    found = dict(zip(places(layout), grads, strict=True))
    return [found[i].reshape(t.shape) if i in found else None for i, t in enumerate(tensors)]


def _build(letters: Iterator[str], tensors: Iterator[Any], numbers: Iterator[float]) -> Any:
    letter = next(letters)
    if letter in _RECORDS:
        return _RECORDS[letter](*[_build(letters, tensors, numbers) for _ in _RECORDS[letter]._fields])
    if letter.isdigit():
        return tuple(_build(letters, tensors, numbers) for _ in range(int(letter)))
    if letter in "if":
        return int(next(numbers)) if letter == "i" else next(numbers)
    return next(tensors) if letter == "t" else None
