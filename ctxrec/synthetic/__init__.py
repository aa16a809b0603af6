"""Synthetic data: a small demo shop, and large logs for benchmarks."""
