"""Builds extensions: host code into a shared library with our runtime, and its kernels into a bundle."""
