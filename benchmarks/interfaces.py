"""Each op, module and model, and `fuse()`, against stock PyTorch, at sizes that nothing was tuned to.

python -m benchmarks.interfaces
python -m benchmarks.interfaces --sizes small --only CdCL --no-compile --out one.json
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import timm
import torch

import fundusfast as ff
from benchmarks import record
from fundusfast.diagnostics import benchmark, machine, samples, steps, timing
from fundusfast.diagnostics.samples import Sample


class Size(NamedTuple):
    models: steps.Sizes
    tokens: tuple[int, int, int]  # of that ViT
    features: tuple[int, int, int, int]  # that CNN's last map
    patients: int  # of the copula


SIZES = {
    "small": Size(
        steps.Sizes("vit_tiny_patch16_224", 1, 176, 5, cnn="efficientnet_b1", images=(3, 3, 136, 200)),
        *((2, 122, 192), (3, 1280, 5, 7), 5),
    ),
    "large": Size(
        steps.Sizes("vit_base_patch16_224", 2, 304, 12, cnn="efficientnet_b2", images=(3, 3, 600, 760)),
        *((4, 362, 768), (3, 1408, 19, 24), 20_000),
    ),
    # Ten times the batch that `fundusfast bench` takes on a CPU.
    "tenfold": Size(
        steps.Sizes("vit_small_patch16_224", 40, cnn="efficientnet_b0", images=(80, 3, 256, 256)),
        *((80, 197, 384), (80, 1280, 8, 8), 320),
    ),
}
STEPS = {
    ("model", "OUCoViT"): steps.oucovit,
    ("model", "CdCL"): steps.cdcl,
    ("model", "OUCoViT, predicting"): steps.inference,
    ("model", "CdCL, predicting"): steps.cdcl_inference,
    ("fuse()", "ViT with LoRA"): steps.fused_vit,
    ("fuse()", "EfficientNet"): steps.fused_cnn,
}


def _of_module(module: torch.nn.Module, device: torch.device, dtype: torch.dtype, **given: torch.Tensor) -> Sample:
    def call(**inputs: torch.Tensor) -> torch.Tensor:
        return module(*(inputs[name] for name in given))

    sample = Sample("", "Triton", call, given).to(device, dtype, autocast=True)
    sample.inputs.update(module.to(device).named_parameters())
    return sample


def calls(size: Size, device: torch.device, dtype: torch.dtype) -> dict[tuple[str, str], Callable[[], Sample]]:
    """Forward and backward."""
    models, tokens, features, patients = size
    module = partial(_of_module, device=device, dtype=dtype)

    def op(make: Callable[..., Sample], *arguments: object) -> Callable[[], Sample]:
        return lambda: make(*arguments).to(device, dtype, autocast=True)

    def block() -> Sample:
        base = timm.models.vision_transformer.Block(tokens[2], tokens[2] // 64, qkv_bias=True)
        x, eye = torch.randn(tokens, requires_grad=True), torch.arange(tokens[0]) % 2
        return module(ff.nn.DualAdaptBlock(base, models.rank), stream=x, eye=eye)

    def correction() -> Sample:
        pooled = ff.ops.lap_flatten(torch.randn(features), 4)
        return module(ff.nn.ScaleBiasCorrection(features[1]), x=pooled.requires_grad_())

    def loss() -> Sample:
        inputs = dict(samples.copula(patients).inputs)
        return module(ff.nn.CopulaLoss(inputs.pop("sigma"), inputs.pop("gamma")), **inputs)

    return {
        ("op", "lap_flatten"): op(samples.lap, features),
        ("op", "lora_qkv"): op(samples.qkv, tokens, models.rank),
        ("op", "lora_proj_adapter"): op(samples.projection, tokens, models.rank, 1),
        ("op", "log_ndtr2"): op(samples.ndtr, patients),
        ("op", "copula_nll"): op(samples.copula, patients),
        ("module", "LocalAveragePool"): lambda: module(ff.nn.LocalAveragePool(), **samples.lap(features).inputs),
        ("module", "ScaleBiasCorrection"): correction,
        ("module", "DualAdaptBlock"): block,
        ("module", "CopulaLoss"): loss,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--only", nargs="+", help="interfaces or features, by name")
    parser.add_argument("--precision", choices=["auto", *machine.DTYPES], default="auto")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each variant")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--out", type=Path, help="by default benchmarks/results/DEVICE-interfaces.json")
    parser.add_argument("--resume", action="store_true", help="keep the rows that the file has")
    options = parser.parse_args()
    torch.manual_seed(0)
    device = machine.choose_device()
    dtype = machine.choose_dtype(options.precision, device)
    facts = machine.describe(device) | {"precision": machine.name_of(dtype)}
    out, rows = options.out or record.path_for(facts, "-interfaces"), []
    if options.resume and out.exists():
        stored = json.loads(out.read_text())
        if stored["machine"] != facts:
            parser.error(f"{out} is of another machine or other versions")
        rows = stored["benchmarks"]
    variants = [steps.OURS, "eager", *(["compiled"] if options.compile else [])]
    for name in options.sizes:
        features = calls(SIZES[name], device, dtype) | STEPS
        names = [": ".join(key) for key in features]
        for (key, make), workload in zip(features.items(), names, strict=True):
            row = {"workload": workload, "size": name}
            if (options.only and not {*key} & {*options.only}) or any(row.items() <= done.items() for done in rows):
                continue
            if key in STEPS:
                found = steps.measure(make(SIZES[name].models), variants, device, dtype, options.seconds)
            else:
                found = benchmark.measure(make(), options.compile, options.seconds)
            rows.append(row | {"speedup": timing.speedup(found), "variants": found})
            rows.sort(key=lambda row: (list(SIZES).index(row["size"]), names.index(row["workload"])))
            record.write(out, facts, benchmarks=rows)
            sides = "; ".join(f"{side} {m['ms']:.4g} ms, {m['peak_mib']:.0f} MiB" for side, m in found.items())
            print(f"{timing.speedup(found):6.2f}x  {workload}, {name}: {sides}", flush=True)
    print(f"{out} has {len(rows)} rows")


if __name__ == "__main__":
    main()
