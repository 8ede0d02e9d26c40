"""The tests in this folder run on the GPU if there is one, and otherwise in Triton's interpreter."""

import os
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from fundusfast.kernels import extension


@pytest.fixture
def nan_buffers():
    """In deterministic mode torch.empty gives NaN, so an element that a kernel does not write shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=[1, 4, 8], ids=["scalar", "avx2", "avx512"])
def lanes(request, monkeypatch):
    """Each build of the CPU loop that this processor can run. The scalar one is also the GPU's source."""
    if request.param > extension.cpu_lanes():
        pytest.skip("this processor lacks those instructions")
    monkeypatch.setattr(extension, "cpu_lanes", lambda: request.param)


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """Spares the interpreter two things that change no result.

    It patches all of `triton.language` on each call of a helper, though once in a launch is enough; and it computes
    overflow checks that only its debug mode would look at.
    """
    if os.environ.get("TRITON_INTERPRET") != "1" or find_spec("triton") is None:
        return
    from triton.runtime.interpreter import GridExecutor, InterpretedFunction, interpreter_builder

    monkeypatch.setattr(interpreter_builder, "options", replace(interpreter_builder.options, sanitize_overflow=False))
    patched, launch, call = set(), GridExecutor.__call__, InterpretedFunction.__call__

    def fresh_launch(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def quick_call(function, *arguments, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **options)

    monkeypatch.setattr(GridExecutor, "__call__", fresh_launch)
    monkeypatch.setattr(InterpretedFunction, "__call__", quick_call)
