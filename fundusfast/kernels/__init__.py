"""Triton kernels, the C++ extension, and their launchers. Import a Triton module only to launch from it."""
