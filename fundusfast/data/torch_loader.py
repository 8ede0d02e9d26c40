"""The PyTorch loader: threads fetch canvases from the cache or decode them, and the rest runs on the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fundusfast.data.augmentation import Views
from fundusfast.data.cache import ImageCache
from fundusfast.data.images import read_image
from fundusfast.data.manifest import ImageFile
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.data.threads import run_groups, thread_count
from fundusfast.ops.augment import augment


def load(
    batches: Iterable[Sequence[Views]],
    preprocessing: Preprocessing,
    device: torch.device,
    mixup: float | None,
    cache: ImageCache | None,
) -> Iterator[list[Tensor]]:
    on_gpu = device.type == "cuda"

    def fetch(files: Sequence[ImageFile], into: np.ndarray) -> None:
        for file, place in zip(files, into, strict=True):
            if cache is None or not cache.read_into(file.digest, place):
                place[...] = read_image(file.path, preprocessing)

    def start(batch: Sequence[Views]) -> tuple[tuple[Sequence[Views], Tensor], list[Callable[[], None]]]:
        files = [file for views in batch for file in views.files]
        canvases = torch.empty(len(files), *preprocessing.shape, dtype=torch.uint8, pin_memory=on_gpu)
        into, threads = canvases.numpy(), min(thread_count(), len(files))
        return (batch, canvases), [partial(fetch, files[i::threads], into[i::threads]) for i in range(threads)]

    copies = torch.cuda.Stream(device) if on_gpu else None
    # Training on a CPU needs every core, so nothing is fetched during its step.
    for (batch, canvases), _ in run_groups(map(start, batches), ahead=0 if device.type == "cpu" else 3):
        canvases = canvases.to(device) if copies is None else _send(canvases, copies)
        streams: list[Tensor] = []
        for views, part in zip(batch, canvases.split([len(views.files) for views in batch]), strict=True):
            mix = (streams[0], mixup) if streams and mixup is not None else ()
            streams.append(augment(part, views.warp, views.colour, preprocessing.mean, preprocessing.std, *mix))
        yield [images.permute(0, 3, 1, 2) for images in streams]


def _send(canvases: Tensor, copies: torch.cuda.Stream) -> Tensor:
    """On a stream of its own, the copy runs beside the step before."""
    compute = torch.cuda.current_stream(copies.device)
    with torch.cuda.stream(copies):
        sent = canvases.to(copies.device, non_blocking=True)
    compute.wait_stream(copies)
    sent.record_stream(compute)
    return sent
