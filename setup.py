"""Builds the extension with CMake: with CUDA if that works here, else for the CPU, else not at all.

FUNDUSFAST_BUILD=cuda|cpu|none demands one of the three, and makes its failure an error.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
DEMANDED = os.environ.get("FUNDUSFAST_BUILD")
if DEMANDED not in (None, "cuda", "cpu", "none"):
    sys.exit(f"FUNDUSFAST_BUILD must be cuda, cpu or none, not {DEMANDED!r}")


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        target.unlink(missing_ok=True)  # an earlier build must not outlive a failed one
        has_nvcc = os.environ.get("CUDACXX") or shutil.which("nvcc")
        for kind in [DEMANDED] if DEMANDED else ["cuda", "cpu"] if has_nvcc else ["cpu"]:
            try:
                self.run_cmake(target, cuda=kind == "cuda")
                return
            except (OSError, subprocess.CalledProcessError) as error:
                self.warn(f"the {kind} build failed: {error}")
        raise CompileError("no extension was built, so the copula runs on its PyTorch reference")

    def run_cmake(self, target: Path, cuda: bool) -> None:
        # A fresh folder each time, because CMake caches what it detected of CUDA.
        with tempfile.TemporaryDirectory() as folder:
            options = {
                "CMAKE_BUILD_TYPE": "Release",
                "CMAKE_LIBRARY_OUTPUT_DIRECTORY_RELEASE": target.parent,
                "FUNDUSFAST_CUDA": cuda,
                "Python_EXECUTABLE": sys.executable,
                "pybind11_DIR": pybind11.get_cmake_dir(),
            }
            defines = [f"-D{name}={value}" for name, value in options.items()]
            subprocess.run(["cmake", "-S", ROOT, "-B", folder, *defines], check=True)
            subprocess.run(["cmake", "--build", folder, "--config", "Release", "-j", "2"], check=True)


setup(
    ext_modules=[] if DEMANDED == "none" else [Extension("fundusfast._C", [], optional=not DEMANDED)],
    cmdclass={"build_ext": CMakeBuild},
)
