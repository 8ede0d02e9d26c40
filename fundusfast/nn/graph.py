"""A whole training step as one CUDA graph, so that the host launches it in one call."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

WARM_UPS = 3  # these compile the kernels and create the optimiser's state, which a capture may not do


class GraphedStep:
    """Calls `step(*tensors)`, which returns a tensor, and on a GPU soon replays a recording of it instead.

    Only tensors' values may change between calls: give the optimiser `capturable=True`, and a tensor as its rate if
    that changes. `step` must not wait for the GPU, and must clear its gradients. Inputs that differ in shape from
    the first call's, such as an epoch's last batch, run as usual, and so does everything on a CPU.
    """

    def __init__(self, step: Callable[..., Tensor]) -> None:
        self.step, self.calls = step, 0
        self.inputs: list[Tensor] = []
        self.recording: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not inputs[0].is_cuda or (self.inputs and _kinds(inputs) != _kinds(tuple(self.inputs))):
            return self.step(*inputs)
        with torch.cuda.device(inputs[0].device):
            if not self.inputs:
                self.inputs, self.stream = [torch.empty_like(t) for t in inputs], torch.cuda.Stream()
            for own, given in zip(self.inputs, inputs, strict=True):
                own.copy_(given)
            self.calls += 1
            return (self._warm_up() if self.calls <= WARM_UPS else self._replay()).clone()

    def _warm_up(self) -> Tensor:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            out = self.step(*self.inputs).detach()
        torch.cuda.current_stream().wait_stream(self.stream)
        return out

    def _replay(self) -> Tensor:
        if self.recording is None:
            gc.collect()  # a dead graph holds its memory until then, and freeing it during a capture is an error
            graph = torch.cuda.CUDAGraph()
            # A loader's threads go on calling CUDA meanwhile, which the default mode would count as an error.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                out = self.step(*self.inputs).detach()
            self.recording = graph, out
        self.recording[0].replay()  # capturing ran nothing
        return self.recording[1]


def _kinds(tensors: tuple[Tensor, ...]) -> list[tuple[object, ...]]:
    return [(t.shape, t.dtype, t.device) for t in tensors]
