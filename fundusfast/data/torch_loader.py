"""The loader for machines without DALI: Pillow decodes, and the rest runs on the batch, on its device."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fundusfast.data.augmentation import Views
from fundusfast.data.images import read_image
from fundusfast.data.preprocessing import Preprocessing


class _Canvases(Dataset):
    """Item i is the images of batch i, as bytes (n, H, W, 3) for each stream."""

    def __init__(self, batches: Sequence[Sequence[Views]], preprocessing: Preprocessing) -> None:
        self.batches, self.preprocessing = batches, preprocessing

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> list[np.ndarray]:
        return [np.stack([read_image(p, self.preprocessing) for p in views.paths]) for views in self.batches[index]]


def load(
    batches: Sequence[Sequence[Views]], preprocessing: Preprocessing, device: torch.device, mixup: float | None
) -> Iterator[list[Tensor]]:
    on_gpu = device.type == "cuda"
    workers = min(8, torch.get_num_threads(), len(batches)) if on_gpu else 0  # a CPU run needs its cores
    # With a generator of its own, starting a pass leaves the dropout's random numbers alone.
    decoded = DataLoader(
        _Canvases(batches, preprocessing), None, num_workers=workers, pin_memory=on_gpu, generator=torch.Generator()
    )
    mean, std = (255 * torch.tensor(v, device=device)[:, None, None] for v in (preprocessing.mean, preprocessing.std))
    for batch, canvases in zip(batches, decoded, strict=True):
        streams = [_augment(c.to(device, non_blocking=True), v) for c, v in zip(canvases, batch, strict=True)]
        if mixup is not None:
            streams[1] = torch.lerp(streams[1], streams[0], mixup)
        yield [images.sub_(mean).div_(std) for images in streams]


def _augment(canvases: Tensor, views: Views) -> Tensor:
    """Bytes (n, H, W, 3) -> levels from 0 to 255 (n, 3, H, W), channels-last."""
    images = canvases.float().permute(0, 3, 1, 2)
    if views.warp is None or views.colour is None:
        return images
    height, width = images.shape[2:]
    to_pixels = np.array([[width / 2, 0, width / 2], [0, height / 2, height / 2], [0, 0, 1]])
    theta = (views.warp @ to_pixels / to_pixels[:2, 2:] - [0, 0, 1]).astype(np.float32)
    warp, colour = (torch.from_numpy(m).to(images.device, non_blocking=True) for m in (theta, views.colour))
    images = F.grid_sample(images, F.affine_grid(warp, list(images.shape), align_corners=False), align_corners=False)
    pixels = images.flatten(2).mT
    pixels = torch.baddbmm(colour[:, None, :, 3] * images.mean((1, 2, 3))[:, None, None], pixels, colour[:, :, :3].mT)
    return pixels.clamp_(0, 255).unflatten(1, (height, width)).permute(0, 3, 1, 2)
