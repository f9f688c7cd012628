"""Benchmarks of the CPU device."""
