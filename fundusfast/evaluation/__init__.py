"""Predictions over a manifest, and their metrics."""
