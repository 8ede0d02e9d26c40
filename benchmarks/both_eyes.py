"""One patient's two eyes through `predict`'s PyTorch path, from decoded images: the time, and the peak of tensors.

python -m benchmarks.both_eyes [BACKBONE]
"""

import json
import sys

import numpy as np

import fundusfast as ff
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.deploy.engine import Batch
from fundusfast.deploy.torch_engine import TorchEngine
from fundusfast.diagnostics.machine import choose_device, describe
from fundusfast.diagnostics.timing import Variant, compare
from fundusfast.training.config import RunConfig


def main(backbone="vit_base_patch16_224"):
    device, canvas = choose_device(), Preprocessing(224, 224, (0.5,) * 3, (0.5,) * 3)
    model = ff.OUCoViT(backbone, pretrained=False, image_size=224).merged(inplace=True).to(device)
    engine = TorchEngine(model, RunConfig("oucovit", backbone, {}, canvas, ["AL"], ["HM"]), device)
    eyes = Batch(np.zeros((2, *canvas.shape), np.uint8), np.arange(2))
    variant = Variant(lambda: engine(eyes), "auto", list(model.state_dict().values()))
    found = compare({"": variant}, device, seconds=0.5)[""]
    print(json.dumps({"device": describe(device)["device"], "ms": found["ms"], "peak_mib": found["peak_mib"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
