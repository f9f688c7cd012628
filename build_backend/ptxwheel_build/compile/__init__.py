"""From CUDA sources to checked PTX."""
