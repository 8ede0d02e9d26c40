"""A float32 graph in float16 or int8, by ONNX Runtime's tools."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from fundusfast.deploy.engine import Batch
from fundusfast.deploy.graph import quiet
from fundusfast.deploy.onnx_engine import feed
from fundusfast.errors import require

_NARROWEST = 32  # a narrower layer is an adapter or a head: little of the time, and much of the accuracy


def to_fp16(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The last layer and what follows stay in float32: at 26 mm, float16 resolves only 0.016 mm."""
    nodes = proto.graph.node
    last = max(i for i, node in enumerate(nodes) if node.op_type in ("Gemm", "MatMul"))
    with quiet():
        halved = convert_float_to_float16(proto, keep_io_types=True, node_block_list=[n.name for n in nodes[last:]])
        tools = OnnxModel(halved)
        tools.remove_cascaded_cast_nodes()  # or each float32 node's result is still rounded to float16 and back
        tools.topological_sort()  # the converter appends its casts
    return halved


def to_int8(proto: onnx.ModelProto, batches: Sequence[Batch], scratch: Path) -> onnx.ModelProto:
    """The wide linear layers. Their scales are fixed, so no image's result depends on the others in its batch."""
    weights = {tensor.name: tensor for tensor in proto.graph.initializer}
    shapes = {name: tensor.dims for name, tensor in weights.items() if len(tensor.dims) == 2}
    products = [node for node in proto.graph.node if node.op_type == "MatMul"]
    layers = [node for node in products if min(shapes.get(node.input[1], [0])) >= _NARROWEST]
    require(bool(layers), "int8 is for a transformer's linear layers, and this model has none; use fp32")
    *peaks, exact = _observe(proto, batches, [node.input[0] for node in layers])
    for node, peak in zip(layers, peaks, strict=True):
        _smooth(proto.graph, node, weights[node.input[1]], peak)
    with quiet():
        quantization.quantize_static(
            proto,
            scratch / "int8.onnx",
            _Feeds(proto, batches),
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=[node.name for node in layers],
            per_channel=True,
            reduce_range=True,  # 7-bit weights: with 8, the sums saturate on a CPU without VNNI
            activation_type=quantization.QuantType.QUInt8,
            calibration_providers=["CPUExecutionProvider"],
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )
    proto = onnx.load(scratch / "int8.onnx")
    # Rounded weights move every image's output alike, by as much as they scatter it.
    _shift_raw(proto.graph, exact - _observe(proto, batches, [])[0])
    return proto


def _observe(proto: onnx.ModelProto, batches: Sequence[Batch], names: list[str]) -> list[np.ndarray]:
    """Each channel's largest magnitude in the named tensors; and last, the mean of the output `raw`."""
    outputs, options = proto.graph.output, onnxruntime.SessionOptions()
    options.log_severity_level, own = 3, len(outputs)
    outputs.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    del outputs[own:]
    seen = []
    for inputs in _feeds(proto, batches):
        *tensors, raw = session.run([*names, "raw"], inputs)
        seen.append([*(np.abs(tensor).reshape(-1, tensor.shape[-1]).max(0) for tensor in tensors), raw])
    *peaks, raws = zip(*seen, strict=True)
    return [*(np.max(peak, 0) for peak in peaks), np.concatenate(raws).mean(0)]


def _smooth(graph: onnx.GraphProto, node: onnx.NodeProto, stored: onnx.TensorProto, peak: np.ndarray) -> None:
    """Moves half of each input channel's range into the weights, as SmoothQuant does (Xiao et al., 2023).

    A ViT has a few channels far larger than the rest, which would otherwise leave those a level or two.
    """
    weight = numpy_helper.to_array(stored)
    x, w = (np.maximum(size, 1e-3 * size.max() + 1e-12) for size in (peak, np.abs(weight).max(1)))
    scale, name = np.sqrt(x / w).astype(np.float32), f"{node.name}_smooth"
    stored.CopyFrom(numpy_helper.from_array(weight * scale[:, None], stored.name))
    graph.initializer.append(numpy_helper.from_array(1 / scale, f"{name}_factors"))
    at = next(i for i, other in enumerate(graph.node) if other.name == node.name)
    graph.node.insert(at, helper.make_node("Mul", [node.input[0], f"{name}_factors"], [name], name))
    node.input[0] = name


def _shift_raw(graph: onnx.GraphProto, shift: np.ndarray) -> None:
    at, node = next((i, node) for i, node in enumerate(graph.node) if "raw" in node.output)
    node.output[0] = "unshifted"
    graph.initializer.append(numpy_helper.from_array(shift.astype(np.float32), "raw_shift"))
    graph.node.insert(at + 1, helper.make_node("Add", ["unshifted", "raw_shift"], ["raw"], "shift_raw"))


def _feeds(proto: onnx.ModelProto, batches: Sequence[Batch]) -> Iterator[dict[str, np.ndarray]]:
    names = [given.name for given in proto.graph.input]
    return (feed(batch, names) for batch in batches)


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, proto: onnx.ModelProto, batches: Sequence[Batch]) -> None:
        self.left = _feeds(proto, batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.left, None)
