"""Seeded example calls of each op."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from fundusfast import ops
from fundusfast.ops.backend import Backend
from fundusfast.ops.block import Stream
from fundusfast.ops.dropout import seeded_lora
from fundusfast.ops.linear import linear as run_linear
from fundusfast.ops.mbconv import mbconv as run_mbconv
from fundusfast.ops.support import Family
from fundusfast.reference.conv_layers import BatchNorm, Conv, DropPath, Excite, MBConv, Window
from fundusfast.reference.layers import Adapter, Block, Linear, Norm


@dataclass(frozen=True)
class Sample:
    """`function(**inputs)`, differentiated by the inputs that require a gradient."""

    op: str
    family: Family
    function: Callable[..., Any]
    inputs: dict[str, Any]
    autocast: torch.dtype | None = None

    def map(self, change: Callable[[str, Tensor], Tensor]) -> "Sample":
        inputs = {
            name: change(name, t.detach()).requires_grad_(t.requires_grad) if isinstance(t, Tensor) else t
            for name, t in self.inputs.items()
        }
        return replace(self, inputs=inputs)

    def to(self, device: torch.device | str, dtype: torch.dtype, autocast: bool = False) -> "Sample":
        """Under autocast only the activations take `dtype`, as in a model. Labels, σ and Γ never do."""

        def cast(name: str, tensor: Tensor) -> Tensor:
            fixed = name in ("eye", "y_continuous", "y_binary", "sigma", "gamma")
            takes = name in ("x", "features", "keep") if autocast else not fixed
            return tensor.to(device, dtype if takes else tensor.dtype)

        return replace(self.map(cast), autocast=dtype if autocast and dtype != torch.float32 else None)

    @property
    def device(self) -> torch.device:
        return next(iter(self.inputs.values())).device

    @property
    def trained(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.inputs.items() if isinstance(t, Tensor) and t.requires_grad}

    def forward(self) -> tuple[Tensor, ...]:
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
            outputs = self.function(**self.inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def results(self, backend: Backend) -> dict[str, Tensor]:
        """Outputs and gradients by name. Dropout and the incoming gradients are the same on every call."""
        gpus = [self.device] if self.device.type == "cuda" else []
        with ops.use_backend(backend), torch.random.fork_rng(gpus):
            torch.manual_seed(0)
            outputs = self.forward()
            trained = list(self.trained.values())
            grads = torch.autograd.grad(outputs, trained, incoming_gradients(outputs)) if trained else ()
        results = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
        return results | {f"d {name}": grad for name, grad in zip(self.trained, grads, strict=True)}


def incoming_gradients(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Multiples of 1/64 below 2, which every dtype holds exactly."""
    draw = _Draw(1)
    return [(64 * draw(*t.shape).clamp(-1.9, 1.9)).round().div(64).to(t) for t in outputs]


class _Draw:
    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int, std: float = 1.0, trained: bool = False) -> Tensor:
        return (std * torch.randn(shape, generator=self.generator)).requires_grad_(trained)

    def linear(self, inputs: int, outputs: int, frozen: bool) -> dict[str, Tensor]:
        weight = self(outputs, inputs, std=inputs**-0.5, trained=not frozen)
        return {"weight": weight, "bias": self(outputs, std=0.3, trained=not frozen)}

    def lora(self, stack: tuple[int, ...], inputs: int, outputs: int, rank: int) -> dict[str, Tensor | None]:
        if rank == 0:
            return {"lora_a": None, "lora_b": None}
        lora_a = self(*stack, rank, inputs, std=inputs**-0.5, trained=True)
        return {"lora_a": lora_a, "lora_b": self(*stack, outputs, rank, std=rank**-0.5, trained=True)}


def lap(shape: Sequence[int] = (2, 37, 16, 21), ratio: float = 4, channels_last: bool = True) -> Sample:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    features = _Draw(0)(*shape).contiguous(memory_format=layout).requires_grad_()
    return Sample(
        "lap_flatten", "Triton", partial(ops.lap_flatten, ratio=ratio, return_mean=True), {"features": features}
    )


def linear(shape: Sequence[int] = (3, 19, 40), outputs: int = 72, rank: int = 8, dropout: float = 0.0) -> Sample:
    draw, dim = _Draw(0), shape[-1]
    inputs = {"x": draw(*shape, trained=True), **draw.linear(dim, outputs, False), **draw.lora((), dim, outputs, rank)}
    return Sample("lora_linear", "Triton", partial(ops.lora_linear, scale=0.7, dropout=dropout), inputs)


