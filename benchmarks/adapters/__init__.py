"""Benchmarks of the adapters for PyTorch and transformers. They need no GPU."""
