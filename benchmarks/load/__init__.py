"""Benchmarks of loading and of the cache. They need no GPU."""
