"""flash-attn's loss modules."""
