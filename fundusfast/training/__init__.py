"""One training loop, the methods that feed it, and the run folder."""
