"""What prediction asks of a saved model, whether it is a run folder or an export."""

import importlib.util
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fundusfast.data.manifest import ImageFile
from fundusfast.diagnostics.memory import in_words
from fundusfast.errors import require
from fundusfast.training.config import RunConfig, read_config

logger = logging.getLogger("fundusfast")


class Batch(NamedTuple):
    canvases: np.ndarray  # bytes (n, H, W, 3)
    eyes: np.ndarray  # int64 (n,): 0 for left, 1 for right
    files: Sequence[ImageFile] = ()  # for a loader with a decoder of its own


class Engine(ABC):
    config: RunConfig
    on_gpu: bool
    batch_size = 16  # the fastest, as a rule

    @abstractmethod
    def __call__(self, batch: Batch) -> np.ndarray:
        """(n, labels): the continuous labels' predictions, then the binary labels' logits."""

    @abstractmethod
    def memory(self, one_image: Batch) -> tuple[float, float]:
        """Bytes in use, and the bytes that each image of a batch adds."""

    def batch_within(self, limit: int, wanted: int) -> int:
        """No prediction depends on its batch, so that is free to choose."""
        blank = Batch(np.zeros((1, *self.config.preprocessing.shape), np.uint8), np.zeros(1, np.int64))
        held, each = self.memory(blank)
        each += 4 * blank.canvases.nbytes  # this batch and the next, as images and stacked
        least = in_words(held + each)
        require(held + each <= limit, f"`--max-memory` is {in_words(limit)}, and one image at a time needs {least}")
        size = min(wanted, int((limit - held) // each))
        logger.info("To stay under %s: batches of %d, in about %s", in_words(limit), size, in_words(held + size * each))
        return size


def open_engine(
    model: Path, device: str = "auto", loader: str = "auto", base: str | Path | None = None, limit: int | None = None
) -> Engine:
    """An export never imports PyTorch. `limit` caps a GPU's allocator, in bytes."""
    require(model.exists(), f"{model} does not exist")
    if model.is_dir():
        read_config(model)  # refuses any other folder before the wait for torch
        require(_has("torch"), f"{model} is a run folder, which needs PyTorch; an ONNX export of it does not")
        from fundusfast.deploy.torch_engine import TorchEngine

        return TorchEngine.open(model, device, loader, base, limit)
    require(base is None and loader == "auto", "`--base` and `--loader` are for a run folder")
    require_onnx("onnxruntime")
    from fundusfast.deploy.onnx_engine import OnnxEngine

    return OnnxEngine(model, device, limit)


def require_onnx(*modules: str) -> None:
    missing = [name for name in modules if not _has(name)]
    require(not missing, f'this needs {" and ".join(missing)}, from the extra "onnx": pip install ".[onnx]"')


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
