"""flash-attn's utilities."""
