"""DALI pipelines: decode, resize, augment, mix and normalise. One graph serves the GPU and the CPU."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, math, types
from nvidia.dali.plugin.pytorch import feed_ndarray
from torch import Tensor

from fundusfast.data.augmentation import Views
from fundusfast.data.images import upright_size
from fundusfast.data.preprocessing import Preprocessing

_INPUTS_PER_STREAM = 5


def load(
    batches: Sequence[Sequence[Views]], preprocessing: Preprocessing, device: torch.device, mixup: float | None
) -> Iterator[list[Tensor]]:
    on_gpu = device.type == "cuda"
    gpu = (torch.cuda.current_device() if device.index is None else device.index) if on_gpu else None
    pipeline = build_pipeline(batches, preprocessing, mixup, on_gpu, gpu)
    for _ in batches:
        outputs = [output.as_tensor() for output in pipeline.run()]
        tensors = [torch.empty(output.shape(), dtype=torch.float32, device=device) for output in outputs]
        for output, tensor in zip(outputs, tensors, strict=True):
            feed_ndarray(output, tensor, torch.cuda.current_stream(device) if on_gpu else None)
        yield [tensor.permute(0, 3, 1, 2) for tensor in tensors]


def build_pipeline(
    batches: Sequence[Sequence[Views]], preprocessing: Preprocessing, mixup: float | None, on_gpu: bool, gpu: int | None
) -> Pipeline:
    """The graph has a branch for each stream of a batch, and an (n, H, W, 3) output for each."""
    streams = len(batches[0])
    feeds = ([part for views in batch for part in _inputs(views, preprocessing)] for batch in batches)
    largest = max(len(batch[0].paths) for batch in batches)
    pipeline = Pipeline(batch_size=largest, num_threads=min(8, torch.get_num_threads()), device_id=gpu)
    with pipeline:
        inputs = fn.external_source(feeds, num_outputs=streams * _INPUTS_PER_STREAM)
        images = [
            _branch(inputs[start : start + _INPUTS_PER_STREAM], preprocessing, on_gpu)
            for start in range(0, len(inputs), _INPUTS_PER_STREAM)
        ]
        if mixup is not None:
            images[1] = mixup * images[0] + (1 - mixup) * images[1]
        mean, std = ([255 * v for v in values] for values in (preprocessing.mean, preprocessing.std))
        pipeline.set_outputs(*(fn.crop_mirror_normalize(x, mean=mean, std=std, output_layout="HWC") for x in images))
    return pipeline


def _inputs(views: Views, preprocessing: Preprocessing) -> list[Any]:
    """A stream's inputs to `_branch`. The canvas is never made: its offset goes into the warp."""
    files = [Path(path).read_bytes() for path in views.paths]
    places = np.array([preprocessing.placement(*upright_size(file)) for file in files], np.float32)
    warp = np.tile(np.eye(2, 3, dtype=np.float32), (len(files), 1, 1)) if views.warp is None else views.warp.copy()
    colour = np.tile(np.eye(3, 4, dtype=np.float32), (len(files), 1, 1)) if views.colour is None else views.colour
    warp[:, :, 2] -= places[:, [1, 0]]
    arrays = places[:, 2:], warp, colour[:, :, :3], colour[:, None, None, :, 3]
    return [[np.frombuffer(file, np.uint8) for file in files], *(np.ascontiguousarray(a) for a in arrays)]


def _branch(inputs: Sequence[Any], preprocessing: Preprocessing, on_gpu: bool) -> Any:
    encoded, size, warp, colour, lift = inputs
    images = fn.decoders.image(encoded, device="mixed" if on_gpu else "cpu", output_type=types.RGB)
    images = fn.resize(images, size=size, interp_type=types.INTERP_LINEAR, antialias=True)
    canvas = [preprocessing.height, preprocessing.width]
    images = fn.warp_affine(images, matrix=warp, size=canvas, fill_value=0, dtype=types.FLOAT)
    images = fn.coord_transform(images, M=colour) + (lift.gpu() if on_gpu else lift) * fn.reductions.mean(images)
    return math.clamp(images, 0, 255)
