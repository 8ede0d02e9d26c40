"""From image files to predictions on the CPU: a run and its exports, beside stock PyTorch and a plain ONNX export.

    python -m benchmarks.deployment RUN IMAGE_FOLDER --exports fp32.onnx int8.onnx

Each way runs in a process of its own, with only its own imports, and they take turns. A stock model has the run's
architecture, LoRA merged and no eye adapters; its weights are random, which changes no timing.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FILES = 32


def stock_model(config):
    import peft
    import timm

    import fundusfast as ff

    if config.method == "cdcl":  # timm's layers, channels-last, once it is on the reference backend
        return ff.CdCL(config.backbone, pretrained=False, **config.model).eval()
    size = config.preprocessing.shape[:2]
    vit = timm.create_model(config.backbone, num_classes=len(config.labels), img_size=size)
    lora = peft.LoraConfig(r=config.model["rank"], target_modules=r".*attn\.(qkv|proj)")
    return peft.get_peft_model(vit, lora).merge_and_unload().eval()


def stock_batch(files, size):
    import numpy as np
    from PIL import Image

    images = [Image.open(file).convert("RGB").resize(size[::-1], Image.Resampling.BILINEAR) for file in files]
    return np.ascontiguousarray(np.stack(images).transpose(0, 3, 1, 2), np.float32) / 127.5 - 1


def open_way(kind, path, size):
    """A function from a list of files to their predictions."""
    if kind == "ours":
        import fundusfast as ff

        predictor = ff.Predictor(path, device="cpu")
        return lambda files: predictor(files, eye="left")
    if kind == "onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return lambda files: session.run(None, {"x": stock_batch(files, size)})
    import torch

    from fundusfast.ops import use_backend

    model = torch.load(path, weights_only=False)  # this benchmark's own file
    model = torch.compile(model, dynamic=False) if kind == "compiled" else model

    def call(files):
        with torch.inference_mode(), use_backend("reference"):
            return model(torch.from_numpy(stock_batch(files, size))).sigmoid().numpy()

    return call


def measure(kind, path, size, files, batch, seconds, started):
    from fundusfast.diagnostics.memory import peak_resident

    call, times = open_way(kind, path, size), []
    call(files[:batch])
    cold, end = time.time() - started, time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        at, start = len(times) * batch % len(files), time.perf_counter()
        call(files[at : at + batch])
        times.append(time.perf_counter() - start)
    return {"ms": 1e3 * statistics.median(times) / batch, "cold": cold, "peak": peak_resident() / 2**20}


def prepare(run, folder, compiled):
    import torch

    from fundusfast.deploy.graph import quiet
    from fundusfast.training.config import read_config

    config, folder = read_config(Path(run)), Path(folder)
    model, size = stock_model(config), config.preprocessing.shape[:2]
    torch.save(model, folder / "stock.pt")
    options = {"input_names": ["x"], "dynamic_shapes": [{0: torch.export.Dim("n")}], "verbose": False}
    with quiet():
        torch.onnx.export(model, (torch.zeros(2, 3, *size),), folder / "plain.onnx", external_data=False, **options)
    ways = {"stock, eager": ("eager", folder / "stock.pt"), "plain ONNX": ("onnx", folder / "plain.onnx")}
    return ways | ({"stock, compiled": ("compiled", folder / "stock.pt")} if compiled else {}), size


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path, help="a folder of JPEG files")
    parser.add_argument("--exports", type=Path, nargs="*", default=[], help="those of the run that were not refused")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    found = sorted(map(str, options.images.glob("*.jpg")))
    files = (found * FILES)[:FILES]

    with tempfile.TemporaryDirectory() as folder:
        # Not here: on Linux a child starts with its parent's peak memory as its own.
        ways, size = in_process("prepare", options.run, folder, options.compiled)
        ways |= {path.name: ("ours", path) for path in (options.run, *options.exports)}
        results = {(name, batch): [] for name in ways for batch in (1, 16)}
        for _ in range(options.rounds):
            for (name, batch), rounds in results.items():
                rounds.append(in_process("measure", *ways[name], size, files, batch, options.seconds, time.time()))
    rows = {key: {k: statistics.median(r[k] for r in rounds) for k in rounds[0]} for key, rounds in results.items()}
    print("| Way | Files | ms an image | × eager | × plain ONNX | Start to first result, s | Peak MiB |")
    for (name, batch), row in rows.items():
        ratios = " | ".join(f"{rows[other, batch]['ms'] / row['ms']:.2f}" for other in ("stock, eager", "plain ONNX"))
        print(f"| {name} | {batch} | {row['ms']:.1f} | {ratios} | {row['cold']:.1f} | {row['peak']:.0f} |")


def in_process(*call):
    command = [sys.executable, "-m", "benchmarks.deployment", "--call", json.dumps(call, default=str)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--call"]:
        name, *arguments = json.loads(sys.argv[2])
        print(json.dumps({"prepare": prepare, "measure": measure}[name](*arguments), default=str))
    else:
        main()
