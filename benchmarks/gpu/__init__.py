"""The benchmarks that need a GPU. Run `python -m benchmarks.gpu --help` from the repository's root."""
