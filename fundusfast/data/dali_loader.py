"""DALI pipelines: decode, resize, augment, mix and normalise. One graph serves the GPU and the CPU."""

import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, math, types
from nvidia.dali.plugin.pytorch import feed_ndarray
from PIL import Image
from torch import Tensor

from fundusfast.data.augmentation import Views
from fundusfast.data.formats import read_file
from fundusfast.data.images import read_image
from fundusfast.data.manifest import ImageFile
from fundusfast.data.preprocessing import Box, Preprocessing
from fundusfast.data.threads import run_groups, thread_count

_INPUTS_PER_STREAM = 7


def load(
    batches: Iterable[Sequence[Views]], preprocessing: Preprocessing, device: torch.device, mixup: float | None
) -> Iterator[list[Tensor]]:
    on_gpu = device.type == "cuda"
    gpu = (torch.cuda.current_device() if device.index is None else device.index) if on_gpu else None
    fed, awaited = itertools.tee(batches)
    pipeline = None
    for _ in awaited:
        pipeline = pipeline or build_pipeline(fed, preprocessing, mixup, on_gpu, gpu)
        outputs = [output.as_tensor() for output in pipeline.run()]
        tensors = [torch.empty(output.shape(), dtype=torch.float32, device=device) for output in outputs]
        for output, tensor in zip(outputs, tensors, strict=True):
            feed_ndarray(output, tensor, torch.cuda.current_stream(device) if on_gpu else None)
        yield [tensor.permute(0, 3, 1, 2) for tensor in tensors]


def build_pipeline(
    batches: Iterator[Sequence[Views]], preprocessing: Preprocessing, mixup: float | None, on_gpu: bool, gpu: int | None
) -> Pipeline:
    """The graph has a branch for each stream of a batch, and an (n, H, W, 3) output for each."""
    first = next(batches)
    streams, feeds = len(first), _feeds(itertools.chain([first], batches), preprocessing)
    pipeline = Pipeline(batch_size=len(first[0].files), num_threads=thread_count(), device_id=gpu)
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


def _feeds(batches: Iterable[Sequence[Views]], preprocessing: Preprocessing) -> Iterator[list[Any]]:
    """Each batch's inputs to `_branch`, by stream. The canvas is never made: its offset goes into the warp."""
    groups = ((b, [partial(_encoded, file, preprocessing) for views in b for file in views.files]) for b in batches)
    for batch, results in run_groups(groups, ahead=1):
        inputs, remaining = [], iter(results)
        for views in batch:
            files, boxes = zip(*itertools.islice(remaining, len(views.files)), strict=True)
            places = np.array([preprocessing.placement(box[3] - box[1], box[2] - box[0]) for box in boxes])
            corners, warp = np.array(boxes), views.warp.copy()
            warp[:, :, 2] -= places[:, [1, 0]]
            geometry = corners[:, [1, 0]], corners[:, [3, 2]], places[:, 2:], warp
            arrays = *geometry, views.colour[:, :, :3], views.colour[:, None, None, :, 3]
            inputs += [list(files), *(np.ascontiguousarray(array, np.float32) for array in arrays)]
        yield inputs


def _encoded(file: ImageFile, preprocessing: Preprocessing) -> tuple[np.ndarray, Box]:
    """An ordinary JPEG goes to DALI as it is. Any other goes as our own canvas, so no second decoder must agree."""
    if file.box:
        return np.frombuffer(read_file(file.path), np.uint8), file.box
    Image.fromarray(read_image(file.path, preprocessing)).save(bitmap := io.BytesIO(), "BMP")
    return np.frombuffer(bitmap.getvalue(), np.uint8), (0, 0, preprocessing.width, preprocessing.height)


def _branch(inputs: Sequence[Any], preprocessing: Preprocessing, on_gpu: bool) -> Any:
    encoded, start, end, size, warp, colour, lift = inputs
    where = "mixed" if on_gpu else "cpu"  # the first takes the option to upsample chroma as Pillow does
    images = fn.decoders.image(encoded, device=where, adjust_orientation=False, jpeg_fancy_upsampling=True)
    images = fn.resize(images, roi_start=start, roi_end=end, size=size, interp_type=types.INTERP_LINEAR, antialias=True)
    canvas = [preprocessing.height, preprocessing.width]
    images = fn.warp_affine(images, matrix=warp, size=canvas, fill_value=0, dtype=types.FLOAT)
    images = fn.coord_transform(images, M=colour) + (lift.gpu() if on_gpu else lift) * fn.reductions.mean(images)
    return math.clamp(images, 0, 255)
