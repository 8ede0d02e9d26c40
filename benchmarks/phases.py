"""The parts of a run that `benchmarks.commands` times, each beside stock code or its floor.

Imports are inside the functions, so that a process that is timed from its start waits only for its own.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

VIT, PATIENTS = "vit_base_patch16_224", 2  # a small batch, so that the step hides nothing
VALIDATED, PEER_RESAMPLES = 32, 50


def describe(folder):
    import fundusfast.cli.main  # these write the bytecode that a user's install has
    import fundusfast.training.reports  # noqa: F401
    from fundusfast.diagnostics import machine

    device = machine.choose_device()
    facts = machine.describe(device) | {"precision": machine.name_of(machine.choose_dtype("auto", device))}
    (folder / "machine.json").write_text(json.dumps(facts))


def draw(folder, patients):
    from fundusfast.data.synthetic import draw_both_eyes

    draw_both_eyes(folder, patients)


def first_step(folder):
    """`fundusfast train`, with its images in the cache, until its first step has ended."""
    from fundusfast.cli.main import main
    from fundusfast.training.step import Step

    step = Step.__call__

    def only_one(*arguments):
        step(*arguments).item()
        os._exit(0)

    Step.__call__ = only_one
    options = f"--continuous AL --binary HM --backbone {VIT} --no-pretrained --batch-size {PATIENTS}".split()
    sys.argv[1:] = ["train", "oucovit", str(folder / "manifest.csv"), *options, "--out", tempfile.mkdtemp(dir=folder)]
    main()


def _stock(folder, rows):
    """timm + PEFT, and its batches from a `DataLoader` over a table that nothing checks."""
    import pandas as pd
    import peft
    import timm
    import torch
    from PIL import Image
    from torchvision import transforms

    from fundusfast.diagnostics import machine

    device = machine.choose_device()
    dtype = machine.choose_dtype("auto", device)
    lora = peft.LoraConfig(r=8, target_modules=r".*attn\.(qkv|proj)", modules_to_save=["head"])
    model = peft.get_peft_model(timm.create_model(VIT, num_classes=2), lora).to(device)
    prepare = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])

    def collate(names):
        return torch.stack([prepare(Image.open(folder / name).convert("RGB")) for name in names])

    names = pd.read_csv(folder / "manifest.csv")["image"][:rows].tolist()
    batches = torch.utils.data.DataLoader(names, 2 * PATIENTS, collate_fn=collate)
    cast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
    return model, batches, cast(lambda images: model(images.to(device)))


def stock_first_step(folder):
    import torch

    model, batches, forward = _stock(folder, None)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], fused=True)
    (loss := forward(next(iter(batches))).float().square().mean()).backward()
    optimizer.step()
    loss.item()
    os._exit(0)


def _validation(folder):
    import torch

    import fundusfast as ff
    from fundusfast.data.cache import open_cache
    from fundusfast.data.inspection import inspect_images
    from fundusfast.data.loader import Loader
    from fundusfast.data.preprocessing import Preprocessing
    from fundusfast.data.problems import Problems
    from fundusfast.data.reader import read_manifest
    from fundusfast.diagnostics import machine
    from fundusfast.evaluation.predictions import predict

    device, canvas = machine.choose_device(), Preprocessing(224, 224, (0.5,) * 3, (0.5,) * 3)
    loader, dtype = Loader(canvas, device, cache=open_cache(None, canvas)), machine.choose_dtype("auto", device)
    images = inspect_images(
        read_manifest(folder / "manifest.csv").where(slice(VALIDATED)), canvas, Problems(), loader.cache
    )
    ours, (model, batches, forward) = ff.OUCoViT(VIT, pretrained=False).to(device), _stock(folder, VALIDATED)
    model.eval()
    stock = torch.no_grad()(lambda: torch.cat([forward(images) for images in batches]).cpu())
    return lambda: predict(ours, images, loader, 2 * PATIENTS, dtype), stock


def _checkpoint(folder):
    """CdCL's, which has its weights, their momentum and the best weights. The floor writes the same bytes plainly."""
    import fundusfast as ff
    from fundusfast.training.checkpoint import Checkpoints

    weights = ff.CdCL(pretrained=False).state_dict()
    copies = [{name: tensor.clone() for name, tensor in weights.items()} for _ in range(3)]
    state = {"copies": copies, "progress": {"history": [{"stage": "train", "epoch": 1}]}}

    def plainly():
        with (folder / "plain").open("wb") as file:
            file.writelines(tensor.numpy().tobytes() for copy in copies for tensor in copy.values())
            file.flush()
            os.fsync(file.fileno())

    return lambda: Checkpoints(folder, {}).save(state), plainly


def _of_the_run(folder):
    """On all of its patients, as if they were all held out."""
    import numpy as np
    from sklearn import metrics

    import fundusfast as ff
    from fundusfast.data.reader import read_manifest
    from fundusfast.evaluation.bootstrap import RESAMPLES, full_metrics
    from fundusfast.evaluation.metrics import Scored
    from fundusfast.training.reports import run_report
    from fundusfast.training.run_folder import Finished, read_results

    manifest, rng = read_manifest(folder / "manifest.csv", ["AL"], ["HM"]), np.random.default_rng(0)
    labels = manifest.labels.to_numpy()
    scored = Scored(manifest, outputs := labels + rng.normal(0, 0.5, labels.shape))
    run = Finished(*read_results(folder / "run")[:2], {"test": scored}, None)
    pairs = [table[:, i].reshape(-1, 2) for table in (outputs, labels) for i in (0, 1)]
    fit = ff.fit_copula(*pairs)

    def with_scikit_learn():
        mean, logit, length, myopic = pairs
        for drawn in rng.integers(len(mean), size=(PEER_RESAMPLES, len(mean))):
            for eyes in ([0, 1], [0], [1]):
                y, z, error = (part[drawn][:, eyes].ravel() for part in (myopic, logit, mean - length))
                metrics.roc_auc_score(y, z), metrics.average_precision_score(y, z), np.abs(error).mean()

    yield "bootstrap", lambda: full_metrics(scored), with_scikit_learn, RESAMPLES / PEER_RESAMPLES
    yield "report", lambda: run_report(run, 0), None, 1
    yield "fit_copula", lambda: ff.fit_copula(*pairs), None, 1
    yield "predict_joint", lambda: ff.predict_joint(*pairs[:2], fit.sigma, fit.gamma), None, 1


def between_steps(folder, patients, rounds):
    def seconds(work):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    parts, found = list(_of_the_run(folder)), {}
    if patients <= 100:  # neither depends on their number
        parts += [("validation", *_validation(folder), 1), ("checkpoint", *_checkpoint(folder), 1)]
    for name, ours, peer, scale in parts:
        times = [[seconds(side) for side in (ours, peer) if side] for _ in range(rounds)]
        own, *others = map(statistics.median, zip(*times, strict=True))
        found[name] = {"seconds": own} | ({"peer_seconds": scale * others[0]} if peer else {})
    (folder / "phases.json").write_text(json.dumps(found))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *map(int, sys.argv[3:]))
