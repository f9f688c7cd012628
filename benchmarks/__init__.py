"""The benchmarks. This file keeps an installed package of the same name from taking their place."""
