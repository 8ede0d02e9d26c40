"""CdCL's step against eager timm, over backbones, image sizes, batches and precisions.

python -m benchmarks.cnn_sweep
"""

import torch

from benchmarks.vit_sweep import report
from fundusfast.diagnostics import machine, steps

# The backbone, images, their side, and the precision.
CASES = [
    ("efficientnet_b0", 2, 224, "bf16"),
    ("efficientnet_b0", 32, 224, "bf16"),
    ("efficientnet_b0", 2, 1024, "bf16"),
    ("efficientnet_b3", 2, 224, "bf16"),
    ("efficientnet_b3", 32, 224, "bf16"),
    ("efficientnet_b3", 2, 1024, "bf16"),
    ("tf_efficientnetv2_s", 8, 300, "bf16"),
    ("efficientnet_b0", 2, 224, "fp16"),
]


def main() -> None:
    torch.manual_seed(0)
    print(machine.describe(machine.choose_device())["device"])
    for name, images, side, precision in CASES:
        report(steps.cdcl(steps.Sizes(cnn=name, images=(images, 3, side, side))), precision)


if __name__ == "__main__":
    main()