def head_linear(shape: Sequence[int] = (3, 19, 40), outputs: int = 72) -> Sample:
    draw = _Draw(0)
    return Sample(
        "head_linear", "Triton", run_linear, {"x": draw(*shape, trained=True), **draw.linear(shape[-1], outputs, False)}
    )


def qkv(
    shape: Sequence[int] = (3, 19, 40), rank: int = 8, targets: str = "qv", dropout: float = 0.0, frozen: bool = True
) -> Sample:
    draw, dim = _Draw(0), shape[-1]
    inputs = {"x": draw(*shape, trained=True), **draw.linear(dim, 3 * dim, frozen)}
    function = partial(ops.lora_qkv, targets=tuple(targets), scale=0.7, dropout=dropout)
    return Sample("lora_qkv", "Triton", function, inputs | draw.lora((len(targets),), dim, dim, rank))


def projection(
    shape: Sequence[int] = (5, 19, 40),
    rank: int = 8,
    width: int = 4,
    eyes: int = 2,
    dropout: float = 0.0,
    frozen: bool = True,
    channels: int | None = None,
) -> Sample:
    draw, (images, tokens, dim) = _Draw(0), shape
    channels = channels or dim
    # A unit that rounding tips across ReLU's corner would swamp every other error, in any implementation.
    # So channel 0 decides, by a wide margin, which units are open.
    residual, down_weight = (draw(images, tokens, channels), draw(eyes, width, channels, std=0.1 * channels**-0.5))
    residual[..., 0], down_weight[..., 0] = 10 * residual[..., 0].sign(), 0.2 * down_weight[..., 0].sign()
    inputs = {
        "x": draw(*shape, trained=True),
        "residual": residual.requires_grad_(),
        "eye": torch.randperm(images, generator=draw.generator) % eyes,
        **draw.linear(dim, channels, frozen),
        **draw.lora((), dim, channels, rank),
        "down_weight": down_weight.requires_grad_(),
        "down_bias": draw(eyes, width, std=0.1, trained=True),
        "up_weight": draw(eyes, channels, width, std=width**-0.5, trained=True),
        "up_bias": draw(eyes, channels, trained=True),
    }
    function = partial(ops.lora_proj_adapter, lora_scale=0.7, adapter_scale=0.6, dropout=dropout)
    return Sample("lora_proj_adapter", "Triton", function, inputs)


def block(
    shape: Sequence[int] = (3, 19, 32),
    rank: int = 8,
    width: int = 4,
    targets: Sequence[str] = ("q", "v", "proj"),
    dropout: float = 0.0,
    heads: int = 2,
    gains: bool = False,
    depth: int = 1,
    low_memory: bool = False,
    first_token: bool = False,
) -> Sample:
    """`depth` blocks that share their weights. Targets are q, k, v, or the layers qkv, proj, fc1 and fc2."""
    draw, dim = _Draw(0), shape[-1]
    adapter = projection(shape, 0, width or 1).inputs
    inputs = {"stream": adapter["residual"], "eye": adapter["eye"]}
    inputs |= {name: adapter[name] for name in Adapter._fields[:4] if width}
    parts = tuple(i for i, name in enumerate("qkv") if name in targets)
    for name, (k, n) in {"qkv": (1, 3), "proj": (1, 1), "fc1": (1, 4), "fc2": (4, 1)}.items():
        layer: dict[str, Any] = draw.linear(k * dim, n * dim, frozen=True)
        if name in targets:
            layer |= draw.lora((1,), k * dim, n * dim, rank)
        elif name == "qkv" and parts:
            layer |= draw.lora((len(parts),), dim, dim, rank)
        inputs |= {f"{name}_{key}": value for key, value in layer.items()}
    for i in "12":
        inputs |= {f"norm{i}_weight": 1 + draw(dim, std=0.2), f"norm{i}_bias": draw(dim, std=0.2)}
    if gains:
        inputs |= {"gain1": draw(shape[0], 1, dim, std=0.5), "gain2": draw(1, 1, dim, std=0.5)}

    def function(stream: Tensor, **t: Tensor) -> Tensor:
        def linear(name: str) -> Linear:
            lora, own = None, parts if name == "qkv" and parts else (0,)
            if (a := t.get(f"{name}_lora_a")) is not None:
                lora = seeded_lora(a, t[f"{name}_lora_b"], 0.3, dropout, own)
            return Linear(t[f"{name}_weight"], t[f"{name}_bias"], lora)

        norm1, norm2 = (Norm(t[f"norm{i}_weight"], t[f"norm{i}_bias"], 1e-6) for i in "12")
        eyes = Adapter(t["down_weight"], t["down_bias"], t["up_weight"], t["up_bias"], t["eye"], 0.1) if width else None
        tokens = Stream(stream)
        for done in range(1, depth + 1):
            attention = norm1, linear("qkv"), heads, linear("proj"), t.get("gain1"), eyes
            record = Block(*attention, norm2, linear("fc1"), linear("fc2"), t.get("gain2"))
            tokens = tokens.through(record, low_memory, first_token and done == depth)
        return tokens.tokens()

    return Sample("vit_block", "Triton", function, inputs)


