"""Importing, building, and the GPU check's rehearsal."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fundusfast as ff
from benchmarks.gpu_check import Check

ROOT = Path(__file__).parent.parent


def loaded_after(code):
    script = f"import sys, fundusfast as ff; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split())


def test_imports_stay_light():
    assert not loaded_after("ff.ops.lap_flatten") & {"triton", "nvidia.dali", "pandas", "typer", "timm"}
    assert not loaded_after("import fundusfast.cli.main") & {"torch", "pandas", "numpy"}
    assert not loaded_after("import fundusfast.training.check") & {"torch", "openpyxl"}
    assert "sklearn" not in loaded_after("import fundusfast.deploy.torch_engine")


def test_text_tables_and_ordinary_images_need_no_extra():
    assert not loaded_after("import fundusfast.training.preview") & {"openpyxl", "pydicom", "nvidia.dali"}


def test_every_public_name_resolves():
    assert all(getattr(ff, name) for name in ff.__all__)
    assert not hasattr(ff, "nonesuch")


@pytest.mark.parametrize("missing", [["CUDACXX"], ["CUDACXX", "CXX"]], ids=["no-nvcc", "no-compiler"])
def test_builds_with_what_is_there(tmp_path, missing):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | dict.fromkeys(missing, "/bin/false") | {"PATH": path}
    command = [sys.executable, "setup.py", "-q", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    subprocess.run(command, cwd=ROOT, env=environment, check=True, capture_output=True)
    if "CXX" in missing:
        assert list(tmp_path.rglob("*.so")) == []
    else:
        probe = [sys.executable, "-c", "import _C; print(_C.cuda_problem(0))"]
        assert "built without CUDA" in subprocess.check_output(probe, cwd=tmp_path / "fundusfast", text=True)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_built_the_installed_extension_for_each_card():
    import triton

    from fundusfast import _C

    listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--list-elf", _C.__file__], text=True)
    assert set(re.findall(r"sm_(\d+)", listing)) >= {"75", "80", "86", "89", "90"}


def test_gpu_check_rehearsal(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TRITON", "PYTEST"))}
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu_check",
        "--rehearse",
        "--seconds",
        "900",
        "--out",
        tmp_path / "r.json",
    ]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
    results = json.loads((tmp_path / "r.json").read_text())
    assert {"device", "torch", "triton"} <= set(results["machine"])
    assert results["steps"]["kernel tests"]["passed"] > 10
    assert "cache" in results["steps"]["waiting for data"]["results"][0]["share waiting"]
    assert results["steps"]["both eyes"]["results"][0]["peak_mib"] > 0
    assert {"fundusfast", "eager", "compiled"} <= set(results["benchmarks"][-1]["variants"])


def test_gpu_check_carries_on_past_a_failure_and_a_hang():
    check = Check(seconds=60)
    check.run("crash", [sys.executable, "-c", "raise SystemExit('broken')"], 1)
    check.run("hang", ["sleep", "600"], 0)
    check.run("next", ["true"], 1)
    assert [step["status"] for step in check.steps.values()] == ["failed", "out of time", "ok"]
    assert "broken" in check.steps["crash"]["output"]
