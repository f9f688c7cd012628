"""Compatibility of the adapters. Run from the root of the checkout: `python -m benchmarks.adapters.sweep`."""
