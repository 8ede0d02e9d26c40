"""An export, in ONNX Runtime."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from fundusfast.data.threads import cores
from fundusfast.deploy.engine import Batch, Engine
from fundusfast.diagnostics import memory
from fundusfast.errors import InputError, require
from fundusfast.training.config import parse_config

EXPORT_VERSION = 1
VERSION_KEY, CONFIG_KEY, CHECK_KEY = "fundusfast.export_version", "fundusfast.config", "fundusfast.check"
_CUDA = "CUDAExecutionProvider"


class OnnxEngine(Engine):
    def __init__(self, path: Path, device: str = "auto", limit: int | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = min(cores(), _physical_cores())
        providers = _providers(device, limit)
        try:
            self.session = onnxruntime.InferenceSession(path, options, providers)
        except Exception as error:  # its errors share no narrower type
            raise InputError(f"{path} is not a run folder, and cannot be opened as an export: {error}") from None
        self.session.disable_fallback()  # or a failure on the GPU would quietly move it to the CPU
        self.on_gpu, self.limit = _CUDA in self.session.get_providers(), limit
        require(self.on_gpu or device in ("auto", "cpu"), f"ONNX Runtime could not start on {device}")
        if not self.on_gpu:
            self.batch_size = 1  # one image's tensors stay in the cache
        metadata = self.session.get_modelmeta().custom_metadata_map
        require({VERSION_KEY, CONFIG_KEY} <= metadata.keys(), f"{path} was not written by `fundusfast export`")
        require(
            metadata[VERSION_KEY] == str(EXPORT_VERSION),
            f"{path} has export version {metadata[VERSION_KEY]}, and this release reads up to {EXPORT_VERSION}; "
            "upgrade fundusfast",
        )
        self.config = parse_config(metadata[CONFIG_KEY], path)
        self.inputs = [given.name for given in self.session.get_inputs()]

    def __call__(self, batch: Batch) -> np.ndarray:
        return self.session.run(["raw"], feed(batch, self.inputs))[0]

    def memory(self, one_image: Batch) -> tuple[float, float]:
        before = memory.resident()
        for _ in range(2):  # the second run lays its tensors out afresh, in one block
            self(one_image)
        if self.on_gpu and self.limit:  # its allocator is capped, but does not say what it holds
            return 0, self.limit / 2
        return (after := memory.resident()), max(after - before, 0)


def feed(batch: Batch, inputs: list[str]) -> dict[str, np.ndarray]:
    return dict(zip(inputs, batch[:2], strict=False))


def _physical_cores() -> int:
    import psutil

    return psutil.cpu_count(logical=False) or cores()


def _providers(device: str, limit: int | None) -> list[Any]:
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,3}))?", device)
    if match is None:
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}")
    has_cuda = _CUDA in onnxruntime.get_available_providers()
    require(has_cuda or device in ("auto", "cpu"), f"an export on {device} needs the package onnxruntime-gpu")
    if not has_cuda or device == "cpu":
        return ["CPUExecutionProvider"]
    onnxruntime.preload_dlls()  # without torch, nothing else finds the CUDA libraries that pip installed
    # TF32 would put a float32 export 1e-3 from its model.
    options = {"device_id": int(match[1] or 0), "use_tf32": 0}
    options |= {"gpu_mem_limit": max(limit - memory.CUDA_CONTEXT, 1)} if limit else {}
    return [(_CUDA, options), "CPUExecutionProvider"]
