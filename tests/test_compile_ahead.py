"""Every Triton kernel compiles for each card, fits its shared memory, and spills nothing."""

import importlib
import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys

import pytest

import fundusfast.kernels

triton = pytest.importorskip("triton")
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227}  # the most that one block may use


def kernels_in_source():
    """Functions under `triton.jit` that a module launches, with the objects themselves."""
    found = {}
    for info in pkgutil.iter_modules(fundusfast.kernels.__path__, "fundusfast.kernels."):
        module = importlib.import_module(info.name)
        names = re.findall(r"tiles\.launch\(\s*(\w+)", inspect.getsource(module))
        found |= {f"{info.name}.{name}": getattr(module, name) for name in names}
    return found


@pytest.mark.parametrize("scope", ["", pytest.param("rest", marks=pytest.mark.slow)])
@pytest.mark.parametrize("arch", SHARED_KIB)
def test_kernels_fit_the_card(arch, scope, request):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.compile_ahead", str(arch), scope]
    output = subprocess.check_output(command, env=environment, cwd=request.config.rootpath, text=True)
    rows = [json.loads(line) for line in output.splitlines()]
    assert rows
    assert scope == "rest" or {row["kernel"] for row in rows} == set(kernels_in_source())
    assert [row for row in rows if row["stack"] or row["local"] or row["shared"] > 1024 * SHARED_KIB[arch]] == []
    assert [row for row in rows if row["tf32"] or row["atomics"]] == []
    assert [row for row in rows if "float32" not in row["case"] and row["products"] and not row["tensor_cores"]] == []


def test_no_kernel_autotunes():
    assert not [name for name, kernel in kernels_in_source().items() if isinstance(kernel, triton.runtime.Autotuner)]
