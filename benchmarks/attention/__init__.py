"""Benchmarks of attention that need no GPU."""
