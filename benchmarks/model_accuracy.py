"""Errors against float64 of a pretrained model's outputs and gradients on real images, in bfloat16.

python -m benchmarks.model_accuracy oucovit|cdcl FOLDER_OF_IMAGES
"""

import argparse
import copy
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

import fundusfast as ff
from fundusfast.data.images import read_image
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.diagnostics import machine
from fundusfast.diagnostics.accuracy import relative_error


def oucovit() -> torch.nn.Module:
    model = ff.OUCoViT("vit_base_patch16_224.augreg_in21k")
    for name, parameter in model.named_parameters():
        if name.endswith((".b", "up_weight")):  # they start at zero, which would hide the other gradients
            parameter.data.normal_(std=0.01)
    return model


def cdcl() -> torch.nn.Module:
    return ff.CdCL("efficientnet_b0.ra_in1k", drop_rate=0, drop_path_rate=0)


MODELS = {"oucovit": (oucovit, 2), "cdcl": (cdcl, 8)}  # with the images in a batch


def results(model: torch.nn.Module, images: torch.Tensor, backend: str) -> dict[str, torch.Tensor]:
    """By kind of parameter, over all blocks: the ratio of two errors in a bias of two numbers would be luck."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad and name != "head.bias"}
    with ff.use_backend(backend):
        with torch.autocast(images.device.type, torch.bfloat16, enabled=images.dtype != torch.float64):
            out = model(images) if isinstance(model, ff.CdCL) else torch.cat(model(*images.chunk(2)), 1)
        incoming = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
        grads = torch.autograd.grad(out, list(trained.values()), incoming)
    kinds = defaultdict(list, output=[out.detach().flatten()])
    for name, grad in zip(trained, grads, strict=True):
        kinds[".".join(name.split(".")[-2:])].append(grad.flatten())
    return {kind: torch.cat(tensors) for kind, tensors in kinds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batches", type=int, default=24)
    options, device = parser.parse_args(), machine.choose_device()
    torch.manual_seed(0)
    make, size = MODELS[options.model]
    model, canvas = make().to(device), Preprocessing(224, 224, (0.5,) * 3, (0.5,) * 3)
    exact_model, paths = copy.deepcopy(model).double(), sorted(options.folder.iterdir())
    errors = defaultdict(list)
    for start in range(0, size * options.batches, size):
        pixels = np.stack([read_image(str(path), canvas) for path in paths[start : start + size]])
        images = torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2) / 127.5 - 1
        exact = results(exact_model, images.double(), "reference")
        # "Stock again" sees images that differ by a thousandth of a grey level: it shows how much of a ratio is luck.
        runs = {"stock": ("reference", "normal", 0), "stock again": ("reference", "normal", 1e-5)}
        for name, (backend, memory, noise) in (
            runs | {"ours": ("auto", "normal", 0), "low": ("auto", "low", 0)}
        ).items():
            found = results(ff.fuse(model, memory), images + noise * torch.randn_like(images), backend)
            errors[name].append([relative_error(found[kind], exact[kind]) for kind in exact])

    print(f"{'median error':24}", *(f"{name:>12}" for name in errors))
    for i, kind in enumerate(exact):
        print(f"{kind:24}", *(f"{np.median(table, axis=0)[i]:12.3g}" for table in errors.values()))
    worst = [np.divide(table, errors["stock"]).max() for table in errors.values()]
    print(f"{'largest ratio in a batch':24}", *(f"{ratio:12.3g}" for ratio in worst))


if __name__ == "__main__":
    main()
