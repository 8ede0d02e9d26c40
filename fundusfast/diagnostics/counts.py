"""What a step would do on a GPU, counted on fake tensors: nothing is computed, and no GPU is needed.

A launch is one PyTorch operator or Triton kernel. It moves each operand once, and twice if it updates it in place;
what it reads again from cache is not counted, for us or for PyTorch. FLOPs are those of the matrix products.
The peak is that of live tensors, without the allocator's rounding and the libraries' workspaces.
"""

import copy
import math
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeCopyMode, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from fundusfast.diagnostics import steps, timing
from fundusfast.ops import records, support, use_backend

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FREE = ("empty", "_unsafe_view", "lift_fresh", "_local_scalar_dense")
_OVERWRITES = ("copy_", "zero_", "fill_", "bernoulli_")
_UPDATED = {"gelu._forward": "x", "gelu._backward": "grad", "lora._add_low_rank": "out"}  # by a Triton kernel


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops = self.moved = self.launches = self.live = self.peak = 0
        self.seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "fundusfast":  # its real body, not its fake one, and counted in turn
            with self:
                keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                return torch.library.get_kernel(op, "CPU").call_boxed(keys, *args)
        if op.namespace == "aten" and _has_kernel(op, _COMPOSITE) and not _has_kernel(op, torch._C.DispatchKey.CPU):
            with self:  # inside a custom op these arrive whole, and `contiguous` would pass for a view
                return op._op_dk(_COMPOSITE, *args, **(kwargs or {}))
        out = op(*args, **(kwargs or {}))
        self.hold(out)
        name = op.overloadpacket.__name__
        if op.namespace == "aten" and not op.is_view and not any(word in name for word in _FREE):
            unread = name in _OVERWRITES or name.endswith("_like") or name.startswith("new_")
            self.record(args[1:] if unread else args, out, _updated(name, args))
            self.flops += _flops(op.overloadpacket, args, out)
        return out

    def hold(self, tensors: Any) -> None:
        for storage in (t.untyped_storage() for t in _tensors(tensors)):
            if storage not in self.seen:
                self.seen.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.live)

    def _release(self, size: int) -> None:
        self.live -= size

    def record(self, *operands: Any) -> None:
        moved = sum(_addressed(t) for t in _tensors(operands))
        self.moved, self.launches = self.moved + moved, self.launches + (moved > 0)

    def launch(self, kernel: Any, programs: int, *arguments: Any, **_: Any) -> None:
        name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
        named = dict(zip(kernel.arg_names, arguments, strict=False))
        self.record(list({id(a): a for a in arguments}.values()), named.get(_UPDATED.get(name)))


def _fused_dropout() -> Any:
    """A GPU drops out in one kernel, or inside attention's. A CPU takes several passes, and leaves fused attention."""
    attention = F.scaled_dot_product_attention

    def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(x, p, True)[0] if training and p > 0 else x

    def attend(*args: Any, dropout_p: float = 0.0, **kwargs: Any) -> Tensor:
        return attention(*args, **kwargs)

    return mock.patch.multiple(F, dropout=dropout, scaled_dot_product_attention=attend)


def _has_kernel(op: Any, key: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _tensors(tree: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def _updated(name: str, args: Any) -> Any:
    """What a fused optimiser writes without returning it: the parameters and their state."""
    return (args[0], args[2:5]) if name in ("_fused_sgd_", "_fused_adam_") else ()


def _addressed(tensor: Tensor) -> int:
    sizes = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return math.prod(sizes) * tensor.element_size()


def _flops(op: Any, args: Any, out: Any) -> int:
    if "flash_attention" in op.__name__:  # two products forward; backward repeats one and adds four
        q, k = args[1:3] if "backward" in op.__name__ else args[:2]
        return (10 if "backward" in op.__name__ else 4) * q.numel() * k.shape[2]
    if op is torch.ops.aten.convolution_backward:  # PyTorch's formula leaves out the groups
        return 2 * args[0].numel() * args[2][0].numel() * sum(args[-1][:2])
    formula = flop_registry.get(getattr(torch.ops.aten, op.__name__.removesuffix("_"), None))
    return formula(*args, out_val=out) if formula else 0


def count(work: steps.Workload, name: str, dtype: torch.dtype) -> dict[str, float]:
    """`gflop`, `moved_gib`, `launches`, `saved_mib` and `peak_mib` of one step of the variant `name`."""
    mode, model, images = FakeTensorMode(allow_non_fake_inputs=True), steps.model_for(work, name), work.images()
    with FakeCopyMode(mode):
        model, images = copy.deepcopy((model, images))
    with mode:
        variant = steps.variant(work, name, model, images, dtype)
        # PyTorch's leaves do the same products as Triton's, where they can be seen. This also fills the optimiser.
        products, found = _run(variant, kernels=False), _run(variant, kernels=True)
    counts = {"gflop": products[0].flops / 1e9, "moved_gib": found[0].moved / 2**30, "launches": found[0].launches}
    return counts | {"saved_mib": found[1] / 2**20, "peak_mib": found[0].peak / 2**20}


def _run(variant: timing.Variant, kernels: bool) -> tuple[_Counter, int]:
    counter = _Counter()
    counter.hold(variant.held)
    with ExitStack() as stack:
        # The eager path. A mock would remember its arguments, and so keep each block's input alive.
        stack.enter_context(mock.patch.object(records, "is_traced", lambda _: False))  # noqa: PT008
        stack.enter_context(_fused_dropout())
        if kernels:
            stack.enter_context(mock.patch("fundusfast.kernels.tiles.launch", counter.launch))
            stack.enter_context(mock.patch.object(support, "why_not", return_value=None))
        with use_backend(variant.backend), timing.saved_bytes(variant.held) as saved, counter:
            variant.step()
    return counter, sum(saved)
