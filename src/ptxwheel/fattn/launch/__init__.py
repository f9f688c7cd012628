"""Packs parameter blocks and starts the kernels."""
