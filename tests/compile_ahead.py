"""Compiles the kernels as the ops would launch them, for a card that need not be here. Prints JSON lines.

python -m tests.compile_ahead ARCH [rest | all]

Run it without TRITON_INTERPRET.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from fundusfast.diagnostics import samples
from fundusfast.kernels import tiles
from fundusfast.kernels.dropout import draw_masks
from fundusfast.ops import support

# dtype, autocast, channels, rank, adapter width, dropout. The papers' setting, then the most registers.
CASES = [
    (torch.bfloat16, True, 768, 8, 1, 0.0),
    (torch.float16, True, 333, 17, 33, 0.1),
    (torch.float32, False, 768, 64, 64, 0.1),
]
# Compiling is slow, so each card takes every kernel in one case. `rest` is the other two, less the CNN's block.
OWN_CASE = {80: CASES[1], 86: CASES[2], 89: CASES[0], 90: CASES[0]}
ALL_CASES = [
    (*precision, channels, *thin, dropout)
    for precision, channels, thin, dropout in itertools.product(
        [(torch.bfloat16, True), (torch.float16, False), (torch.float32, False)],
        [768, 333],
        [(8, 1), (17, 33), (64, 64)],
        [0.0, 0.1],
    )
]


def launches(dtype, autocast, channels, rank, width, dropout, cnn):
    shape, calls = (2, 19, channels), []
    window = (5 if rank == 17 else 3, 1 if dropout else 2, True)
    chosen = [
        samples.lap((1, channels, 16, 21), 4, channels_last=not dropout),
        samples.qkv(shape, rank, "qv", dropout),
        samples.projection(shape, rank, width, dropout=dropout),
        samples.block(shape, rank, width, dropout=dropout, heads=3, gains=bool(dropout), depth=2, first_token=True),
    ]
    if cnn:
        chosen.append(samples.mbconv((2, channels, 5, 6), 6 * channels, None if dropout else 12, window, rank))
        chosen.append(samples.mbconv((2, channels, 5, 6), None, None, (3, 1, False), rank, "infer"))

    def record(kernel, programs, *arguments, **constants):
        calls.append((kernel, arguments, constants | tiles.ALWAYS))

    with mock.patch.object(tiles, "launch", record), mock.patch.object(support, "why_not", return_value=None):
        for sample in chosen:
            sample.to("cpu", dtype, autocast).results("kernels")
        draw_masks(torch.zeros((), dtype=torch.int32), shape, 0.1)
    return calls


def compile_for(target, kernel, arguments, constants):
    """Triton's own binder specialises on alignment and on ones, exactly as at a launch."""
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **constants)
    options, signature, constexprs, attrs = kernel._pack_args(backend, constants, *bound)
    return triton.compile(ASTSource(kernel, signature, constexprs, attrs), target, options.__dict__)


def resources(compiled):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    used = {name.lower(): int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    ptx = compiled.asm["ptx"]
    features = {"tf32": "tf32" in ptx, "tensor_cores": "mma" in ptx, "atomics": bool(re.search(r"\b(atom|red)\.", ptx))}
    features["products"] = "tt.dot" in compiled.asm["ttir"]
    return used | features | {"shared": compiled.metadata.shared}


if __name__ == "__main__":
    card = GPUTarget("cuda", int(sys.argv[1]), 32)
    seen = set()
    scope, own = "".join(sys.argv[2:]), OWN_CASE[card.arch]
    for case in {"": [own], "rest": [case for case in CASES if case != own], "all": ALL_CASES}[scope]:
        for kernel, arguments, constants in launches(*case, cnn=scope != "rest"):
            compiled = compile_for(card, kernel, arguments, constants)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
                print(json.dumps({"kernel": name, "case": str(case), **resources(compiled)}), flush=True)
