"""Benchmarks and the GPU check. Run them from the top of the checkout, with `python -m`."""
