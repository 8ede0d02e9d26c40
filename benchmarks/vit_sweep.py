"""OU-CoViT's step against eager timm + PEFT, over models, image sizes, batches, ranks and precisions.

python -m benchmarks.vit_sweep
"""

from dataclasses import replace

import torch

from fundusfast.diagnostics import machine, steps, timing

BASE = steps.Sizes(patients=1)
SMALL = replace(BASE, vit="vit_small_patch16_224")
CASES = [
    (SMALL, "bf16"),
    (BASE, "bf16"),
    (replace(BASE, vit="vit_large_patch16_224"), "bf16"),
    (replace(BASE, side=384), "bf16"),
    (replace(BASE, vit="vit_small_patch14_reg4_dinov2", side=518), "bf16"),
    (replace(BASE, rank=4), "bf16"),
    (replace(BASE, rank=64), "bf16"),
    (replace(SMALL, rank=64, dropout=0.1), "bf16"),
    (SMALL, "fp16"),
    (replace(SMALL, patients=96), "bf16"),
]


def report(work: steps.Workload, precision: str) -> None:
    found = steps.measure(work, [steps.OURS, "eager"], machine.choose_device(), machine.DTYPES[precision], 4)
    sides = "; ".join(f"{name} {m['ms']:.0f} ms, peak {m['peak_mib']:.0f} MiB" for name, m in found.items())
    print(f"{timing.speedup(found):.2f}x  {work.title}, {precision}: {sides}", flush=True)


def main() -> None:
    torch.manual_seed(0)
    print(machine.describe(machine.choose_device())["device"])
    for sizes, precision in CASES:
        report(steps.oucovit(sizes), precision)


if __name__ == "__main__":
    main()