def mbconv(
    shape: Sequence[int] = (3, 12, 9, 10),
    inner: int | None = 27,
    outputs: int | None = None,
    window: tuple[int, int, bool] = (3, 1, False),
    hidden: int = 24,
    mode: Literal["train", "frozen", "infer"] = "train",
    low_memory: bool = False,
) -> Sample:
    """With no `inner` width it has no expansion. With no `outputs` it has a skip, and drop-path unless it infers."""
    draw, channels = _Draw(0), shape[1]
    width, skip = inner or channels, outputs is None
    sizes = {"expand": (width, channels, 1, 1)} if inner else {}
    sizes |= {"depthwise": (width, 1, window[0], window[0]), "project": (outputs or channels, width, 1, 1)}
    # Each image has a level of its own, or every gate would be the same.
    inputs = {"features": (draw(*shape) + draw(*shape[:2], 1, 1)).contiguous(memory_format=torch.channels_last)}
    for name, size in (sizes | {"down": (hidden, width, 1, 1), "up": (width, hidden, 1, 1)}).items():
        inputs |= {
            f"{name}_weight": draw(*size, std=math.prod(size[1:]) ** -0.5),
            f"{name}_bias": draw(size[0], std=0.3),
        }
    inputs |= {f"{name}_gain": 1 + draw(size[0], std=0.2) for name, size in sizes.items()}
    inputs = {name: t.requires_grad_(mode != "infer") for name, t in inputs.items()}
    for name, size in sizes.items() if mode != "train" else ():
        inputs |= {f"{name}_mean": draw(size[0], std=0.3), f"{name}_var": draw(size[0], std=0.3).exp()}
    if skip and mode != "infer":
        inputs["keep"] = (torch.arange(shape[0]) % 3 != 1).float()

    def function(features: Tensor, **t: Tensor) -> Tensor:
        def conv(name: str) -> Conv:
            running = t.get(f"{name}_mean"), t.get(f"{name}_var"), None
            return Conv(
                t[f"{name}_weight"],
                BatchNorm(t[f"{name}_gain"], t[f"{name}_bias"], *running, 1e-3, 0.1, mode == "train"),
            )

        excite = Excite(t["down_weight"], t["down_bias"], t["up_weight"], t["up_bias"])
        drop = DropPath(t["keep"], 1.25) if "keep" in t else None
        record = MBConv(
            conv("expand") if inner else None, conv("depthwise"), Window(*window), excite, conv("project"), skip, drop
        )
        return run_mbconv(features, record, low_memory)

    return Sample("mbconv", "Triton", function, inputs)


def cnn_samples() -> list[Sample]:
    """Between them, they run each kernel of the inverted-residual block and of the head."""
    blocks = {
        "mbconv": mbconv((4, 12, 33, 41), 49),
        "mbconv_strided": mbconv((4, 40, 32, 41), 83, 93, (5, 2, True), 34),
        "mbconv_folded": mbconv((4, 12, 33, 41), 49, mode="infer"),
    }
    return [*(replace(sample, op=name) for name, sample in blocks.items()), head_linear((8, 49, 192))]


def ndtr(points: int = 301) -> Sample:
    draw = _Draw(0)
    inputs = {name: draw(points, std=1.5, trained=True) for name in ("h", "k")}
    return Sample("log_ndtr2", "C++", ops.log_ndtr2, inputs | {"rho": (0.95 * draw(points).tanh()).requires_grad_()})


def copula(patients: int = 67, continuous: int = 2, binary: int = 2, missing: bool = True) -> Sample:
    draw = _Draw(0)
    y_continuous, y_binary = draw(patients, continuous), (draw(patients, binary) > 0).float()
    for labels in (y_continuous, y_binary) if missing else ():
        labels[draw(*labels.shape) > 0.8] = torch.nan
    factor = torch.nn.functional.normalize(draw(continuous + binary, continuous + binary + 3).double() + 0.5)
    inputs = {
        "mean": draw(patients, continuous, trained=True),
        "logit": draw(patients, binary, std=3, trained=True),
        "y_continuous": y_continuous,
        "y_binary": y_binary,
        "sigma": draw(continuous, std=0.3).double().exp(),
        "gamma": factor @ factor.T,
    }
    return Sample("copula_nll", "C++", partial(ops.copula_nll, reduction="none"), inputs)
