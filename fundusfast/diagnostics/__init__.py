"""Checks and timings of the ops on this machine, for `doctor`, `bench`, `train` and the tests."""
