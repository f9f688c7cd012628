"""Benchmarks of the build backend."""
