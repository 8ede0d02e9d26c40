"""Runs benchmarks, and prints a line of JSON for each workload as it ends.

python -m benchmarks.run ops oucovit cdcl fuse --size paper
python -m benchmarks.run oucovit --patients 4 --variants fundusfast eager
python -m benchmarks.run cdcl --cnn efficientnet_b0 --images 8,3,256,256
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace

import torch

from fundusfast.diagnostics import bandwidth, benchmark, machine, steps, timing

SIZE_OPTIONS = {"vit": str, "patients": int, "side": int, "rank": int, "dropout": float, "cnn": str}
SIZE_OPTIONS["images"] = lambda text: tuple(map(int, text.split(",")))


def _measure(
    group: str, options: argparse.Namespace, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, timing.Measurements]]:
    if group == "ops":
        yield from benchmark.run(options.size, device, dtype, options.compile, options.seconds)
        return
    if group == "bandwidth":
        yield from bandwidth.run(options.size, device, dtype, options.seconds)
        return
    changes = {name: value for name in SIZE_OPTIONS if (value := getattr(options, name)) is not None}
    work = steps.WORKLOADS[group](replace(steps.SIZES[options.size], **changes))
    names = options.variants or steps.usual_variants(options.compile, options.graphs)
    yield work.title, steps.measure(work, names, device, dtype, options.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="+", choices=["ops", "bandwidth", *steps.WORKLOADS])
    parser.add_argument("--size", choices=steps.SIZES, default="paper")
    for name, kind in SIZE_OPTIONS.items():
        parser.add_argument(f"--{name}", type=kind, help="instead of the size's own")
    parser.add_argument("--variants", nargs="+", choices=steps.VARIANTS, help="of a step, instead of the usual ones")
    parser.add_argument("--precision", choices=["auto", *machine.DTYPES], default="auto")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each variant")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--graphs", action="store_true", help="time the steps as CUDA graphs")
    options = parser.parse_args()
    torch.manual_seed(0)
    device = machine.choose_device()
    dtype = machine.choose_dtype(options.precision, device)
    for group in options.groups:
        for title, variants in _measure(group, options, device, dtype):
            row = {"workload": title, "precision": machine.name_of(dtype), "speedup": timing.speedup(variants)}
            print(json.dumps(row | {"variants": variants, "machine": machine.describe(device)}), flush=True)


if __name__ == "__main__":
    main()
