"""The commands: parse, call, print. Torch is imported inside each, so that `--help` is quick."""
