"""Runs benchmarks, and prints a line of JSON for each workload as it ends.

python -m benchmarks.run ops oucovit cdcl fuse --size paper
"""

import argparse
import json
from collections.abc import Iterator

import torch

from benchmarks import steps
from fundusfast.diagnostics import benchmark, machine, timing


def _measure(
    group: str, options: argparse.Namespace, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, timing.Measurements]]:
    settings = device, dtype, options.compile, options.seconds
    if group == "ops":
        yield from benchmark.run("paper" if options.size == "paper" else "small", *settings)
    else:
        work = steps.WORKLOADS[group](steps.SIZES[options.size])
        yield work.title, steps.measure(work, *settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="+", choices=["ops", *steps.WORKLOADS])
    parser.add_argument("--size", choices=steps.SIZES, default="paper")
    parser.add_argument("--precision", choices=["auto", *machine.DTYPES], default="auto")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each variant")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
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
