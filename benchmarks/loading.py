"""Images a second on one core, from full-size files to augmented, normalised batches.

    python -m benchmarks.loading FILE... [--size 512 650]

Each file is copied many times, with bytes added so that no copy finds another's cache entry. With no file, an
ultra-wide-field JPEG is drawn. `--wait` instead times CdCL's training step with and without the loader.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from torchvision import transforms

from fundusfast.data.augmentation import Augmentation
from fundusfast.data.batches import Sampler
from fundusfast.data.cache import open_cache
from fundusfast.data.inspection import inspect_images
from fundusfast.data.loader import Loader, has_dali
from fundusfast.data.manifest import manifest_of_images
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.data.problems import Problems
from fundusfast.data.synthetic import draw_diseases
from fundusfast.diagnostics.machine import choose_device, choose_dtype
from fundusfast.models import CdCL
from fundusfast.training.method import Stage, bce
from fundusfast.training.step import Step, Through
from fundusfast.training.team import Team

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
AUGMENTATION = Augmentation(rotation=180, flip=True, crop=0.05, jitter=0.3)
CPU = torch.device("cpu")


def stock_dataloader(paths, size, batch_size, draft=False):
    """The same augmentation, but no search for margins."""
    transform = transforms.Compose(
        [
            transforms.RandomAffine(
                180, (0.025, 0.025), (1, 1.05), interpolation=transforms.InterpolationMode.BILINEAR
            ),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(0.3, 0.3, 0.3),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
    )

    def load(path):
        image = Image.open(path)
        if draft:
            scale = min(size[0] / image.height, size[1] / image.width)
            image.draft(None, (round(scale * image.width), round(scale * image.height)))
        image = image if image.mode == "RGB" else image.convert("RGB")
        return transform(ImageOps.pad(image, size[::-1], Image.Resampling.BILINEAR))

    return DataLoader(paths, batch_size, collate_fn=lambda names: torch.stack([load(name) for name in names]))


def stock_dali(paths, size, batch_size):
    """Built once, and with no batch made ahead of the clock."""
    from nvidia.dali import Pipeline, fn

    pipeline = Pipeline(batch_size, 1, None, exec_async=False, exec_pipelined=False, prefetch_queue_depth=1)
    with pipeline:
        images = fn.decoders.image(fn.readers.file(files=list(map(str, paths)))[0])
        images = fn.resize(images, size=size, mode="not_larger")
        images = fn.rotate(images, angle=fn.random.uniform(range=(-180, 180)), size=size, fill_value=0)
        changes = {name: fn.random.uniform(range=(0.7, 1.3)) for name in ("brightness", "contrast", "saturation")}
        images = fn.color_twist(images, **changes)
        scale = {"mean": [255 * v for v in MEAN], "std": [255 * v for v in STD]}
        pipeline.set_outputs(fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **scale))
    pipeline.build()
    return lambda: (pipeline.run() for _ in range(len(paths) // batch_size))


def copies_of(file, folder, count):
    paths = [folder / f"{n}{file.suffix}" for n in range(count)]
    for n, path in enumerate(paths):
        path.write_bytes(file.read_bytes() + bytes(n))
    return paths


def drawn_file(folder):
    """2830 x 2629, with enough grain to weigh about 1 MB, as a real one does."""
    small = Image.open(draw_diseases(folder / "drawn", 1, wide=True).parent / "images/0000_left.jpg")
    pixels = np.asarray(small.resize((2830, 2629))) * np.random.default_rng(0).normal(1, 0.03, (2629, 2830, 1))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / "drawn.jpg", quality=85)
    return folder / "drawn.jpg"


def throughput(paths, canvas, batch_size, folder, rounds):
    size, sampler, listed = (
        canvas.shape[:2],
        Sampler(batch_size, 0, AUGMENTATION, canvas),
        manifest_of_images(paths, None),
    )
    checked = inspect_images(listed, canvas, Problems())

    def epoch(name="torch", cache=None, manifest=checked):
        return Loader(canvas, CPU, name, cache)(batch.streams for batch in sampler.images(manifest, None, 0))

    def first_pass():
        cache = open_cache(folder / "cache", canvas)
        return epoch(cache=cache, manifest=inspect_images(listed, canvas, Problems(), cache))

    variants = {
        "DataLoader": lambda: stock_dataloader(paths, size, batch_size),
        "DataLoader with draft()": lambda: stock_dataloader(paths, size, batch_size, draft=True),
        "first pass": first_pass,
        "later epochs": lambda: epoch(cache=open_cache(folder / "cache", canvas)),
        "no cache": epoch,
    }
    if has_dali():
        variants |= {"stock DALI": stock_dali(paths, size, batch_size), "our DALI": lambda: epoch("dali")}
    seconds = {name: [] for name in variants}
    for _ in range(1 + rounds):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        for name, batches in variants.items():
            start = time.perf_counter()
            deque(batches(), 0)
            seconds[name].append(time.perf_counter() - start)
    row = {name: round(len(paths) / statistics.median(times[1:]), 1) for name, times in seconds.items()}
    if has_dali():
        batch = next(iter(sampler.images(checked, None, 0))).streams
        row["grey levels apart"] = round(Loader(canvas, CPU, "dali").require_agreement(batch, None), 2)
    return row


def wait(paths, canvas, batch_size, folder, rounds, backbone):
    """The share of a step that the loader adds, fetching from the cache; and without it."""
    device, cache = choose_device(), open_cache(folder / "cache", canvas)
    manifest = inspect_images(manifest_of_images(paths, None), canvas, Problems(), cache)
    model = CdCL(backbone, 3, pretrained=False).to(device)
    labels = [torch.zeros(2 * batch_size, 3, device=device)]
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.95, fused=True)
    stage = Stage("", 1, optimizer, float, len, lambda images, labels, n: bce(model(torch.cat(images)), labels[0]) / n)
    count = torch.tensor(labels[0].numel(), device=device)
    step = Step(stage, Through(model), Team(device), choose_dtype("auto", device), False)
    epoch = Sampler(batch_size, 0, AUGMENTATION, canvas).images(manifest, manifest, 0)

    def loaded(name, cache=None):
        return lambda: Loader(canvas, device, name, cache)((batch.streams for batch in epoch), 0.7)

    ready = next(loaded("torch", cache)())
    variants = {"ready": lambda: [ready] * len(epoch), "cache": loaded("torch", cache), "no cache": loaded("torch")}
    variants |= {"DALI": loaded("dali")} if has_dali() else {}
    seconds = {name: [] for name in variants}
    for _ in range(1 + rounds):
        for name, batches in variants.items():
            start = time.perf_counter()
            sum(step(images, labels, count, 1e-4) for images in batches()).item()
            seconds[name].append(time.perf_counter() - start)
    ms = {name: 1e3 * statistics.median(times[1:]) / len(epoch) for name, times in seconds.items()}
    return {"ms a step": ms, "share waiting": {name: 1 - ms["ready"] / ms[name] for name in list(ms)[1:]}}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--size", type=int, nargs=2, default=(512, 650), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--copies", type=int, default=48, help="a multiple of the batch size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--wait", action="store_true")
    parser.add_argument("--backbone", default="efficientnet_b3_pruned", help="for --wait")
    options = parser.parse_args()
    if not options.wait:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
    canvas = Preprocessing(*options.size, MEAN, STD)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file in options.files or [drawn_file(folder)]:
            job = copies_of(file, folder, options.copies), canvas, options.batch_size, folder, options.rounds
            row = wait(*job, options.backbone) if options.wait else throughput(*job)
            print(json.dumps({"file": file.name, "size": options.size, **row}), flush=True)


if __name__ == "__main__":
    main()
