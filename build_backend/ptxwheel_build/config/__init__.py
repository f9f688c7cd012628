"""Reads and checks what a project asks for. Nothing here needs a CUDA library."""
