"""From a PyTorch model to an ONNX graph in float32."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fundusfast.errors import require
from fundusfast.evaluation.predictions import forward
from fundusfast.training.config import RunConfig

OPSET = 20  # the first with Gelu
MAX_BYTES = 2**31 - 2**24  # protobuf holds 2 GiB, and the graph needs some


class _Served(nn.Module):
    """Takes canvases as they are decoded, so that whoever serves the graph cannot normalise them wrongly."""

    scale: Tensor
    shift: Tensor

    def __init__(self, model: nn.Module, config: RunConfig) -> None:
        super().__init__()
        self.model, self.continuous = model, len(config.continuous)
        mean, std = (np.reshape(part, (3, 1, 1)) for part in (config.preprocessing.mean, config.preprocessing.std))
        self.register_buffer("scale", torch.tensor(1 / (255 * std), dtype=torch.float32))
        self.register_buffer("shift", torch.tensor(-mean / std, dtype=torch.float32))

    def forward(self, image: Tensor, eye: Any = None) -> tuple[Tensor, Tensor]:
        raw = forward(self.model, image.permute(0, 3, 1, 2).float() * self.scale + self.shift, eye)
        return torch.cat([raw[:, : self.continuous], raw[:, self.continuous :].sigmoid()], 1), raw


def to_onnx(model: nn.Module, config: RunConfig) -> onnx.ModelProto:
    """`model` is on the CPU, with its LoRA merged. The exporter's optimiser folds BatchNorm into the convolutions."""
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    require(size <= MAX_BYTES, f"the model has {size / 2**30:.1f} GiB of weights, and one ONNX file holds 2 GiB")
    inputs = {"image": torch.zeros(3, *config.preprocessing.shape, dtype=torch.uint8)}
    if config.needs_eye:
        inputs["eye"] = torch.zeros(3, dtype=torch.long)
    batch = torch.export.Dim("batch")
    with quiet():
        program: Any = torch.onnx.export(
            _Served(model, config).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["prediction", "raw"],
            dynamic_shapes=[{0: batch}] * len(inputs),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    proto = program.model_proto
    graph = proto.graph
    # The exporter notes each node's stack trace, with this machine's paths.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
    _pool_globally(graph)
    return proto


def _pool_globally(graph: onnx.GraphProto) -> None:
    """ONNX Runtime keeps a CNN's maps in a blocked layout, which it leaves for a ReduceMean but not for this."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    maps = {value.name for value in graph.value_info if len(value.type.tensor_type.shape.dim) == 4}
    for node in graph.node:
        if node.op_type == "ReduceMean" and node.input[0] in maps and node.input[-1] in constants:
            axes = sorted(onnx.numpy_helper.to_array(constants[node.input[-1]]) % 4)
            if axes == [2, 3] and all(a.i for a in node.attribute if a.name == "keepdims"):
                node.op_type = "GlobalAveragePool"
                del node.input[1:], node.attribute[:]


def save(proto: onnx.ModelProto, metadata: dict[str, str], path: Path) -> None:
    onnx.helper.set_model_props(proto, metadata)
    proto.doc_string = "Written by fundusfast: research software, not a medical device."
    onnx.save(proto, path)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The tools warn of their own internals. Whether the result is right is checked by running it."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
